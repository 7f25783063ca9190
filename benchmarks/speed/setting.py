"""The sizes, device and precision that every side of a comparison shares."""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from dkd.sdk.nn.precision import Precision, choose_precision
from speed.turns import CORES

DROPOUT = 0.1
LABEL_SMOOTHING = 0.1
MULTI30K_PAIRS = 29_000


class Shape(NamedTuple):
    """The size of a translation student. Each field is named after its recipe key."""

    width: int
    layers: int
    heads: int
    feed_forward: int


LARGE = Shape(width=512, layers=6, heads=8, feed_forward=2048)
SMALL = Shape(width=192, layers=3, heads=4, feed_forward=512)
_TINY = Shape(width=16, layers=1, heads=2, feed_forward=16)


@dataclass(frozen=True)
class Setting:
    """Says where a benchmark works, and how large its corpora and batches are."""

    folder: Path
    device: str
    precision: Precision
    batch_tokens: int
    """The tokens in one rank's batch."""
    batch_examples: int
    """The VQA examples in one rank's batch."""
    pairs: int
    images: int
    shard_pairs: int
    """The pairs in a shard, where the cache job is timed."""
    shard_images: int
    """The images in a shard, where the cache job is timed."""
    steps_a_line: int
    """The steps between two logged lines of a full-size student."""
    is_tiny: bool = False
    """Whether the models have only a few thousand weights, which is for trying the benchmarks themselves."""
    chats: int = 512
    chat_tokens: int = 24
    """The median length of a generated chat."""

    @classmethod
    def of(cls, folder: Path, device: str, *, shards: int, is_tiny: bool) -> "Setting":
        """Returns the usual setting for a device, with corpora of at least so many shards.

        For a CPU, it also hides any GPU from the programs that are started.
        """
        if device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        elif not torch.cuda.is_available():
            sys.exit("PyTorch finds no GPU. Use --device cpu.")
        os.environ["DS_ACCELERATOR"] = device  # Otherwise DeepSpeed prints a notice among the results.
        precision = choose_precision("auto", torch.device(device))

        if device == "cuda":
            return cls(
                folder,
                device,
                precision,
                batch_tokens=8192,
                batch_examples=256,
                pairs=4000 * shards,
                images=128 * shards,
                shard_pairs=4000,
                shard_images=128,
                steps_a_line=10,
                is_tiny=is_tiny,
            )
        return cls(
            folder,
            device,
            precision,
            batch_tokens=1500,
            batch_examples=32,
            pairs=1000 * shards if is_tiny else MULTI30K_PAIRS,
            images=32 * shards,
            shard_pairs=1000 if is_tiny else 500,
            shard_images=32,
            steps_a_line=1,
            is_tiny=is_tiny,
        )

    def cores(self, ranks: int) -> list[int]:
        """Returns the cores that a side may use: one for each rank on a CPU, and all of them beside a GPU."""
        return CORES[:ranks] if self.device == "cpu" else CORES

    def shape(self, shape: Shape) -> Shape:
        """Returns the shape, or a toy one in a tiny setting."""
        return _TINY if self.is_tiny else shape


def hardware(device: str) -> str:
    """Describes the processors that a benchmark runs on."""
    if device == "cuda":
        return f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = match[1] if match else os.uname().machine
    return f"one core a rank of {processor}"
