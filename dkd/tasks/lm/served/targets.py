"""The column of targets for a served teacher's replies: its top k, and the rest of its mass as one bucket.

A server gives distributions only for the tokens that it has generated. Every other label, such as a gold reply's, has
a row of zeros, which adds nothing to the KL term. The column is made from the stored replies, and needs no server.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dkd.api import (
    Assets,
    Column,
    Preprocessor,
    Record,
    Sample,
    Source,
    SplitStats,
    UserError,
    digest,
    load_tokenizer,
    log,
    open_column,
)
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import REPLY_ROW, SequenceRecord
from dkd.tasks.lm.served.alignment import align
from dkd.tasks.lm.served.responses import PROBE, PROBE_IDS, TOKEN_IDS, TOP_IDS, TOP_PROBS
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.taken_targets import ReplyReader
from dkd.tasks.lm.target_format import FILES_PER_SAMPLE, TARGET_STORE, Targets
from dkd.tasks.lm.text_replies import REPLIES_SPLIT
from dkd.tasks.lm.token_column import TokensColumn
from dkd.tasks.lm.tokens import predicted_positions

_LABELS = "labels"
_MATCHED = "labels with the server's top k"


@dataclass
class ServedTargetsColumn(Column):
    """Gives each of the student's training sequences the top k that the server sent with its reply."""

    unit = "sequences"
    is_cheap = True

    recipe: LmRecipe
    tokens: TokensColumn
    replies_name: str
    """The name of the column that has the replies."""

    def __post_init__(self) -> None:
        self.top_k = self.recipe.teacher.top_k or 0
        self.needs = {self.tokens.name: ()}
        self.name = f"served-targets-{digest([self.tokens.name, self.settings()])[:6]}.{self.tokens.split}"
        self.title = f"The teacher's distributions for {self.tokens.split}"

    def settings(self) -> dict[str, Any]:
        return {"teacher.top_k": self.top_k, "the replies": self.replies_name}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        cause = self._why_no_targets(assets)
        if cause and not self.recipe.loss.ce:
            raise UserError(f"loss.ce is 0. {cause}, so there is no KL term, and no other. Set loss.ce=1.")
        if cause:
            log.warning(f"{cause}, so the student learns from the replies' text alone, with no KL term.")

        summary = Summary.of(assets[self.tokens.name])
        bytes_per_label = TARGET_STORE.bytes_per_token(summary.words, self.top_k, 0, self.recipe.cache.dtype)
        return {self.tokens.split: SplitStats(summary.records, FILES_PER_SAMPLE, summary.predicted * bytes_per_label)}

    def _why_no_targets(self, assets: Assets) -> str | None:
        """Returns a clause that says why no reply has targets for this student, or None if some reply may."""
        for reply in open_column(assets[self.replies_name].parent).records(REPLIES_SPLIT, [PROBE_IDS, TOKEN_IDS]):
            if len(reply[PROBE_IDS]) and len(reply[TOKEN_IDS]):
                is_same = is_same_vocabulary(reply[PROBE_IDS], load_tokenizer(assets[self.tokens.name]))
                return None if is_same else "The server has another tokenizer than the student"
        return "The server gave no token ids with the model's own probabilities"

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        replies = ReplyReader(assets[self.replies_name].parent, [PROBE_IDS, TOKEN_IDS, TOP_IDS, TOP_PROBS])
        folder = assets[self.tokens.name]
        return _Aligner(replies, load_tokenizer(folder), Summary.of(folder), self.top_k)

    def summarize(self, counts: Mapping[str, float]) -> Mapping[str, float]:
        return {f"share of {_MATCHED}": counts.get(_MATCHED, 0) / counts[_LABELS]}


def is_same_vocabulary(probe_ids: np.ndarray, tokenizer: Any) -> bool:
    """Returns whether the ids that a server gave for `PROBE` spell that text in this tokenizer too."""
    if not len(probe_ids) or probe_ids.max() >= len(tokenizer):
        return False
    text = tokenizer.decode(probe_ids.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return bool(text.strip() == PROBE)


@dataclass
class _Aligner(Preprocessor):
    replies: ReplyReader
    tokenizer: Any
    summary: Summary
    top_k: int

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        return [Sample({}, self._targets(sequence, counts)) for sequence in records]

    def _targets(self, sequence: SequenceRecord, counts: Counter[str]) -> Targets:
        label_ids = [sequence["ids"][position] for position in predicted_positions(sequence)]
        counts[_LABELS] += len(label_ids)
        targets = TARGET_STORE.zeros(len(label_ids), self.summary.words, self.top_k, samples=0)
        if REPLY_ROW not in sequence:
            return targets
        reply = self.replies.read(sequence[REPLY_ROW])
        if not is_same_vocabulary(reply[PROBE_IDS], self.tokenizer):
            return targets

        is_whole = label_ids[-1] in self.summary.stop_token_ids
        alignment = align(label_ids, reply[TOKEN_IDS].tolist(), self.tokenizer, is_whole=is_whole)
        top_ids = reply[TOP_IDS][alignment.served]  # [matches, top_k]
        top_probs = reply[TOP_PROBS][alignment.served]

        # A server may have added tokens that the student lacks, and may leave places empty, which repeats the id 0.
        is_known = (top_ids < self.summary.words).all(axis=1)
        is_distinct = (np.diff(np.sort(top_ids, axis=1), axis=1) > 0).all(axis=1)
        is_usable = is_known & is_distinct & top_probs.any(axis=1)
        rows = alignment.labels[is_usable]
        counts[_MATCHED] += len(rows)

        targets[TARGET_STORE.ids_name][rows] = top_ids[is_usable]
        # A row has the top k, the tail's mass, and an entropy that a bucket never reads.
        probs = targets[TARGET_STORE.probs_name]
        probs[rows, : self.top_k] = top_probs[is_usable]
        probs[rows, self.top_k] = (1 - top_probs[is_usable].sum(axis=1)).clip(min=0)
        return targets
