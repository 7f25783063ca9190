"""The models that find a photograph's regions: a grid of a ResNet's features, or a detector's objects."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

from dkd.config.recipe import SEEDED
from dkd.models import hub
from dkd.models.pretrained import load_weights, loading, seeded
from dkd.tasks.vqa.data.images.regions import Regions

GRID = 6
PIXELS = 384
"""Each side, after resizing: a ResNet then gives 2 × 2 cells to each region."""
_DETECTOR_PIXELS = 576
"""The longer side."""
_SHADES = 4
"""Of each of red, green and blue, in a box's histogram."""
_SCALE = 8
"""Brings the roots of some 150 shares to about a unit variance."""
_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's.
_BOXES = np.array([(x, y, x + 1, y + 1) for y, x in product(range(GRID), repeat=2)], np.float32) / GRID


@dataclass(frozen=True)
class Extractor(ABC):
    finds: ClassVar[str]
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
        return ((shares - shares.new_tensor(_MEAN)) / shares.new_tensor(_DEVIATION)).permute(0, 3, 1, 2)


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
        return [Regions(one, _BOXES, *size) for one, (_, size) in zip(features.cpu().numpy(), small, strict=True)]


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


def load_extractor(name: str) -> Extractor:
    if name == SEEDED:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4)
        with seeded(0):
            return Grid(transformers.ResNetModel(config).eval())
    folder = hub.locate(name, tokenizer=False)
    with loading(name, "a ResNet or a DETR"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type == "resnet":
            return Grid(load_weights(transformers.ResNetModel, folder, config))
        if config.model_type == "detr":
            return Detector(_load_detr(folder, config))
        raise ValueError(f"it is a {config.model_type}")


def _load_detr(folder: Path, config: Any) -> Any:
    """The public one keeps its ResNet-50 under timm's names. transformers has the same network, and needs no timm."""
    if (backbone := config.backbone_config).model_type == "resnet":
        return load_weights(transformers.DetrForObjectDetection, folder, config)
    if getattr(backbone, "backbone", None) != "resnet50" or config.dilation:
        raise ValueError("its backbone is not a plain ResNet-50")
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    saved = load_file(folder / "model.safetensors")
    weights = {_renamed(name): weight for name, weight in saved.items() if not name.endswith("num_batches_tracked")}
    return load_weights(transformers.DetrForObjectDetection, None, config, weights=weights)


def _renamed(name: str) -> str:
    name = re.sub(r"(?<=conv_encoder\.model\.)(conv|bn)1", r"embedder.embedder.\1", name)
    name = re.sub(r"\blayer(\d)\.", lambda stage: f"encoder.stages.{int(stage[1]) - 1}.layers.", name)
    name = re.sub(r"\b(conv|bn)(\d)\b", lambda layer: f"layer.{int(layer[2]) - 1}.{layer[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
