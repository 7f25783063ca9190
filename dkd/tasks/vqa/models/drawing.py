"""Draws where a model looked in a photograph."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from dkd.images.pixels import open_photograph

NEUTRAL_QUESTION = "?"
"""A question with no content, which shows where a model looks whatever it is asked."""
_MIN_BRIGHTNESS = 40
"""A pixel that gets no attention keeps this much of its brightness, out of 255."""


def attention_of(scores: torch.Tensor, neutral_scores: torch.Tensor | None) -> np.ndarray:
    """Returns the attention to draw for each region, from one question's scores of shape [layers, heads, regions].

    That is the last layer's attention, as a mean over the heads. But BLIP puts most of its attention on a few blank
    patches, whatever it is asked, and in its last layer nearly all of it. So given the `NEUTRAL_QUESTION`'s scores,
    this returns how far the question's attention exceeds the neutral one's, in the layer three quarters of the way up.
    """
    if neutral_scores is None:
        return scores[-1].softmax(dim=-1).mean(dim=0).numpy()

    layer = max(0, 3 * len(scores) // 4 - 1)
    attention = scores[layer].softmax(dim=-1).mean(dim=0)
    neutral_attention = neutral_scores[layer].softmax(dim=-1).mean(dim=0)
    # The floor keeps the maximum above 0, since `draw_attention` divides by it.
    return (attention - neutral_attention).clamp(min=1e-9).numpy()


def open_background(path: Path | None, width: int, height: int) -> Image.Image:
    """Opens the photograph to draw on. Without one, returns a white picture of the image's size."""
    return open_photograph(path) if path else Image.new("RGB", (width, height), "white")


def draw_attention(photograph: Image.Image, boxes: np.ndarray, attention: np.ndarray) -> Image.Image:
    """Returns the photograph with each pixel as bright as the most attended region that holds it.

    The region with the most attention gets a frame. Each box is (x1, y1, x2, y2), as shares of the photograph's size.
    """
    has_box = (boxes[:, 2:] > 0).any(axis=1)  # BLIP's first token is no patch, and has a box of zeros.
    attention = attention[has_box]
    pixel_boxes = boxes[has_box].astype(float) * np.tile(photograph.size, 2)  # (width, height, width, height)

    # The regions are painted from the least attended up, so that a brighter one covers a darker one.
    brightness_mask = Image.new("L", photograph.size, _MIN_BRIGHTNESS)
    for region in attention.argsort():
        brightness = _MIN_BRIGHTNESS + (255 - _MIN_BRIGHTNESS) * attention[region] / attention.max()
        ImageDraw.Draw(brightness_mask).rectangle(list(pixel_boxes[region]), round(brightness))
    picture = Image.composite(photograph, Image.new("RGB", photograph.size, "black"), brightness_mask)

    frame_width = 1 + max(picture.size) // 200  # In pixels: about 0.5% of the longer side.
    ImageDraw.Draw(picture).rectangle(list(pixel_boxes[attention.argmax()]), outline="red", width=frame_width)
    return picture
