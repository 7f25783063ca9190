"""Turns a teacher's next-token distributions into a sample's arrays, and a batch of such arrays into targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch.special import entr

from dkd.sdk.batching.padding import concatenate_padded
from dkd.sdk.targets.sparse import SparseTargets, sparsify

Tail = Literal["sampled", "bucket", "dropped"]
"""Says what a loss does with the teacher's mass outside the top k. See `TargetStore.read`."""

_MIN_LOG_PROB = -1e4
"""A stored log-probability is at least this, which is finite in 16 bits."""
_ID_BYTES = 4
_ENTROPY_BYTES = 4


class TargetBatch(NamedTuple):
    targets: SparseTargets
    tail_mass: torch.Tensor | None = None
    """[tokens]: the teacher's mass outside the targets' ids, if it is to be compared as one bucket."""


@dataclass(frozen=True)
class TargetStore:
    """Names the arrays that hold a sample's next-token targets, and writes and reads them.

    With an `entropy_name`, the three fields of `SparseTargets` are stored as they are. Without one the layout is
    compact, since all the sampled entries have the same probability:

    - the ids are [tokens, top_k + samples]
    - the probabilities are [tokens, top_k + 2]: the top k, then the tail's mass, then the entropy
    - if the whole vocabulary is kept, there are no ids, and the probabilities' array holds log-probabilities, so that
      they can be read at any temperature

    In every method, `top_k` and `samples` mean what they do in `sparsify`.
    """

    ids_name: str
    probs_name: str
    entropy_name: str | None = None

    @property
    def array_names(self) -> tuple[str, ...]:
        if self.entropy_name:
            return self.ids_name, self.probs_name, self.entropy_name
        return self.ids_name, self.probs_name

    def bytes_per_token(self, vocab_size: int, top_k: int | None, samples: int, dtype: str) -> int:
        """Estimates what a token's targets take in a shard that stores probabilities in this `dtype`."""
        float_bytes = np.dtype(dtype).itemsize
        if self.entropy_name:
            entries = vocab_size if top_k is None else top_k + samples
            return entries * (_ID_BYTES + float_bytes) + _ENTROPY_BYTES
        if top_k is None:
            return vocab_size * float_bytes
        # The two floats after the top k are the tail's mass and the entropy.
        return (top_k + samples) * _ID_BYTES + (top_k + 2) * float_bytes

    def zeros(
        self, tokens: int, vocab_size: int, top_k: int | None, samples: int, *, dense_dtype: str = "float32"
    ) -> dict[str, np.ndarray]:
        """Returns arrays of zeros with the shapes that `encode` gives for this many tokens.

        `dense_dtype` is the type of a compact layout's log-probabilities, which are large enough for it to matter.
        """
        top_k = _effective_top_k(vocab_size, top_k, samples)
        entries = vocab_size if top_k is None else top_k + samples
        if self.entropy_name:
            return {
                self.ids_name: np.zeros((tokens, entries), np.int64),
                self.probs_name: np.zeros((tokens, entries), np.float32),
                self.entropy_name: np.zeros(tokens, np.float32),
            }
        if top_k is None:
            return {
                self.probs_name: np.zeros((tokens, vocab_size), dense_dtype),
                self.ids_name: np.zeros((tokens, 0), np.uint16),
            }
        id_dtype = np.uint16 if vocab_size <= 1 << 16 else np.int32
        return {
            # The two columns after the top k hold the tail's mass and the entropy.
            self.probs_name: np.zeros((tokens, top_k + 2), np.float32),
            self.ids_name: np.zeros((tokens, entries), id_dtype),
        }

    def encode(
        self, log_probs: torch.Tensor, top_k: int | None, samples: int, seed: int | np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Returns the arrays that store the teacher's `log_probs`, which are [tokens, vocab_size]."""
        tokens, vocab_size = log_probs.shape
        top_k = _effective_top_k(vocab_size, top_k, samples)

        tensors: Sequence[torch.Tensor]
        if self.entropy_name:
            tensors = sparsify(log_probs, top_k, samples, seed)
        elif top_k is None:
            # The whole vocabulary needs no ids, and is stored as log-probabilities.
            tensors = [torch.empty(tokens, 0, dtype=torch.int64), log_probs.clamp(min=_MIN_LOG_PROB)]
        else:
            ids, probs, entropy = sparsify(log_probs, top_k, samples, seed)
            # The sampled entries share the tail's mass. Without any, that mass is what the top k leave over.
            tail_mass = probs[:, top_k:].sum(1) if samples else (1 - probs.sum(1)).clamp(min=0)
            tensors = [ids, torch.cat([probs[:, :top_k], tail_mass[:, None], entropy[:, None]], dim=1)]
        return {name: tensor.cpu().numpy() for name, tensor in zip(self.array_names, tensors, strict=True)}

    def read(
        self,
        arrays: Sequence[Mapping[str, np.ndarray]],
        tokens: int | None = None,
        *,
        tail: Tail = "sampled",
        temperature: float = 1,
    ) -> TargetBatch:
        """Joins the `arrays` of several samples into targets, with rows of zeros after them up to so many `tokens`.

        Only the compact layout offers a choice of `tail`. `sampled` spreads its mass over the entries that were drawn,
        `bucket` returns the mass by itself, and `dropped` renormalizes the top k. `temperature` applies only where the
        compact layout kept the whole vocabulary. Sparse targets have the temperature that they were encoded at.
        """
        stored_tokens = sum(len(sample_arrays[self.ids_name]) for sample_arrays in arrays)

        def join(name: str, length: int | None = None) -> torch.Tensor:
            return concatenate_padded([sample_arrays[name] for sample_arrays in arrays], length or stored_tokens)

        if self.entropy_name:
            if tail != "sampled":
                raise ValueError(f"tail={tail} needs the compact layout, which has no entropy_name.")
            ids = join(self.ids_name, tokens).long()
            return TargetBatch(SparseTargets(ids, join(self.probs_name, tokens), join(self.entropy_name, tokens)))

        ids = join(self.ids_name).long()
        targets, tail_mass = _expand_compact(ids, join(self.probs_name).float(), tail, temperature)
        if tokens is None:
            return TargetBatch(targets, tail_mass)

        # The padding is added last, because a stored row of zeros would not expand to a row of zeros.
        targets = SparseTargets._make(_pad_rows(field, tokens) for field in targets)
        return TargetBatch(targets, None if tail_mass is None else _pad_rows(tail_mass, tokens))


def _effective_top_k(vocab_size: int, top_k: int | None, samples: int) -> int | None:
    """Returns `top_k`, or None if the whole vocabulary is kept."""
    return None if top_k is None or top_k + samples >= vocab_size else top_k


def _expand_compact(ids: torch.Tensor, values: torch.Tensor, tail: Tail, temperature: float) -> TargetBatch:
    """Returns the targets that the two arrays of the compact layout stand for.

    `values` is [tokens, top_k + 2]: the top k probabilities, the tail's mass and the entropy. If `ids` has no columns,
    `values` holds the log-probabilities of the whole vocabulary instead.
    """
    is_dense = ids.shape[1] == 0
    if is_dense:
        log_probs = (values / temperature).log_softmax(dim=1)
        probs = log_probs.exp()
        return TargetBatch(SparseTargets(ids, probs, entropy=-(probs * log_probs).sum(dim=1)))

    top_probs = values[:, :-2]
    tail_mass = values[:, -2]
    stored_entropy = values[:, -1]
    top_k = top_probs.shape[1]
    if tail == "sampled":
        samples = ids.shape[1] - top_k
        sampled_probs = (tail_mass[:, None] / samples).expand(-1, samples)
        return TargetBatch(SparseTargets(ids, torch.cat([top_probs, sampled_probs], dim=1), stored_entropy))

    top_ids = ids[:, :top_k]
    if tail == "bucket":
        entropy = entr(top_probs).sum(dim=1) + entr(tail_mass)
        return TargetBatch(SparseTargets(top_ids, top_probs, entropy), tail_mass)

    # The tail is dropped, so the top k are renormalized.
    top_probs = top_probs / top_probs.sum(dim=1, keepdim=True)
    return TargetBatch(SparseTargets(top_ids, top_probs, entropy=entr(top_probs).sum(dim=1)))


def _pad_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """Appends rows of zeros, up to so many rows."""
    padding = tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])
    return torch.cat([tensor, padding])
