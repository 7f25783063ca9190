"""Writes replies with stock `generate`, in padded batches. It serves any causal model."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from dkd.api import by_length
from dkd.tasks.lm.decoding.drafts import Drafts, FinishedReply
from dkd.tasks.lm.long_rope import long_rope_threshold
from dkd.tasks.lm.network import decoder_of


def write_with_stock_generate(
    model: Any, drafts: Drafts, indices: Sequence[int], batch_tokens: int, device: torch.device
) -> Iterator[FinishedReply]:
    """Finishes the drafts that have these indices, and reports each when its batch has ended."""
    rope_threshold = long_rope_threshold(model.config)
    groups = defaultdict(list)
    for index in indices:
        request = drafts.requests[index]
        # A batch has one limit, so that no row goes on past the model's last position while another is unfinished.
        key = (request.limit, _rope_group(index, len(request.prompt_ids), request.limit, rope_threshold))
        groups[key].append(index)

    for group in groups.values():
        for positions in by_length([drafts.final_length(index) for index in group], batch_tokens):
            batch = [group[position] for position in positions]
            yield from _write_batch(model, drafts, batch, device)


def _write_batch(model: Any, drafts: Drafts, indices: list[int], device: torch.device) -> list[FinishedReply]:
    prompts = [torch.tensor(drafts.requests[index].prompt_ids) for index in indices]
    input_ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    masks = [torch.ones_like(prompt) for prompt in prompts]
    attention_mask = pad_sequence(masks, batch_first=True, padding_side="left")

    step_states = []

    def keep_last_states(module: Any, inputs: Any, outputs: Any) -> None:
        if drafts.keeps_states:
            step_states.append(outputs[0][:, -1].clone())

    with _greedy_settings(model, drafts.stop_token_ids), decoder_of(model).register_forward_hook(keep_last_states):
        model.generate(
            input_ids.to(device),
            attention_mask=attention_mask.to(device),
            max_new_tokens=drafts.requests[indices[0]].limit,
            logits_processor=[_DraftsChoose(drafts, indices)],
            synced_gpus=False,  # Ranks write different numbers of batches. The engine keeps them in step.
        )

    if not drafts.keeps_states:
        return [drafts.report(index) for index in indices]
    hidden_states = torch.stack(step_states, dim=1).to(device)  # [rows, steps, width]
    return [drafts.report(index, hidden_states[row, : drafts.reply_length(index)]) for row, index in enumerate(indices)]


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
        rows = [row for row, index in enumerate(self.indices) if not self.drafts.is_finished(index)]
        if not rows:  # On some devices, `generate` learns a step late that all rows have ended.
            return forced_logits

        row_ids = torch.tensor(rows, device=logits.device)
        token_ids = self.drafts.extend([self.indices[row] for row in rows], logits[row_ids])
        forced_logits[row_ids, torch.tensor(token_ids, device=logits.device)] = 1
        return forced_logits
