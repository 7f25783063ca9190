"""Says how the teacher's next-token distributions are stored, and turns its logits into that form."""

import zlib
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from dkd.api import TargetStore
from dkd.tasks.lm.recipe import LmRecipe

Targets = dict[str, np.ndarray]
"""The arrays of `TARGET_STORE` for one sequence."""

TARGET_STORE = TargetStore("target_ids", "target_probs")
FILES_PER_SAMPLE = 1 + len(TARGET_STORE.array_names)
"""A sample of targets has its JSON record, and the arrays of `TARGET_STORE`."""

SCORED_TOP_K = 64
_SCORED_TAIL_SAMPLES = 64
_LOGITS_IN_CPU_CACHE = 1 << 19
"""A CPU encodes this many logits at a time. Such small temporary tensors also leave only small holes in the heap."""


@dataclass(frozen=True)
class TargetFormat:
    """Says what is kept of each distribution. A `top_k` of None keeps the whole vocabulary."""

    top_k: int | None
    tail_samples: int
    temperature: float

    @classmethod
    def of(cls, recipe: LmRecipe, *, is_training: bool) -> Self:
        """Returns a split's format. A scored split's is the same for every student, so that scores can be compared."""
        teacher = recipe.teacher
        if not is_training:
            return cls(SCORED_TOP_K, _SCORED_TAIL_SAMPLES, temperature=1)
        if teacher.top_k is None:
            # The whole distribution has no tail, and takes its temperature when it is read.
            return cls(top_k=None, tail_samples=0, temperature=1)
        return cls(teacher.top_k, teacher.tail_samples, teacher.temperature)

    @classmethod
    def while_generating(cls, recipe: LmRecipe, *, is_training: bool) -> Self | None:
        """Returns the format in which a split's targets are taken while the teacher generates, or None if none are.

        Those wait on disk until their column is written, for which whole distributions are too large.
        """
        if is_training and (not recipe.loss.kl or recipe.teacher.top_k is None):
            return None
        return cls.of(recipe, is_training=is_training)

    def settings(self) -> dict[str, Any]:
        return {
            "teacher.top_k": self.top_k,
            "teacher.tail_samples": self.tail_samples,
            "teacher.temperature": float(self.temperature),
        }


class TargetEncoder:
    """Fills the `targets` of one sequence from the blocks of its labels' logits, which must come in order.

    `ids` are the sequence's tokens, which seed the draws from the tail. So those do not depend on the sequence's batch,
    or on whether the teacher wrote it or read it. `dense_dtype` is the type of whole distributions.
    """

    def __init__(
        self, target_format: TargetFormat, vocab_size: int, ids: list[int], labels: int, dense_dtype: str = "float32"
    ) -> None:
        self.format = target_format
        self.vocab_size = vocab_size
        self.ids = ids
        self.targets = TARGET_STORE.zeros(
            labels, vocab_size, target_format.top_k, target_format.tail_samples, dense_dtype=dense_dtype
        )
        self._labels_done = 0
        self._blocks_done = 0

    def add(self, logits: torch.Tensor) -> None:
        """Writes the targets for the next block of logits, which is [tokens, outputs]."""
        seed = zlib.crc32(np.array(self.ids, np.int64).tobytes(), self._blocks_done)
        generator = np.random.default_rng(seed)
        self._blocks_done += 1

        logits = logits[:, : self.vocab_size]  # The output layer may be padded beyond the vocabulary.
        chunk_size = max(1, _LOGITS_IN_CPU_CACHE // self.vocab_size) if logits.is_cpu else len(logits)
        for chunk in logits.split(chunk_size):
            log_probs = (chunk / self.format.temperature).log_softmax(dim=1)
            encoded = TARGET_STORE.encode(log_probs, self.format.top_k, self.format.tail_samples, generator)

            rows = slice(self._labels_done, self._labels_done + len(chunk))
            for name, values in encoded.items():
                self.targets[name][rows] = values
            self._labels_done = rows.stop
