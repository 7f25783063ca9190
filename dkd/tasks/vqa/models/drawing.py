"""Draws where a model looked."""

import numpy as np
import torch
from PIL import Image, ImageDraw

NEUTRAL_QUESTION = "?"
_DARKEST = 40


def attention_of(scores: torch.Tensor, neutral: torch.Tensor | None) -> np.ndarray:
    """From one question's layers × heads × regions: the last layer's attention, as a mean over the heads.

    BLIP puts most of its attention on a few blank patches, whatever it is asked, and in its last layer nearly all. So
    with the `neutral` question's scores, this is what the question adds to those, three quarters of the way up.
    """
    if neutral is None:
        return scores[-1].softmax(dim=-1).mean(dim=0).numpy()
    own, usual = (one[max(0, 3 * len(one) // 4 - 1)].softmax(dim=-1).mean(dim=0) for one in (scores, neutral))
    return (own - usual).clamp(min=1e-9).numpy()


def draw_attention(photograph: Image.Image, boxes: np.ndarray, attention: np.ndarray) -> Image.Image:
    """Each pixel is as bright as the most attended region that holds it. The first of all has a frame."""
    is_somewhere = (boxes[:, 2:] > 0).any(axis=1)
    attention = attention[is_somewhere]
    corners = boxes[is_somewhere].astype(float) * np.tile(photograph.size, 2)
    light = Image.new("L", photograph.size, _DARKEST)
    for region in attention.argsort():
        brightness = _DARKEST + (255 - _DARKEST) * attention[region] / attention.max()
        ImageDraw.Draw(light).rectangle(list(corners[region]), round(brightness))
    drawn = Image.composite(photograph, Image.new("RGB", photograph.size), light)
    ImageDraw.Draw(drawn).rectangle(list(corners[attention.argmax()]), outline="red", width=1 + max(drawn.size) // 200)
    return drawn
