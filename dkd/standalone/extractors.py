"""The models that find a photograph's regions: a ResNet's grid, a detector's objects, or BLIP's patches."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image

_GRID_SIDE = 6
_RESNET_PIXELS = 384
"""A ResNet's input is resized to this many pixels on each side, which gives 2 × 2 cells to each region."""
_DETECTOR_PIXELS = 576
"""A detector's input is resized to this many pixels on its longer side."""
_SHADES = 4
"""A box's histogram tells apart this many shades of each of red, green and blue."""
_FEATURE_SCALE = 8
"""A detector's features are square roots of about 150 probabilities. This scales them to about unit variance."""


class Regions(NamedTuple):
    """The regions of one image, and the image's size in pixels."""

    features: np.ndarray
    """The regions' feature vectors, as [regions, feature size]."""
    boxes: np.ndarray
    """The regions' boxes, as [regions, 4]. A box is (x1, y1, x2, y2), as shares of the image's width and height."""
    width: int
    height: int


def grid_boxes(side: int) -> np.ndarray:
    """Returns the boxes of a square grid's cells, row by row."""
    return np.array([(x, y, x + 1, y + 1) for y, x in product(range(side), repeat=2)], np.float32) / side


def patch_boxes(side: int) -> np.ndarray:
    """Returns the boxes of a vision transformer's states. The first state is no patch, so its box is empty."""
    return np.vstack([np.zeros((1, 4), np.float32), grid_boxes(side)])


@dataclass(frozen=True)
class Extractor(ABC):
    """Computes the regions of photographs with a frozen vision model."""

    region_description: ClassVar[str]
    """How a `FeatureKind`'s name describes the regions, such as "a grid". Exports store that name."""
    mean: ClassVar = (0.485, 0.456, 0.406)  # This and the deviation are ImageNet's.
    deviation: ClassVar = (0.229, 0.224, 0.225)

    model: Any

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """Returns the number of regions in an image, and the size of each region's features."""

    @abstractmethod
    def __call__(self, images: Iterable[Image.Image]) -> list[Regions]:
        """Returns the regions of each RGB image, in order."""

    def _pixel_values(self, pixels: np.ndarray) -> torch.Tensor:
        """Normalizes bytes of [images, height, width, colours] to floats of [images, colours, height, width]."""
        values = torch.from_numpy(pixels).to(self.model.device) / 255
        values = (values - values.new_tensor(self.mean)) / values.new_tensor(self.deviation)
        return values.permute(0, 3, 1, 2)


class Grid(Extractor):
    """Pools a ResNet's last feature map to a 6 × 6 grid."""

    region_description = "a grid"

    @property
    def shape(self) -> tuple[int, int]:
        return _GRID_SIDE**2, self.model.config.hidden_sizes[-1]

    @torch.inference_mode()
    def __call__(self, images: Iterable[Image.Image]) -> list[Regions]:
        pixels, sizes = _resize_to_squares(images, _RESNET_PIXELS)
        feature_maps = self.model(self._pixel_values(pixels)).last_hidden_state
        pooled = torch.nn.functional.adaptive_avg_pool2d(feature_maps, _GRID_SIDE)  # [images, channels, side, side]
        features = pooled.flatten(2).transpose(1, 2).contiguous().cpu().numpy()  # [images, regions, channels]
        return [Regions(features[index], grid_boxes(_GRID_SIDE), *size) for index, size in enumerate(sizes)]


class Patches(Extractor):
    """Takes the last hidden states of BLIP's vision transformer as the regions."""

    region_description = "the patches"
    mean = (0.48145466, 0.4578275, 0.40821073)  # This and the deviation are CLIP's.
    deviation = (0.26862954, 0.26130258, 0.27577711)

    @property
    def side(self) -> int:
        return self.model.config.image_size // self.model.config.patch_size

    @property
    def shape(self) -> tuple[int, int]:
        return 1 + self.side**2, self.model.config.hidden_size  # The 1 is the class token.

    def __call__(self, images: Iterable[Image.Image]) -> list[Regions]:
        pixels, sizes = _resize_to_squares(images, self.model.config.image_size)
        with torch.inference_mode():
            hidden_states = self.model(self._pixel_values(pixels))[0]  # [images, 1 + patches, width]
        features = hidden_states.float().cpu().numpy()
        return [Regions(features[index], patch_boxes(self.side), *size) for index, size in enumerate(sizes)]


class Detector(Extractor):
    """Takes DETR's most confident objects as the regions, and describes each by its classes and its colours.

    With few training images, a student learns more from these features than from the detector's hidden states.
    """

    region_description = "the objects"

    @property
    def shape(self) -> tuple[int, int]:
        config = self.model.config
        num_regions = min(_GRID_SIDE**2, config.num_queries)  # That is at most as many as a `Grid` has.
        feature_size = config.num_labels + 1 + _SHADES**3  # The classes, "no object", and the colour histogram.
        return num_regions, feature_size

    def __call__(self, images: Iterable[Image.Image]) -> list[Regions]:
        return [self._detect(image) for image in images]  # In a batch, the padding would change the result.

    @torch.inference_mode()
    def _detect(self, image: Image.Image) -> Regions:
        # The longer side becomes `_DETECTOR_PIXELS` long, and the image keeps its proportions.
        width, height = (max(1, round(side * _DETECTOR_PIXELS / max(image.size))) for side in image.size)
        pixels = np.array(image.resize((width, height), Image.Resampling.BICUBIC))
        outputs = self.model(self._pixel_values(pixels[None]))

        class_probs = outputs.logits[0].softmax(dim=1)  # [queries, classes]. The last class is "no object".
        num_regions, _ = self.shape
        best_queries = class_probs[:, :-1].amax(dim=1).topk(num_regions).indices

        centres, sizes = outputs.pred_boxes[0, best_queries].chunk(2, dim=1)
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1).clamp(0, 1).cpu().numpy()

        histograms = _colour_histograms(pixels, boxes)
        shares = np.hstack([class_probs[best_queries].cpu().numpy(), histograms], dtype=np.float32)
        # The scale brings the square roots of the shares to about unit variance.
        return Regions(_FEATURE_SCALE * np.sqrt(shares), boxes, *image.size)


def _resize_to_squares(images: Iterable[Image.Image], side: int) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Returns the pixels, as [images, side, side, colours], and each image's original width and height."""
    pixels = []
    sizes = []
    for image in images:
        pixels.append(np.asarray(image.resize((side, side), Image.Resampling.BICUBIC)))
        sizes.append(image.size)
    return np.stack(pixels), sizes


def _colour_histograms(pixels: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Returns the share of each box's pixels that has each colour, as [boxes, colours].

    `pixels` is [height, width, 3], in bytes. `boxes` is [boxes, 4], as shares of the image's size.
    """
    shades = pixels // (256 // _SHADES)
    colours = shades @ np.array([_SHADES**2, _SHADES, 1])  # [height, width]: one number for each mix of shades.
    height, width = colours.shape
    pixel_boxes = (boxes * np.array([width - 1, height - 1] * 2)).round().astype(int)

    histograms = []
    for x1, y1, x2, y2 in pixel_boxes:
        box_colours = colours[y1 : y2 + 1, x1 : x2 + 1]
        histograms.append(np.bincount(box_colours.ravel(), minlength=_SHADES**3) / box_colours.size)
    return np.stack(histograms)
