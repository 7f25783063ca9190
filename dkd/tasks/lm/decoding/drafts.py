"""Holds the replies that are being written, and adds a token to them whichever way the logits were computed."""

from collections.abc import Sequence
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


class FinishedReply(NamedTuple):
    """Is reported when a request's reply has ended."""

    request_index: int
    generation: Generation
    hidden_states: torch.Tensor | None
    """[reply tokens, width]: the decoder's output from which each token was chosen, if that was asked for.

    The output layer turns these into the reply's logits. Those would take a hundred times the memory to keep.
    """


@dataclass
class Drafts:
    """The reply to each request, as far as it has been written."""

    requests: Sequence[Request]
    sampling: Sampling
    stop_token_ids: list[int]
    vocab_size: int
    not_finite_message: str
    keeps_states: bool = False

    def __post_init__(self) -> None:
        self.sequences = [list(request.prompt_ids) for request in self.requests]
        """Each request's prompt, and then its reply so far."""

    def is_finished(self, index: int) -> bool:
        return self._has_stopped(index) or len(self.sequences[index]) >= self.final_length(index)

    def report(self, index: int, hidden_states: torch.Tensor | None = None) -> FinishedReply:
        """Returns the report of a finished draft."""
        reply_ids = self.sequences[index][len(self.requests[index].prompt_ids) :]
        return FinishedReply(index, Generation(reply_ids, is_cut=not self._has_stopped(index)), hidden_states)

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

        for index, token_id in zip(indices, token_ids, strict=True):
            self.sequences[index].append(token_id)
        return token_ids

    def reply_length(self, index: int) -> int:
        return len(self.sequences[index]) - len(self.requests[index].prompt_ids)

    def _has_stopped(self, index: int) -> bool:
        return self.reply_length(index) > 0 and self.sequences[index][-1] in self.stop_token_ids
