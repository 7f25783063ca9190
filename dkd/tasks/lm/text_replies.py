"""The column of a teacher's replies as text. It does not depend on the student, or on the checks of a reply."""

import json
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch

from dkd.api import (
    Assets,
    Column,
    EarlierOutputs,
    Progress,
    Record,
    Sample,
    Source,
    SplitStats,
    StoredColumn,
    StreamingPreprocessor,
    digest,
    open_column,
)
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord
from dkd.tasks.lm.requests import reply_count, requests_for
from dkd.tasks.lm.text_teacher import ChatRequest, TextReply, TextTeacher

REPLIES_SPLIT = "replies"
"""The name of the column's only split. Training would join it by position with any other column of the same split."""

_NAME_PREFIX = "replies-"
_LIMIT_KEY = "teacher.replies.max_tokens"
_BYTES_PER_TOKEN = 6
"""About how much a token of a reply takes as text."""


class StoredReply(NamedTuple):
    reply: TextReply
    row: int
    """The index of the reply's sample in its column."""


@dataclass
class RepliesColumn(Column, StreamingPreprocessor[ChatRequest, TextReply]):
    """Stores a sample for each reply that the teacher writes for a split, in the order of the split's rows.

    A sample's record has the fields of a `TextReply`, and under "key" a digest of its request. A column cannot be
    empty, so a split in which every row has a gold reply gets one sample with an empty record.
    """

    unit = "answers"
    shows_example = False

    recipe: LmRecipe
    data: LmData
    split: str
    teacher: TextTeacher
    check_reader: Callable[[], None] | None = field(default=None, init=False, repr=False, compare=False)
    """The column that is made from these replies sets this. It refuses that column's faults before the teacher runs."""

    def __post_init__(self) -> None:
        self.is_training_split = self.split == self.data.splits.train
        self.dtypes = self.teacher.dtypes
        self.announces_cost = self.teacher.is_remote
        self.title = f"The teacher's replies for {self.split}"

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return f"{_NAME_PREFIX}{digest([self._recipe_settings()])[:6]}.{self.split}"

    @cached_property
    def is_reusable(self) -> bool:  # type: ignore[override]
        """Whether the teacher may have a reply to write."""
        if self.is_training_split or not self.data.has_files(self.split):
            return True
        return self.data.has_record(self.split, lambda row: bool(self._reply_count(row)), "needs a reply")

    # What identifies the column

    def _recipe_settings(self) -> dict[str, Any]:
        """Returns the settings that the recipe alone decides. They name the column."""
        key_prefixes = ["data.columns.", "data.ignored_fields", "data.as_chat"]
        if self.is_training_split:
            key_prefixes += ["teacher.replies.count", "teacher.replies.seed"]
        values = {key: value for key, value in self.recipe.flat().items() if key.startswith(tuple(key_prefixes))}
        return values | self.data.selection(self.split) | self.data.context.settings() | self.teacher.settings()

    def settings(self) -> dict[str, Any]:
        return self._recipe_settings() | self.data.default_holdout_settings(self.split)

    def optional_settings(self) -> set[str]:
        return self.data.optional_settings()

    def sources(self, *, required: bool) -> dict[str, Source]:
        if required:
            self.data.write_sample()  # The generated sample corpus must exist before it can be digested.
        sources = self.data.sources(self.split, required=required)
        return sources | self.data.context.sources(required=required) | self.teacher.sources(required=required)

    def teacher_identity(self, device: torch.device) -> object:
        source_digests = {key: source.digest for key, source in self.teacher.sources(required=True).items()}
        return ["lm text replies", source_digests, self.teacher.settings()]

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        """Returns a reader of a column that differs only by a lower limit on the replies' length."""
        if not stored.name.startswith(_NAME_PREFIX):
            return None
        settings = self.teacher.settings()
        if stored.settings.get(_LIMIT_KEY, 0) > settings.pop(_LIMIT_KEY):
            return None
        if not settings.items() <= stored.settings.items():
            return None

        for key, source in self.teacher.sources(required=True).items():
            if key not in stored.sources or stored.sources[key].digest != source.digest:
                return None
        return _EndedReplies(stored)

    # Building it

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        self.data.context.refuse_leaks()
        if self.check_reader:
            self.check_reader()
        self.teacher.check()

        request_count = 0
        for row in self.data.read(self.split):
            requests = requests_for(row, self.data, is_training=self.is_training_split)
            if requests:  # A row's requests differ only in their seeds.
                self.teacher.check_request(requests[0], row["location"])
            request_count += len(requests)
            Progress.moved()

        payload_bytes = request_count * self.recipe.teacher.reply_tokens * _BYTES_PER_TOKEN
        members = 1 + len(self.teacher.empty_arrays())
        return {REPLIES_SPLIT: SplitStats(max(1, request_count), members, payload_bytes)}

    def read(self, split: str) -> Iterator[Record]:
        is_empty = True
        for row in self.data.read(self.split):
            for request in requests_for(row, self.data, is_training=self.is_training_split):
                is_empty = False
                yield {"request": request}
        if is_empty:
            yield {}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> "RepliesColumn":
        self.device = device
        return self

    def inputs(self, records: Sequence[Record]) -> list[list[ChatRequest]]:
        return [[record["request"]] if record else [] for record in records]

    def key(self, teacher_input: ChatRequest) -> str:
        # `digest` sorts a dictionary's entries, and a chat template may write them in their order.
        return digest([json.dumps(teacher_input, default=str)])

    def cost(self, teacher_input: ChatRequest) -> Mapping[str, int]:
        return self.teacher.cost(teacher_input)

    def describe_cost(self, totals: Mapping[str, int]) -> str:
        return self.teacher.describe_cost(totals)

    def stream(
        self, inputs: Sequence[ChatRequest], counts: Counter[str]
    ) -> Generator[tuple[int, TextReply], None, None]:
        return self.teacher.stream(inputs, self.device)

    def to_journal(self, output: TextReply) -> Sample:
        record = {"text": output.text, "has_ended": output.has_ended, "token_ids": output.token_ids}
        return Sample(record, self.teacher.empty_arrays() | dict(output.arrays))

    def from_journal(self, entry: Sample) -> TextReply:
        return _reply_of(entry)

    def samples(
        self, records: Sequence[Record], outputs: Sequence[Sequence[TextReply]], counts: Counter[str]
    ) -> list[Sample | None]:
        samples: list[Sample | None] = []
        for record, replies in zip(records, outputs, strict=True):
            if not record:
                samples.append(Sample({}, self.teacher.empty_arrays()))
                continue
            sample = self.to_journal(replies[0])
            sample.record["key"] = self.key(record["request"])
            samples.append(sample)
        return samples

    def outputs(self, sample: Sample) -> list[TextReply]:
        return [_reply_of(sample)] if sample.record else []

    # Reading it

    def rows_with_replies(self, assets: Assets) -> Iterator[tuple[RowRecord, list[StoredReply]]]:
        """Streams each row of the split with the replies in the finished column, which lack their arrays."""
        records = enumerate(open_column(assets[self.name].parent).records(REPLIES_SPLIT))
        for row in self.data.read(self.split):
            row_records = islice(records, self._reply_count(row))
            yield row, [StoredReply(_reply_of(Sample(record)), index) for index, record in row_records]

    def _reply_count(self, row: RowRecord) -> int:
        return reply_count(row, self.recipe, is_training=self.is_training_split)


@dataclass
class _EndedReplies(EarlierOutputs):
    """Reads the replies that ended by themselves, which a higher limit on their length would not change."""

    stored: StoredColumn

    def keys(self, split: str) -> Iterator[list[str | None]]:
        for record in self.stored.records(split):
            yield [record["key"]] if record.get("has_ended") else []

    def outputs(self, sample: Sample) -> list[TextReply]:
        return [_reply_of(sample)]


def _reply_of(sample: Sample) -> TextReply:
    record = sample.record
    return TextReply(record["text"], record["has_ended"], sample.arrays, record["token_ids"])
