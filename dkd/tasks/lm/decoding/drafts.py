"""Holds the replies that are being written, and adds a token to them whichever way the logits were computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dkd.api import Generation, Progress, UserError
from dkd.tasks.lm.decoding.sampling import Sampling


class Request(NamedTuple):
    """Asks for one reply."""

    prompt_ids: list[int]
    limit: int
    """The most tokens in the reply. A limit of 0 gives none."""
    seed: int = 0
    """Any integer from 0 up. It decides the draws of a sampled reply."""


class StepLogits(NamedTuple):
    """Holds the logits from which some replies have each got one token. A reply's steps come in order, once each."""

    indices: list[int]
    """The index of each row's request."""
    positions: list[int]
    """The position of each row's new token in its reply, from 0."""
    token_ids: list[int]
    """The token that each row chose."""
    logits: torch.Tensor
    """[rows, vocab_size] in fp32, as the model gave them: no temperature, truncation or penalty has been applied."""


OnLogits = Callable[[StepLogits], None]


@dataclass
class Drafts:
    """The reply to each request, as far as it has been written."""

    requests: Sequence[Request]
    sampling: Sampling
    stop_token_ids: list[int]
    vocab_size: int
    not_finite_message: str
    on_logits: OnLogits | None = None

    def __post_init__(self) -> None:
        self.sequences = [list(request.prompt_ids) for request in self.requests]
        """Each request's prompt, and then its reply so far."""

    def is_finished(self, index: int) -> bool:
        return self._has_stopped(index) or len(self.sequences[index]) >= self.final_length(index)

    def reply(self, index: int) -> Generation:
        """Returns a finished reply."""
        reply_ids = self.sequences[index][len(self.requests[index].prompt_ids) :]
        return Generation(reply_ids, is_cut=not self._has_stopped(index))

    def final_length(self, index: int) -> int:
        """Returns the most tokens that a request's prompt and reply can have together."""
        request = self.requests[index]
        return len(request.prompt_ids) + request.limit

    def extend(self, indices: list[int], logits: torch.Tensor) -> list[int]:
        """Adds a token to each of these unfinished replies, from logits of [rows, outputs]. Returns the tokens."""
        Progress.moved()  # A batch of long replies can take longer than the watchdog waits.
        logits = logits[:, : self.vocab_size].float()  # The output layer may be padded beyond the vocabulary.
        # A search would silently turn a NaN into token 0. A row's maximum is NaN if any of its logits is.
        if not logits.amax(dim=1).isfinite().all():
            raise UserError(self.not_finite_message)

        sequences = [self.sequences[index] for index in indices]
        seeds = [self.requests[index].seed for index in indices]
        token_ids = self.sampling.choose(logits, sequences, seeds).tolist()
        if self.on_logits:
            positions = [self._reply_length(index) for index in indices]
            self.on_logits(StepLogits(indices, positions, token_ids, logits))

        for index, token_id in zip(indices, token_ids, strict=True):
            self.sequences[index].append(token_id)
        return token_ids

    def _reply_length(self, index: int) -> int:
        return len(self.sequences[index]) - len(self.requests[index].prompt_ids)

    def _has_stopped(self, index: int) -> bool:
        return self._reply_length(index) > 0 and self.sequences[index][-1] in self.stop_token_ids
