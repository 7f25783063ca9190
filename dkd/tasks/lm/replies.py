"""Has the teacher write the replies of `teacher.generate`, but only to the prompts that no nearby cache has.

A reply is known by its prompt's token ids. The limits on its length are part of the teacher's identity, and
`StoredReplies` finds the replies that are still right under other limits.
"""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from dkd.api import EarlierOutputs, Sample, StoredColumn, StreamingPreprocessor, source_of_model
from dkd.tasks.lm import released
from dkd.tasks.lm.checks import vocabulary_size
from dkd.tasks.lm.decoding.drafts import Request
from dkd.tasks.lm.decoding.sampling import GREEDY
from dkd.tasks.lm.generation import reply_limit
from dkd.tasks.lm.loading import is_teacher, load_teacher_encoder
from dkd.tasks.lm.local_teacher import write_replies
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import IS_GENERATED, RowRecord, SequenceRecord
from dkd.tasks.lm.target_format import TargetFormat, Targets
from dkd.tasks.lm.tokens import Encoder

WEIGHTS_SOURCE = "the teacher's weights"
"""A scored split's column has this source if the teacher wrote some of its replies."""
_FORMAT_KEY = "target_format"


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


class WrittenReply(NamedTuple):
    """A reply, with the targets that were taken while it was written. One from another cache has none."""

    reply: Reply
    targets: Targets | None = None


def replies_identity(recipe: LmRecipe) -> object:
    """Returns all that shapes a reply, apart from its prompt. The teacher's files also decide its stop tokens."""
    teacher = recipe.teacher
    teacher_digest = source_of_model(teacher.model, required=True).digest
    return ["lm replies", teacher_digest, teacher.precision, teacher.generate, recipe.data.max_tokens]


@dataclass
class ReplyingPreprocessor(StreamingPreprocessor[list[int], WrittenReply]):
    """The teacher's half of making a split's tokens. A subclass implements `samples`."""

    recipe: LmRecipe
    encoder: Encoder
    target_format: TargetFormat | None
    """The format of the targets to take while the teacher writes, if any are wanted."""
    device: torch.device
    is_training_split: bool
    generates_for: Callable[[RowRecord], bool]
    """Returns whether the teacher writes a row's last reply."""

    def inputs(self, records: Sequence[RowRecord]) -> list[list[list[int]]]:
        """Returns the prompt of each row that the teacher replies to, if it leaves room for a reply."""
        inputs = []
        for record in records:
            prompt_ids = self.encoder.prompt(record) if self.generates_for(record) else []
            inputs.append([prompt_ids] if reply_limit(len(prompt_ids), self.recipe) else [])
        return inputs

    def stream(
        self, inputs: Sequence[list[int]], counts: Counter[str]
    ) -> Generator[tuple[int, WrittenReply], None, None]:
        requests = [Request(prompt_ids, reply_limit(len(prompt_ids), self.recipe)) for prompt_ids in inputs]
        replies = write_replies(self.recipe, self.encoder, requests, GREEDY, self.target_format, self.device)
        with closing(replies):
            for index, reply, targets in replies:
                yield index, WrittenReply(Reply(inputs[index], reply.token_ids), targets)

    def to_journal(self, output: WrittenReply) -> Sample:
        return Sample(output.reply._asdict() | {_FORMAT_KEY: self._format_settings}, output.targets or {})

    def from_journal(self, entry: Sample) -> WrittenReply:
        reply = Reply(entry.record["prompt_ids"], entry.record["reply_ids"])
        has_targets = bool(entry.arrays) and entry.record[_FORMAT_KEY] == self._format_settings
        return WrittenReply(reply, entry.arrays if has_targets else None)

    @property
    def _format_settings(self) -> object:
        """A journal may be from a job that took its targets in another format, so each of its entries has this."""
        return self.target_format.settings() if self.target_format else None

    def outputs(self, sample: Sample) -> list[WrittenReply]:
        return [WrittenReply(Reply.of(sample.record))]

    def generated_sequences(
        self, record: RowRecord, replies: Sequence[WrittenReply], counts: Counter[str]
    ) -> list[SequenceRecord]:
        """Returns the sequence of a row's prompt and the teacher's reply, with the reply in the loss.

        `replies` are the row's outputs: one, or none if there was no room for it. A reply that is cut or missing is
        added to `counts`, which the cache job prints.
        """
        if not replies:
            counts["examples left out, with no room for a reply"] += 1
            return []

        prompt_ids, reply_ids = replies[0].reply
        if reply_ids[-1] not in self.encoder.stop_token_ids:
            counts["replies cut before their end"] += 1
        sequence = self.encoder.join(record, prompt_ids, reply_ids, counts)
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

    def outputs(self, sample: Sample) -> list[WrittenReply]:
        prompt_ids, reply_ids = Reply.of(sample.record)
        limit = reply_limit(len(prompt_ids), self.recipe)
        return [WrittenReply(Reply(prompt_ids, reply_ids[:limit]))]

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
