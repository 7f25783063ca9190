"""The column of a split's tokens, with replies that the teacher writes where the recipe asks for them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch

from dkd.api import (
    Assets,
    Column,
    EarlierOutputs,
    Fault,
    ParallelScanColumn,
    Preprocessor,
    Progress,
    Source,
    SplitStats,
    StoredColumn,
    UserError,
    digest,
    open_column,
    save_tokenizer,
    source_of_model,
)
from dkd.tasks.lm import released
from dkd.tasks.lm.checks import check_models, is_on_this_machine, vocabulary_size
from dkd.tasks.lm.corpora import write_corpus_sizes
from dkd.tasks.lm.data import LmData, has_reply
from dkd.tasks.lm.passages import is_passage
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord
from dkd.tasks.lm.replies import WEIGHTS_SOURCE, StoredReplies, replies_identity
from dkd.tasks.lm.student_template import load_student_encoder
from dkd.tasks.lm.summary import Summary, read_sequence_counts, write_sequence_counts
from dkd.tasks.lm.taken_targets import TargetSpool
from dkd.tasks.lm.target_format import TargetFormat
from dkd.tasks.lm.token_samples import RowEncoder, TokenPreprocessor
from dkd.tasks.lm.tokens import predicted_positions
from dkd.tasks.lm.views import TeacherPrompts

BYTES_PER_TOKEN = 7
"""About how much a token id takes in JSON: five digits, a comma and a space."""
_GENERATION_KEYS = ("teacher.generate", "teacher.precision")
_LONG_TEXT_KEY = "data.long_text"
_MAX_ADDED_TOKENS = 8
"""A text has at most a token for each byte, and this many more for its start and its end."""


@dataclass
class _Share:
    """What one rank has found in its share of a split."""

    sequence_counts: list[int] = field(default_factory=list)
    """The number of records of each row. A row with nothing to predict has one record, which is later left out."""
    token_count: int = 0
    label_count: int = 0
    """How many of the `token_count` tokens are in the loss."""
    corpus_sizes: Counter[str] = field(default_factory=Counter)
    """The number of samples that each training corpus gives, without those that are left out."""


@dataclass
class TokensColumn(ParallelScanColumn):
    """Stores one split's token ids, and which of them are in the loss.

    It stores `SequenceRecord`s. A long text makes several, and so does a chat whose template rewrites earlier turns.
    """

    unit = "sequences"
    routine_counts = ("predicted tokens",)

    recipe: LmRecipe
    data: LmData
    split: str
    is_read_by_teacher: bool = field(default=True, kw_only=True)
    """Whether the teacher reads these tokens too. Each sequence then has the teacher's prompt, where that differs."""
    targets_name: str | None = field(default=None, init=False)
    """The name of the column of these tokens' targets, if the recipe has one."""

    def __post_init__(self) -> None:
        self.is_training_split = self.split == self.data.splits.train
        self.is_cheap = not self.is_training_split
        self.replaces_replies = self.is_training_split and bool(self.recipe.teacher.generate)
        """Whether the teacher writes each row's last reply. In a scored split it writes only the missing replies."""
        settings_digest = digest([self._settings(with_generation=self.replaces_replies)])
        self.name = f"tokens-{settings_digest[:6]}.{self.split}"
        self.title = f"The teacher's replies for {self.split}" if self.replaces_replies else f"Tokenized {self.split}"

    def with_earlier_columns(self) -> list[Column]:
        """Returns this column after any that it is made from, which is the order to build them in."""
        return [self]

    def rows(self, start: int = 0, step: int = 1) -> Iterator[RowRecord]:
        """Streams the rows that the column is made from, from `start` and at every `step`."""
        return self.data.read(self.split, start, step)

    def generates_for(self, record: RowRecord) -> bool:
        """Returns whether the teacher writes this row's last reply."""
        return self.replaces_replies or (bool(self.recipe.teacher.generate) and not has_reply(record))

    @cached_property
    def _is_filling_in_unknown(self) -> bool:
        """Whether the teacher is set to write this scored split's missing replies, but the split's file is absent."""
        if self.is_training_split or not self.recipe.teacher.generate:
            return False
        return not self.data.has_files(self.split)

    @cached_property
    def _fills_in_replies(self) -> bool:
        """Whether this is a scored split whose file is known to lack replies, which the teacher then writes."""
        if self.is_training_split or not self.recipe.teacher.generate or self._is_filling_in_unknown:
            return False
        return self.data.has_record(self.split, lambda record: not has_reply(record), "lacks a reply")

    @cached_property
    def is_reusable(self) -> bool:  # type: ignore[override]
        """Whether the teacher writes any of the replies. Tokenizing by itself is not worth looking up."""
        return self.replaces_replies or self._fills_in_replies

    def teacher_identity(self, device: torch.device) -> object:
        return replies_identity(self.recipe)

    def earlier_outputs(self, stored: StoredColumn, device: torch.device) -> EarlierOutputs | None:
        return StoredReplies.find(stored, self.recipe)

    def _settings(self, *, with_generation: bool) -> dict[str, Any]:
        """Returns the recipe keys that shape the tokens, and which rows the split has. They name the column."""
        key_prefixes = ["data.columns.", "data.max_tokens", "data.as_chat"]
        if self.recipe.data.ignored_fields:
            key_prefixes.append("data.ignored_fields")
        if with_generation:
            key_prefixes += _GENERATION_KEYS
        if not self.recipe.student.default_system:
            key_prefixes.append("student.default_system")

        values = {key: value for key, value in self.recipe.flat().items() if key.startswith(tuple(key_prefixes))}
        if self.is_read_by_teacher:
            values |= self.data.context.settings()
        elif not self.data.recipe.has_teacher:  # With a teacher, the settings of its replies say as much.
            values |= self.data.context.settings() | {"the teacher's prompts": "none"}
        return values | self.data.selection(self.split)

    def settings(self) -> dict[str, Any]:
        may_generate = self.replaces_replies or self._fills_in_replies or self._is_filling_in_unknown
        settings = self._settings(with_generation=may_generate) | self.data.default_holdout_settings(self.split)
        if self.recipe.data.long_text != "cut":  # A column that lacks the key has cut its long texts.
            settings[_LONG_TEXT_KEY] = self.recipe.data.long_text
        return settings

    def optional_settings(self) -> set[str]:
        """Returns the keys that have no effect on this split, or of which only a stored column can tell."""
        keys = self.data.optional_settings()
        if self._is_filling_in_unknown:
            keys |= set(_GENERATION_KEYS)
        if self.recipe.data.long_text != "cut" and not self._has_long_text:
            keys.add(_LONG_TEXT_KEY)
        return keys

    @cached_property
    def _has_long_text(self) -> bool:
        """Whether the split is known to have a text of several windows, which an earlier release would have cut."""
        teacher = self.recipe.teacher.model
        if not self.data.has_files(self.split) or not is_on_this_machine(teacher):
            return False
        encoder = cache(lambda: load_student_encoder(self.recipe))  # A corpus of chats never needs it.

        def is_long_text(record: RowRecord) -> bool:
            if "text" not in record:
                return False
            may_be_long = len(record["text"].encode()) + _MAX_ADDED_TOKENS > self.recipe.data.max_tokens
            return is_passage(record) or (may_be_long and len(encoder().sequences(record, Counter())) > 1)

        tokenizer_digest = source_of_model(teacher, required=True, weights=False).digest
        return self.data.has_record(self.split, is_long_text, ["has several windows", tokenizer_digest])

    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns the split's file and the teacher. The teacher's weights count only if it writes replies."""
        if required:
            self.data.write_sample()  # The generated sample corpus must exist before it can be digested.

        name = self.recipe.teacher.model
        sources = self.data.sources(self.split, required=required)
        sources["teacher.model"] = source_of_model(name, required=required, weights=self.replaces_replies)
        if self._fills_in_replies:
            sources[WEIGHTS_SOURCE] = source_of_model(name, required=required)
        elif self._is_filling_in_unknown:
            sources[WEIGHTS_SOURCE] = Source.absent()
        if self.is_read_by_teacher:
            sources |= self.data.context.sources(required=required)
        return sources

    def format_version(self) -> int:
        """Version 1 found a reply by comparing its chat with another, and had one record for each row."""
        return 2

    def scan_share(self, index: int, count: int) -> _Share:
        """Encodes and counts every example of the share, so that any fault is found before the teacher runs.

        Share `index` of `count` has the rows index, index + count, and so on.
        """
        if index == 0:  # One process is enough for these.
            check_models(self.recipe)
            self.data.context.refuse_leaks()
            self.data.log_origin(self.split)
        row_encoder = self.row_encoder()
        encoder = row_encoder.encoder
        vocab_size = vocabulary_size(self.recipe, encoder.tokenizer)

        share = _Share()
        for record in self.rows(index, count):
            if self.generates_for(record):
                prompt = encoder.prompt(record)
                sequences = [prompt[: self.recipe.data.max_tokens]]
                sample_count = int(0 < len(prompt) < self.recipe.data.max_tokens)  # There must be room for a reply.
                # The reply is not written yet, so it counts at its greatest length.
                share.label_count += self.recipe.teacher.generate
                share.token_count += self.recipe.teacher.generate
            else:
                encoded = row_encoder.sequences(record, Counter())
                sequences = [sequence["ids"] for sequence in encoded]
                sample_count = len(encoded)
                share.label_count += sum(len(predicted_positions(sequence)) for sequence in encoded)

            highest_id = max((max(ids, default=0) for ids in sequences), default=0)
            if highest_id >= vocab_size:
                token = encoder.tokenizer.convert_ids_to_tokens(highest_id)
                raise UserError(f"{record['location']} has {token}, which the teacher cannot read. Remove it.")
            # A row with nothing to predict still makes one record, which the preprocessor then leaves out.
            share.sequence_counts.append(max(1, len(sequences)))
            share.token_count += sum(map(len, sequences))
            if self.is_training_split:
                share.corpus_sizes[record["corpus"]] += sample_count
            Progress.moved()
        return share

    def scan_from_shares(self, shares: Sequence[_Share], assets: Assets) -> dict[str, SplitStats]:
        if self.replaces_replies:
            self.check_rows(self.data.splits.evaluated)

        # Share i has the rows i, i + len(shares), and so on.
        sequence_counts = np.empty(sum(len(share.sequence_counts) for share in shares), np.int32)
        for index, share in enumerate(shares):
            sequence_counts[index :: len(shares)] = share.sequence_counts

        row_encoder = self.row_encoder()
        encoder = row_encoder.encoder
        summary = Summary(
            records=int(sequence_counts.sum()),
            predicted=sum(share.label_count for share in shares),
            words=vocabulary_size(self.recipe, encoder.tokenizer),
            stop_token_ids=encoder.stop_token_ids,
        )
        if not summary.predicted:
            raise UserError(
                f"No reply in the split {self.split} both counts and begins within data.max_tokens. Check any weights, "
                "or raise that limit."
            )

        save_tokenizer(encoder.tokenizer, assets[self.name])
        summary.write(assets[self.name])
        if row_encoder.teacher_prompts:
            row_encoder.teacher_prompts.write_opening(assets[self.name])
        write_sequence_counts(assets[self.name], sequence_counts)
        if self.is_training_split:
            corpus_sizes = sum((share.corpus_sizes for share in shares), Counter[str]())
            write_corpus_sizes(assets[self.name], self.recipe.data, corpus_sizes)
        token_count = sum(share.token_count for share in shares)
        return {self.split: SplitStats(summary.records, members=1, payload_bytes=BYTES_PER_TOKEN * token_count)}

    def row_encoder(self) -> RowEncoder:
        """Returns what makes the column's sequences of a row."""
        encoder = load_student_encoder(self.recipe)
        has_other_prompts = not self.data.context.is_empty or not self.recipe.student.default_system
        if self.is_read_by_teacher and has_other_prompts:
            return RowEncoder(encoder, TeacherPrompts(self.data.context, encoder))
        return RowEncoder(encoder)

    def check_rows(self, splits: Sequence[str]) -> None:
        """Encodes these splits to find their faults now, where their columns come after the teacher's long work."""
        row_encoder = self.row_encoder()
        for split in splits:
            for record in self.data.read(split):
                if has_reply(record):
                    row_encoder.sequences(record, Counter())
                else:
                    row_encoder.encoder.prompt(record)
                Progress.moved()

    def read_scanned(self, split: str, assets: Assets) -> Iterator[RowRecord]:
        """Yields each row once for each of its sequences, and adds the key `sequence_index`."""
        stored_counts = read_sequence_counts(assets[self.name])
        sequence_counts = repeat(1) if stored_counts is None else stored_counts
        for record, count in zip(self.rows(), sequence_counts, strict=False):
            for index in range(count):
                yield record | {"sequence_index": index}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        cache_folder = assets[self.name].parent.parent
        target_format = None
        spool = None
        targets_name = self.targets_name if self.recipe.teacher.generate else None
        if targets_name and not open_column(cache_folder / targets_name).is_finished:  # It is finished in a repair.
            target_format = TargetFormat.while_generating(self.recipe, is_training=self.is_training_split)
            spool = TargetSpool(cache_folder, targets_name)

        row_encoder = self.row_encoder()
        return TokenPreprocessor(
            self.recipe,
            row_encoder.encoder,
            target_format,
            device,
            self.is_training_split,
            self.generates_for,
            row_encoder,
            spool,
        )

    def can_finish_earlier_folder(self, assets: Assets) -> bool:
        """Version 1 had one record for each row, so its shards fit only if every row still makes one."""
        return read_sequence_counts(assets[self.name]) is None

    def find_fault(self, stored: StoredColumn) -> Fault | None:
        return released.fault_of_tokens(stored, self.data, self.split, self.replaces_replies)
