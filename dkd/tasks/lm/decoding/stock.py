"""Writes replies with stock `generate`, in padded batches. It serves any causal model."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from dkd.api import generate_in_batches
from dkd.tasks.lm.decoding.drafts import Drafts
from dkd.tasks.lm.long_rope import long_rope_threshold


def write_with_stock_generate(
    model: Any, drafts: Drafts, indices: Sequence[int], batch_tokens: int, device: torch.device
) -> None:
    """Finishes the drafts that have these indices."""
    # A batch has one limit, so that no row goes on past the model's last position while another is unfinished.
    indices_by_limit = defaultdict(list)
    for index in indices:
        indices_by_limit[drafts.requests[index].limit].append(index)

    with _greedy_settings(model, drafts.stop_token_ids):
        for limit, limit_indices in indices_by_limit.items():
            _write_up_to(limit, model, drafts, limit_indices, batch_tokens, device)


@contextmanager
def _greedy_settings(model: Any, stop_token_ids: list[int]) -> Iterator[None]:
    """Sets aside the model's own settings, which may ask for sampling or penalties. An export still needs them."""
    own_settings = model.generation_config
    pad_token_id = stop_token_ids[0] if stop_token_ids else 0
    model.generation_config = GenerationConfig(eos_token_id=stop_token_ids or None, pad_token_id=pad_token_id)
    try:
        yield
    finally:
        model.generation_config = own_settings


def _write_up_to(
    limit: int, model: Any, drafts: Drafts, indices: Sequence[int], batch_tokens: int, device: torch.device
) -> None:
    def generate_batch(input_ids: torch.Tensor, attention_mask: torch.Tensor, rows: list[int]) -> torch.Tensor:
        output_ids = model.generate(
            input_ids,
            attention_mask=attention_mask,
            max_new_tokens=limit,
            logits_processor=[_DraftsChoose(drafts, [indices[row] for row in rows])],
            synced_gpus=False,  # Ranks write different numbers of batches. The engine keeps them in step.
        )
        return output_ids[:, input_ids.shape[1] :]

    prompts = [drafts.requests[index].prompt_ids for index in indices]
    rope_threshold = long_rope_threshold(model.config)
    generate_in_batches(
        prompts,
        generate_batch,
        device=device,
        batch_tokens=batch_tokens,
        stop_token_ids=drafts.stop_token_ids,
        reserved_tokens=limit,
        groups=[_rope_group(index, len(prompt), limit, rope_threshold) for index, prompt in enumerate(prompts)],
        padding_side="left",
    )


def _rope_group(index: int, prompt_length: int, limit: int, rope_threshold: int | None) -> Hashable:
    """Returns a key that is equal for prompts that can share a batch without changing each other's replies.

    Under LongRoPE a batch has one set of frequencies, which its longest prompt decides. So a prompt whose reply may
    cross the threshold has a key of its own: its index.
    """
    if rope_threshold is None or prompt_length + limit <= rope_threshold:
        return "short"
    if prompt_length > rope_threshold:
        return "long"
    return index


@dataclass(frozen=True)
class _DraftsChoose:
    """A logits processor that lets the drafts choose their tokens, and leaves a greedy search no other choice."""

    drafts: Drafts
    indices: list[int]
    """The draft of each row of the batch."""

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        forced_logits = torch.zeros_like(logits)
        rows = [row for row, index in enumerate(self.indices) if index not in self.drafts.finished]
        if not rows:  # On some devices, `generate` learns a step late that all rows have ended.
            return forced_logits

        row_ids = torch.tensor(rows, device=logits.device)
        token_ids = self.drafts.extend([self.indices[row] for row in rows], logits[row_ids])
        forced_logits[row_ids, torch.tensor(token_ids, device=logits.device)] = 1
        return forced_logits
