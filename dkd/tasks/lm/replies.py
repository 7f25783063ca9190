"""Has the teacher reply only to the prompts that no nearby cache has its reply to.

A reply is known by its prompt's token ids. The limits on its length are part of the teacher's identity, and
`StoredReplies` finds the replies that are still right under other limits.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from dkd.api import EarlierOutputs, ReusingPreprocessor, Sample, StoredColumn, source_of_model
from dkd.tasks.lm import released
from dkd.tasks.lm.checks import vocabulary_size
from dkd.tasks.lm.generation import generate_replies, reply_limit
from dkd.tasks.lm.loading import is_teacher, load_teacher, load_teacher_encoder
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import IS_GENERATED, RowRecord, SequenceRecord
from dkd.tasks.lm.tokens import Encoder

WEIGHTS_SOURCE = "the teacher's weights"
"""A scored split's column has this source if the teacher wrote some of its replies."""


class Reply(NamedTuple):
    """What the teacher wrote after a prompt."""

    prompt_ids: list[int]
    reply_ids: list[int]
    """The reply with its stop token, unless it was cut before that."""

    @classmethod
    def of(cls, sequence: SequenceRecord) -> "Reply":
        """Returns the reply in a stored sequence that was generated."""
        start = sequence["spans"][0][0]
        return cls(sequence["ids"][:start], sequence["ids"][start:])


def replies_identity(recipe: LmRecipe) -> object:
    """Returns all that shapes a reply, apart from its prompt. The teacher's files also decide its stop tokens."""
    teacher = recipe.teacher
    teacher_digest = source_of_model(teacher.model, required=True).digest
    return ["lm replies", teacher_digest, teacher.precision, teacher.generate, recipe.data.max_tokens]


@dataclass
class ReplyingPreprocessor(ReusingPreprocessor[list[int], Reply]):
    """The teacher's half of making a split's tokens. A subclass implements `generates_for` and `samples`."""

    recipe: LmRecipe
    encoder: Encoder
    vocab_size: int
    device: torch.device
    is_training_split: bool

    @abstractmethod
    def generates_for(self, record: RowRecord) -> bool:
        """Returns whether the teacher writes this row's last reply."""

    def inputs(self, records: Sequence[RowRecord]) -> list[list[list[int]]]:
        """Returns the prompt of each row that the teacher replies to, if it leaves room for a reply."""
        inputs = []
        for record in records:
            prompt_ids = self.encoder.prompt(record) if self.generates_for(record) else []
            inputs.append([prompt_ids] if reply_limit(len(prompt_ids), self.recipe) else [])
        return inputs

    def compute(self, inputs: Sequence[list[int]], counts: Counter[str]) -> list[Reply]:
        model = load_teacher(self.recipe, self.device).model
        stop_token_ids = self.encoder.stop_token_ids
        replies = generate_replies(model, inputs, stop_token_ids, self.vocab_size, self.recipe, self.device)
        return [Reply(prompt_ids, reply_ids) for prompt_ids, reply_ids in zip(inputs, replies, strict=True)]

    def outputs(self, sample: Sample) -> list[Reply]:
        return [Reply.of(sample.record)]

    def generated_sequences(
        self, record: RowRecord, replies: Sequence[Reply], counts: Counter[str]
    ) -> list[SequenceRecord]:
        """Returns the sequence of a row's prompt and the teacher's reply, with the reply in the loss.

        `replies` are the row's outputs: one, or none if there was no room for it. A reply that is cut or missing is
        added to `counts`, which the cache job prints.
        """
        if not replies:
            counts["examples left out, with no room for a reply"] += 1
            return []

        prompt_ids, reply_ids = replies[0]
        if reply_ids[-1] not in self.encoder.stop_token_ids:
            counts["replies cut before their end"] += 1
        ids = prompt_ids + reply_ids
        is_predicted = np.arange(len(ids)) >= len(prompt_ids)
        sequence = self.encoder.cut(record, ids, is_predicted, counts)
        if not self.is_training_split:  # The split's other replies may be the corpus's own.
            sequence[IS_GENERATED] = True
        return [sequence]


@dataclass
class StoredReplies(EarlierOutputs):
    """Reads the replies of a column that has other limits on their length, or that has no keys.

    A greedy reply does not depend on its limit, but for where it is cut. So a stored reply serves if it ended by
    itself, or if it is at least as long as today's limit allows.
    """

    stored: StoredColumn
    recipe: LmRecipe

    @classmethod
    def find(cls, stored: StoredColumn, recipe: LmRecipe) -> "StoredReplies | None":
        """Returns a reader of a nearby column, if this recipe's teacher wrote replies in it."""
        if not stored.name.startswith("tokens-") or not stored.settings.get("teacher.generate"):
            return None
        if stored.settings.get("teacher.precision") != recipe.teacher.precision:
            return None
        weights_source = stored.sources.get(WEIGHTS_SOURCE) or stored.sources.get("teacher.model")
        if not is_teacher(weights_source, recipe) or released.may_have_mixed_replies(stored, recipe):
            return None
        return cls(stored, recipe)

    def keys(self, split: str) -> Iterator[list[list[int] | None]]:
        is_all_generated = WEIGHTS_SOURCE not in self.stored.sources
        for sequence in self.stored.records(split):
            if is_all_generated or sequence.get(IS_GENERATED):
                reply = Reply.of(sequence)
                yield [reply.prompt_ids if self._serves(reply) else None]
            else:
                yield []

    def outputs(self, sample: Sample) -> list[Reply]:
        prompt_ids, reply_ids = Reply.of(sample.record)
        limit = reply_limit(len(prompt_ids), self.recipe)
        return [Reply(prompt_ids, reply_ids[:limit])]

    def _serves(self, reply: Reply) -> bool:
        """Returns whether the teacher would write this reply today, or its first tokens."""
        stop_token_ids = self._encoder.stop_token_ids
        if self.stored.predates_fault_checks:
            is_in_vocabulary = max(reply.reply_ids) < self._vocab_size
            if not is_in_vocabulary or released.fault_of_reply(reply.reply_ids, stop_token_ids):
                return False

        has_ended = reply.reply_ids[-1] in stop_token_ids
        return has_ended or len(reply.reply_ids) >= reply_limit(len(reply.prompt_ids), self.recipe)

    @cached_property
    def _encoder(self) -> Encoder:
        return load_teacher_encoder(self.recipe)

    @cached_property
    def _vocab_size(self) -> int:
        return vocabulary_size(self.recipe, self._encoder.tokenizer)
