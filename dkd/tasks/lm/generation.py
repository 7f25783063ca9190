"""Has the teacher write a greedy reply to each of some prompts."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from dkd import api
from dkd.tasks.lm.long_rope import long_rope_threshold
from dkd.tasks.lm.recipe import LmRecipe


@torch.inference_mode()
def generate_replies(
    model: Any,
    prompts: Sequence[list[int]],
    stop_token_ids: list[int],
    vocab_size: int,
    recipe: LmRecipe,
    device: torch.device,
) -> list[list[int]]:
    """Returns each reply up to its stop token. A prompt that leaves no room within `data.max_tokens` gets none."""
    pad_token_id = next(iter(stop_token_ids), 0)
    model.generation_config = GenerationConfig(eos_token_id=stop_token_ids or None, pad_token_id=pad_token_id)

    replies: list[list[int]] = [[] for _ in prompts]
    for indices in _batches(list(map(len, prompts)), recipe, long_rope_threshold(model.config)):
        width = max(len(prompts[index]) for index in indices)
        padded = torch.tensor([[-1] * (width - len(prompts[index])) + prompts[index] for index in indices])
        check = _LogitsCheck(vocab_size)
        outputs = model.generate(
            padded.clamp(min=0).to(device),
            attention_mask=(padded >= 0).long().to(device),
            max_new_tokens=min(recipe.teacher.generate, recipe.data.max_tokens - width),
            logits_processor=[check],
        )
        if check.has_failed:
            remedy = "Set teacher.precision=fp32, or check" if recipe.teacher.precision != "fp32" else "Check"
            raise api.UserError(f"The logits of {recipe.teacher.model} are not finite. {remedy} its weights.")

        for index, reply in zip(indices, outputs[:, width:].tolist(), strict=True):
            stops = (position + 1 for position, token in enumerate(reply) if token in stop_token_ids)
            replies[index] = reply[: next(stops, None)]
        api.Progress.moved()
    return replies


def _batches(lengths: list[int], recipe: LmRecipe, threshold: int | None) -> Iterator[list[int]]:
    """Yields the indices of prompts that can share a batch without changing each other's replies."""
    new_tokens = recipe.teacher.generate
    groups: dict[bool, list[int]] = {False: [], True: []}
    for index, length in enumerate(lengths):
        if not 0 < length < recipe.data.max_tokens:
            continue
        lacks_room = length + new_tokens > recipe.data.max_tokens
        crosses_threshold = threshold is not None and length <= threshold < length + new_tokens
        if lacks_room or crosses_threshold:
            yield [index]
        else:
            groups[threshold is not None and length > threshold].append(index)

    for group in groups.values():
        sizes = [lengths[index] + new_tokens for index in group]
        for positions in api.by_length(sizes, recipe.teacher.batch_tokens):
            yield [group[position] for position in positions]


class _LogitsCheck:
    """Notes a NaN, of which a greedy search would make token 0. It also rules out outputs that are only padding."""

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.has_failed: torch.Tensor | bool = False

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        logits[:, self.vocab_size :] = -torch.inf
        self.has_failed = ~logits.amax(dim=1).isfinite().all() | self.has_failed
        return logits
