"""Finds the first tokens that prompts have in common, such as a system prompt and worked examples."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

_MIN_FURTHER_TOKENS = 128
"""Prompts may get a prefix of their own if they share so many more tokens than all the prompts do."""


class PrefixGroup(NamedTuple):
    """Names the prompts that start with a prefix, which may be empty."""

    prefix_ids: list[int]
    indices: list[int]


def group_by_prefix(prompts: Mapping[int, list[int]], min_length: int, batch_tokens: int) -> list[PrefixGroup]:
    """Divides prompts, which are given by their indices, into groups with a prefix of `min_length` tokens or none.

    A prefix never has a prompt's last token, whose output is needed. Usually there is one group. But one prompt
    with another system prompt must not cost the others theirs. Groups do not share a batch, so some prompts are set
    apart only if that saves reading at least `batch_tokens` tokens.
    """
    if not prompts:
        return []
    heads = {index: prompt[:-1] for index, prompt in prompts.items()}
    common_length = len(common_prefix(list(heads.values())))

    # Sorting puts the prompts with a longer prefix next to each other.
    in_order = sorted(heads, key=heads.__getitem__)
    runs = [in_order[:1]]
    for previous, index in pairwise(in_order):
        if len(common_prefix([heads[previous], heads[index]])) < common_length + _MIN_FURTHER_TOKENS:
            runs.append([])
        runs[-1].append(index)

    groups = []
    others = []
    for run in runs:
        further_tokens = len(common_prefix([heads[index] for index in run])) - common_length
        if further_tokens * (len(run) - 1) >= batch_tokens:
            groups.append(run)
        else:
            others += run
    if others:
        groups.append(others)

    prefix_groups = []
    for indices in groups:
        prefix_ids = common_prefix([heads[index] for index in indices])
        is_worth_sharing = len(indices) > 1 and len(prefix_ids) >= min_length
        prefix_groups.append(PrefixGroup(prefix_ids if is_worth_sharing else [], sorted(indices)))
    return prefix_groups


def common_prefix(sequences: list[list[int]]) -> list[int]:
    """Returns the tokens that all the sequences begin with."""
    # What the first and the last in sorted order share, all the others share too.
    first = min(sequences)
    last = max(sequences)
    for position, token_id in enumerate(first):
        if token_id != last[position]:
            return first[:position]
    return first
