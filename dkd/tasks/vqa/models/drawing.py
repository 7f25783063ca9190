"""Draws where a model looked."""

import numpy as np
import torch
from PIL import Image, ImageDraw

_DARKEST = 40


def draw_attention(photograph: Image.Image, boxes: np.ndarray, scores: torch.Tensor) -> Image.Image:
    """From one question's layers × heads × regions.

    Each pixel is as bright as the most attended region that holds it, and the first of all has a frame.
    """
    is_somewhere = (boxes[:, 2:] > 0).any(axis=1)
    attention = scores[-1].softmax(dim=-1).mean(dim=0).numpy()[is_somewhere]
    corners = boxes[is_somewhere].astype(float) * np.tile(photograph.size, 2)
    light = Image.new("L", photograph.size, _DARKEST)
    for region in attention.argsort():
        brightness = _DARKEST + (255 - _DARKEST) * attention[region] / attention.max()
        ImageDraw.Draw(light).rectangle(list(corners[region]), round(brightness))
    drawn = Image.composite(photograph, Image.new("RGB", photograph.size), light)
    ImageDraw.Draw(drawn).rectangle(list(corners[attention.argmax()]), outline="red", width=1 + max(drawn.size) // 200)
    return drawn
