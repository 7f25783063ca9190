"""What every side of a comparison shares."""

import os
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from dkd.sdk.nn.precision import Precision, choose_precision
from speed.turns import CORES

DROPOUT = SMOOTHING = 0.1


class Shape(NamedTuple):
    """A translation student's, under its recipe keys."""

    width: int
    layers: int
    heads: int
    feed_forward: int


LARGE, SMALL = Shape(512, 6, 8, 2048), Shape(192, 3, 4, 512)


@dataclass(frozen=True)
class Setting:
    folder: Path
    device: str
    precision: Precision
    batch_tokens: int
    """A rank's, like `batch_examples`."""
    batch_examples: int
    pairs: int
    images: int
    shard_pairs: int
    """Where the cache job is timed, like `shard_images`."""
    shard_images: int
    steps_a_line: int
    """Between the logged lines of a full-size student."""
    is_tiny: bool = False
    """Models of a few thousand weights, to try the benchmarks themselves."""
    chats: int = 512
    chat_tokens: int = 24
    """The median of a generated chat."""

    @classmethod
    def of(cls, folder: Path, device: str, *, shards: int, is_tiny: bool) -> "Setting":
        """With so many shards of images. For a CPU, it hides any GPU from the programs that are started."""
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU. Use --device cpu.")
        os.environ["DS_ACCELERATOR"] = device  # Or DeepSpeed prints a notice among the results.
        kind = choose_precision("auto", torch.device(device))
        if device == "cuda":
            return cls(folder, device, kind, 8192, 256, 4000 * shards, 128 * shards, 4000, 128, 10, is_tiny)
        setting = cls(folder, device, kind, 1500, 32, 29_000, 32 * shards, 500, 32, 1, is_tiny)
        return replace(setting, pairs=1000 * shards, shard_pairs=1000) if is_tiny else setting

    def cores(self, ranks: int) -> list[int]:
        return CORES[:ranks] if self.device == "cpu" else CORES

    def shape(self, shape: Shape) -> Shape:
        return Shape(16, 1, 2, 16) if self.is_tiny else shape


def hardware(device: str) -> str:
    if device == "cuda":
        return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"one core a rank of {name[1] if name else os.uname().machine}"
