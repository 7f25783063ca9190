"""Runs a `transformers` model's `generate` over many prompts, in batches of similar length."""

from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Literal

import torch

from dkd.reporting.progress import Progress
from dkd.sdk.batching.padding import by_length
from dkd.sdk.generation.outputs import Generation


@torch.inference_mode()
def generate_in_batches(
    prompts: Sequence[list[int]],
    generate_batch: Callable[[torch.Tensor, torch.Tensor, list[int]], torch.Tensor],
    *,
    device: torch.device,
    batch_tokens: int,
    stop_token_ids: Container[int],
    reserved_tokens: int = 0,
    groups: Sequence[Hashable] | None = None,
    pad_token_id: int = 0,
    padding_side: Literal["left", "right"] = "right",
) -> list[Generation]:
    """Returns what a model writes for each prompt, in the order of the prompts.

    Args:
        prompts: The token ids of each prompt. No prompt may be empty.
        generate_batch: Calls the model. It is given `input_ids` and `attention_mask`, both [batch, length] and on
            `device`, and the indices of the batch's prompts. It returns only the new tokens, [batch, new_tokens].
        device: Where the model takes its inputs.
        batch_tokens: The most tokens in a padded batch. A prompt that is longer has a batch to itself.
        stop_token_ids: The tokens that end an output. An output with none of them is marked as cut.
        reserved_tokens: How many tokens each prompt counts for beyond its length, to leave memory for its output.
        groups: A key for each prompt. Prompts share a batch only if their keys are equal.
        pad_token_id: The token that fills the masked positions.
        padding_side: "left" for a decoder-only model, which goes on from its prompt's last position.
    """
    sizes = [len(prompt) + reserved_tokens for prompt in prompts]

    generations: dict[int, Generation] = {}
    for indices in _batches(sizes, batch_tokens, groups):
        input_ids, attention_mask = _pad([prompts[index] for index in indices], pad_token_id, padding_side)
        new_token_ids = generate_batch(input_ids.to(device), attention_mask.to(device), indices)

        for index, row in zip(indices, new_token_ids.tolist(), strict=True):
            generations[index] = Generation.up_to_stop(row, stop_token_ids)
        Progress.moved()

    return [generations[index] for index in range(len(prompts))]


def _batches(sizes: Sequence[int], batch_tokens: int, groups: Sequence[Hashable] | None) -> Iterator[list[int]]:
    """Yields the indices of each batch's prompts, which are of one group and of similar size.

    `sizes` has the number of tokens that each prompt counts for, and `groups` has each prompt's group, if any.
    """
    indices_by_group: dict[Hashable, list[int]] = defaultdict(list)
    for index in range(len(sizes)):
        group = groups[index] if groups else None
        indices_by_group[group].append(index)

    for indices in indices_by_group.values():
        for positions in by_length([sizes[index] for index in indices], batch_tokens):
            yield [indices[position] for position in positions]


def _pad(prompts: Sequence[list[int]], pad_token_id: int, side: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the `input_ids` and the `attention_mask` of a batch, both [batch, length]."""
    length = max(len(prompt) for prompt in prompts)

    id_rows = []
    mask_rows = []
    for prompt in prompts:
        padding = length - len(prompt)
        before = padding if side == "left" else 0
        after = padding - before
        id_rows.append([pad_token_id] * before + prompt + [pad_token_id] * after)
        mask_rows.append([0] * before + [1] * len(prompt) + [0] * after)
    return torch.tensor(id_rows), torch.tensor(mask_rows)
