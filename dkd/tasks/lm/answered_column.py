"""The column of a split's tokens where a `RepliesColumn` has the replies that its rows lack."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from dkd.api import Assets, Column, Progress, Source, SplitStats, UserError, digest
from dkd.tasks.lm.checks import check_models
from dkd.tasks.lm.labels import awaits_reply
from dkd.tasks.lm.messages import ASSISTANT, counts_in_loss
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import IS_GENERATED, REPLY_IDS, REPLY_ROW, SCORED_TURN, RowRecord, SequenceRecord, row_text
from dkd.tasks.lm.reply_checks import ReplyChecks
from dkd.tasks.lm.text_replies import RepliesColumn, StoredReply
from dkd.tasks.lm.token_column import TokensColumn
from dkd.tasks.lm.token_samples import RowEncoder
from dkd.tasks.lm.tokens import CUT_EXAMPLES, RefusedChat
from dkd.tasks.lm.turns import last_turn

_IS_KEPT = "kept-replies.npy"
"""The asset that says which of the teacher's replies passed the checks, so that those are run only once."""
_TOKENIZER_SOURCE = "the student's tokenizer"
_CHARACTERS_SHOWN = 200


@dataclass
class AnsweredTokensColumn(TokensColumn):
    """Stores the tokens of each row that has its own reply, and of each reply of the teacher's that passes the checks.

    If the tokens are `is_read_by_teacher`, a reply keeps the tokens that the teacher wrote. Otherwise its text is
    encoded with the tokenizer that this column's recipe names in `teacher.model`.
    """

    replies: RepliesColumn
    assets: Assets = field(default_factory=dict, init=False, repr=False)
    """The cache's assets, once the job has given them. They lead to the replies."""

    def __post_init__(self) -> None:
        self.checks = ReplyChecks(self.data.recipe)
        self.replies.check_reader = self._check_before_replies
        super().__post_init__()
        # Students with different tokenizers have their columns side by side, in the cache of their teacher.
        tokenizer_name = None if self.is_read_by_teacher else self.recipe.teacher.model
        settings_digest = digest([self.name, self.replies.name, self.checks.settings(), tokenizer_name])
        self.name = f"tokens-{settings_digest[:6]}.{self.split}"

    def with_earlier_columns(self) -> list[Column]:
        return [self.replies, self]

    def settings(self) -> dict[str, Any]:
        return super().settings() | self.replies.settings() | self.checks.settings()

    def sources(self, *, required: bool) -> dict[str, Source]:
        sources = super().sources(required=required)
        if not self.is_read_by_teacher:
            sources[_TOKENIZER_SOURCE] = sources.pop("teacher.model")
        return sources | self.replies.sources(required=required) | self.checks.sources(required=required)

    def _check_before_replies(self) -> None:
        """Refuses a model, a check or a row that would otherwise fail only once the replies are written."""
        check_models(self.recipe)
        self.checks.load()
        later_splits = self.data.splits.evaluated if self.is_training_split else ()
        self.check_rows([self.split, *later_splits])

    def scan_share(self, index: int, count: int) -> Any:
        """Does nothing, since a share is given no assets to find the replies by. One process scans all the rows."""

    def scan_from_shares(self, shares: Sequence[Any], assets: Assets) -> dict[str, SplitStats]:
        self.assets = assets
        faults = self._check_replies()
        stats = super().scan_from_shares([super().scan_share(0, 1)], assets)
        return {self.split: replace(stats[self.split], counts=faults)}

    def _check_replies(self) -> Counter[str]:
        """Notes in the assets which replies are kept, and counts the others by their faults."""
        faults: Counter[str] = Counter()
        is_kept = []
        has_own_replies = False
        last_text = ""
        for row, replies in self.replies.rows_with_replies(self.assets):
            has_own_replies = has_own_replies or not replies
            for reply, _ in replies:
                fault = self.checks.fault(row, reply.text, reply.has_ended)
                is_kept.append(fault is None)
                faults.update([fault] if fault else [])
                last_text = reply.text
            Progress.moved()

        is_teacher_needed = self.is_training_split or not has_own_replies
        if is_kept and not any(is_kept) and is_teacher_needed:
            counts = "; ".join(f"{fault}: {count:,}" for fault, count in faults.items())
            raise UserError(
                f"None of the teacher's replies for {self.split} can be used ({counts}). The last was "
                f"{last_text[:_CHARACTERS_SHOWN]!r}. Change its prompt, its limit of tokens or the checks."
            )
        np.save(self.assets[self.name] / _IS_KEPT, np.array(is_kept, bool))
        return faults

    def read_scanned(self, split: str, assets: Assets) -> Iterator[RowRecord]:
        self.assets = assets
        return super().read_scanned(split, assets)

    def rows(self, start: int = 0, step: int = 1) -> Iterator[RowRecord]:
        return islice(self._answered_rows(), start, None, step)

    def _answered_rows(self) -> Iterator[RowRecord]:
        is_kept = np.load(self.assets[self.name] / _IS_KEPT)
        for row, replies in self.replies.rows_with_replies(self.assets):
            if not replies:
                yield row
            for stored in replies:
                if is_kept[stored.row]:
                    yield self._with_reply(row, stored)

    def _with_reply(self, row: RowRecord, stored: StoredReply) -> RowRecord:
        """Returns a row that ends with the teacher's reply, which alone is in the loss."""
        message = {"role": ASSISTANT, "content": stored.reply.text.strip()}
        answered = row | {"messages": [*row["messages"], message], "loss_start": len(row["messages"])}
        answered[REPLY_ROW] = stored.row
        if self.is_read_by_teacher:
            answered[REPLY_IDS] = stored.reply.token_ids
        if not self.is_training_split:
            answered[IS_GENERATED] = True
        return answered

    def row_encoder(self) -> RowEncoder:
        plain = super().row_encoder()
        notes_turns = not self.is_read_by_teacher and not self.is_training_split
        return _AnsweredRowEncoder(plain.encoder, plain.teacher_prompts, recipe=self.recipe, notes_turns=notes_turns)


@dataclass(frozen=True, kw_only=True)
class _AnsweredRowEncoder(RowEncoder):
    """Leaves out a reply of the teacher's that does not fit, since the student would not see it end."""

    recipe: LmRecipe
    notes_turns: bool
    """Whether each sequence gets its last turn as text, for a teacher that cannot read its tokens."""

    def sequences(self, row: RowRecord, counts: Counter[str]) -> list[SequenceRecord]:
        row_counts: Counter[str] = Counter()
        try:
            sequences = super().sequences(self._with_reply_ids(row), row_counts)
        except RefusedChat:
            if REPLY_ROW not in row or REPLY_IDS in row:
                raise
            # The prompt was encoded before the teacher ran, so the fault is in a reply that the user cannot edit.
            counts["replies left out, which the student's chat template refuses"] += 1
            return []

        if REPLY_ROW in row and row_counts[CUT_EXAMPLES]:
            counts["replies left out, which do not fit in data.max_tokens"] += 1
            return []

        counts.update(row_counts)
        if self.notes_turns and sequences and "messages" in row:
            for sequence, first_reply in zip(sequences, self.encoder.first_reply_indices(row), strict=False):
                self._note_turn(sequence, row, first_reply)
        return sequences

    def _with_reply_ids(self, row: RowRecord) -> RowRecord:
        """Encodes a reply by itself where no template stands between it and its prompt, so that no token spans both."""
        encoder = self.encoder
        has_template = encoder.template is not None and self.recipe.data.as_chat
        is_joined = row.get("has_text_prompt") and not has_template
        if REPLY_ROW not in row or REPLY_IDS in row or not is_joined:
            return row

        tokenizer = encoder.tokenizer
        reply_ids = tokenizer.encode(
            row["messages"][-1]["content"], add_special_tokens=False, split_special_tokens=True
        )
        end_ids = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        return row | {REPLY_IDS: reply_ids + end_ids}

    def _note_turn(self, sequence: SequenceRecord, row: RowRecord, first_reply: int) -> None:
        """Gives a sequence the chat before its last reply, and that reply. Each of its spans is one reply."""
        messages = row["messages"]
        reply_indices = [index for index in range(first_reply, len(messages)) if counts_in_loss(messages[index])]
        last_reply = reply_indices[: len(sequence["spans"])][-1]

        chat: RowRecord = {key: row[key] for key in ("tools", "options", "has_text_prompt") if key in row}
        chat["messages"] = messages[:last_reply]
        turn = last_turn(sequence | {"text": row_text(row)}, self.encoder, self.recipe)
        if turn and awaits_reply(chat):
            sequence[SCORED_TURN] = {"chat": chat, "reference": turn.reference}
