"""The models that find a photograph's regions: a ResNet's grid, a detector's objects, or BLIP's patches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

GRID = 6
PIXELS = 384
"""Each side, after resizing: a ResNet then gives 2 × 2 cells to each region."""
_DETECTOR_PIXELS = 576
"""The longer side."""
_SHADES = 4
"""Of each of red, green and blue, in a box's histogram."""
_SCALE = 8
"""Brings the roots of some 150 shares to about a unit variance."""


class Regions(NamedTuple):
    features: np.ndarray
    """regions × size"""
    boxes: np.ndarray
    """regions × (x1, y1, x2, y2), as shares of the image's width and height."""
    width: int
    height: int


def grid_boxes(side: int) -> np.ndarray:
    return np.array([(x, y, x + 1, y + 1) for y, x in product(range(side), repeat=2)], np.float32) / side


def patch_boxes(side: int) -> np.ndarray:
    """A vision transformer's first state is of no place, so its box is empty."""
    return np.vstack([np.zeros((1, 4), np.float32), grid_boxes(side)])


@dataclass(frozen=True)
class Extractor(ABC):
    finds: ClassVar[str]
    mean: ClassVar = (0.485, 0.456, 0.406)  # ImageNet's, like the deviation.
    deviation: ClassVar = (0.229, 0.224, 0.225)

    model: Any

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """An image's regions, and the features of each."""

    @abstractmethod
    def __call__(self, images: Iterable[Image.Image]) -> list[Regions]: ...

    def _normalized(self, pixels: np.ndarray) -> torch.Tensor:
        """images × height × width × colours → images × colours × height × width"""
        shares = torch.from_numpy(pixels).to(self.model.device) / 255
        return ((shares - shares.new_tensor(self.mean)) / shares.new_tensor(self.deviation)).permute(0, 3, 1, 2)


class Grid(Extractor):
    finds = "a grid"

    @property
    def shape(self) -> tuple[int, int]:
        return GRID**2, self.model.config.hidden_sizes[-1]

    @torch.inference_mode()
    def __call__(self, images: Iterable[Image.Image]) -> list[Regions]:
        small = [(image.resize((PIXELS, PIXELS), Image.Resampling.BICUBIC), image.size) for image in images]
        maps = self.model(self._normalized(np.stack([np.asarray(image) for image, _ in small]))).last_hidden_state
        features = torch.nn.functional.adaptive_avg_pool2d(maps, GRID).flatten(2).transpose(1, 2).contiguous()
        each = zip(features.cpu().numpy(), small, strict=True)
        return [Regions(one, grid_boxes(GRID), *size) for one, (_, size) in each]


class Patches(Extractor):
    """The last states of BLIP's vision transformer."""

    finds = "the patches"
    mean = (0.48145466, 0.4578275, 0.40821073)  # CLIP's, like the deviation.
    deviation = (0.26862954, 0.26130258, 0.27577711)

    @property
    def side(self) -> int:
        return self.model.config.image_size // self.model.config.patch_size

    @property
    def shape(self) -> tuple[int, int]:
        return 1 + self.side**2, self.model.config.hidden_size

    def __call__(self, images: Iterable[Image.Image]) -> list[Regions]:
        size = (self.model.config.image_size,) * 2
        small = [(image.resize(size, Image.Resampling.BICUBIC), image.size) for image in images]
        with torch.inference_mode():
            states = self.model(self._normalized(np.stack([np.asarray(image) for image, _ in small])))[0]
        each = zip(states.float().cpu().numpy(), small, strict=True)
        return [Regions(one, patch_boxes(self.side), *size) for one, (_, size) in each]


class Detector(Extractor):
    """DETR's surest objects, each as its classes and its colours. From few images, these teach more than its states."""

    finds = "the objects"

    @property
    def shape(self) -> tuple[int, int]:
        config = self.model.config
        return min(GRID**2, config.num_queries), config.num_labels + 1 + _SHADES**3

    def __call__(self, images: Iterable[Image.Image]) -> list[Regions]:
        return [self._objects(image) for image in images]  # In a batch, the padding would change the result.

    @torch.inference_mode()
    def _objects(self, image: Image.Image) -> Regions:
        width, height = (max(1, round(side * _DETECTOR_PIXELS / max(image.size))) for side in image.size)
        pixels = np.array(image.resize((width, height), Image.Resampling.BICUBIC))
        found = self.model(self._normalized(pixels[None]))
        classes = found.logits[0].softmax(dim=1)
        surest = classes[:, :-1].amax(dim=1).topk(self.shape[0]).indices  # The last class is "no object".
        centres, sizes = found.pred_boxes[0, surest].chunk(2, dim=1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1).clamp(0, 1).cpu().numpy()
        shares = np.hstack([classes[surest].cpu().numpy(), _colours(pixels, boxes)], dtype=np.float32)
        return Regions(_SCALE * np.sqrt(shares), boxes, *image.size)


def _colours(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """boxes × colours: the share of each box's pixels."""
    colours = (pixels // (256 // _SHADES)) @ np.array([_SHADES**2, _SHADES, 1])
    last = np.tile(colours.shape[::-1], 2) - 1
    inside = (colours[y1 : y2 + 1, x1 : x2 + 1] for x1, y1, x2, y2 in (boxes * last).round().astype(int))
    return np.stack([np.bincount(box.ravel(), minlength=_SHADES**3) / box.size for box in inside])
