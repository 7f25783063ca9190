"""Imitates CUDA's variable-length attention kernels for the simulated device, with plain formulas on a CPU.

They refuse the arguments that the real kernels refuse.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch

_CAUSAL_MASK_TYPE = 1


class _Sequence(NamedTuple):
    """Holds one sequence in fp32, as [heads, tokens, head size], with a key and a value for every query head."""

    tokens: slice
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    probs: torch.Tensor
    """The attention's weights, as [heads, queries, keys]."""


class _Attention(NamedTuple):
    """Holds one call's packed inputs, as [tokens, heads, head size]. The keys and values may have fewer heads."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    offsets: torch.Tensor
    max_length: int
    scale: float | None
    earlier_keys: int = -1
    """A query sees this many keys before its own, or all of them if it is -1."""

    def output(self) -> torch.Tensor:
        output = torch.full(self.query.shape, torch.nan)  # A kernel does not write the tokens outside all sequences.
        for sequence in self._sequences():
            output[sequence.tokens] = (sequence.probs @ sequence.value).transpose(0, 1)
        return output.to(self.query.dtype)

    def gradients(self, grad_output: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns the gradients of the query, the key and the value."""
        grad_query, grad_key, grad_value = (torch.full(self.query.shape, torch.nan) for _ in range(3))
        for tokens, query, key, value, probs in self._sequences():
            grad_sequence = grad_output[tokens].float().transpose(0, 1)
            grad_probs = grad_sequence @ value.mT
            grad_scores = probs * (grad_probs - (grad_probs * probs).sum(dim=2, keepdim=True)) * self._scale
            grad_query[tokens] = (grad_scores @ key).transpose(0, 1)
            grad_key[tokens] = (grad_scores.mT @ query).transpose(0, 1)
            grad_value[tokens] = (probs.mT @ grad_sequence).transpose(0, 1)

        key_heads = self.key.shape[1]
        grad_key, grad_value = (grad.unflatten(1, (key_heads, -1)).sum(dim=2) for grad in (grad_key, grad_value))
        return tuple(grad.to(self.query.dtype) for grad in (grad_query, grad_key, grad_value))

    @property
    def _scale(self) -> float:
        return self.scale or self.query.shape[2] ** -0.5

    def _sequences(self) -> Iterator[_Sequence]:
        """Checks the arguments as a real kernel does, and yields each sequence with its attention's weights."""
        assert self.offsets.dtype == torch.int32, "The offsets must be int32."
        assert self.offsets.diff().max() <= self.max_length, "A sequence is longer than the kernel was told."
        assert self.query.dtype == self.key.dtype == self.value.dtype, "The inputs must have one type."
        assert self.query.shape[2] % 8 == 0, "The head size must be a multiple of 8."

        group_size = self.query.shape[1] // self.key.shape[1]
        for start, end in pairwise(self.offsets.tolist()):
            query = self.query[start:end].float().transpose(0, 1)
            key = self.key[start:end].float().transpose(0, 1).repeat_interleave(group_size, dim=0)
            value = self.value[start:end].float().transpose(0, 1).repeat_interleave(group_size, dim=0)

            is_seen = torch.ones(end - start, end - start, dtype=torch.bool).tril()
            if self.earlier_keys >= 0:
                is_seen = is_seen.triu(-self.earlier_keys)
            scores = (query @ key.mT * self._scale).masked_fill(~is_seen, -torch.inf)
            yield _Sequence(slice(start, end), query, key, value, scores.softmax(dim=2))


def _flash(tensors: Any, offsets: torch.Tensor, max_length: int, options: dict[str, Any]) -> _Attention:
    query, key, value = tensors
    assert query.dtype in (torch.bfloat16, torch.float16), "FlashAttention takes only 16 bits."
    assert options["window_size_right"] == 0, "Only causal attention is simulated."
    return _Attention(query, key, value, offsets, max_length, options.get("scale"), options["window_size_left"])


def _flash_forward(*arguments: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    query, key, value, offsets, _, max_length, *_ = arguments
    output = _flash((query, key, value), offsets, max_length, options).output()
    return output, *(torch.empty(0) for _ in range(4))


def _flash_backward(*arguments: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    grad_output, query, key, value, _, _, offsets, _, max_length, *_ = arguments
    return _flash((query, key, value), offsets, max_length, options).gradients(grad_output)


def _efficient(tensors: Any, offsets: torch.Tensor, max_length: int, mask_type: int, scale: float | None) -> _Attention:
    query, key, value = tensors
    assert len(query) == 1 and query.shape[2] == key.shape[2], "It takes one row, and a key for each query head."
    assert mask_type == _CAUSAL_MASK_TYPE, "Only causal attention is simulated."
    return _Attention(query[0], key[0], value[0], offsets, max_length, scale)


def _efficient_forward(*arguments: Any, scale: float | None = None) -> tuple[Any, ...]:
    query, key, value, _, offsets, _, max_length, _, _, mask_type, *_ = arguments
    output = _efficient((query, key, value), offsets, max_length, mask_type, scale).output()
    return output[None], *(torch.empty(0) for _ in range(3)), max_length, max_length


def _efficient_backward(*arguments: Any, scale: float | None = None) -> tuple[Any, ...]:
    grad_output, query, key, value, _, _, offsets, _, max_length, _, _, _, _, _, mask_type, _ = arguments
    gradients = _efficient((query, key, value), offsets, max_length, mask_type, scale).gradients(grad_output[0])
    return *(gradient[None] for gradient in gradients), None


KERNELS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_efficient_attention_forward": _efficient_forward,
    "_efficient_attention_backward": _efficient_backward,
}
"""The keys are the names of aten's operators, which have no kernel for a CPU."""
