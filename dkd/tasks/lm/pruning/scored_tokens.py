"""The column of a scored split in a trimmed vocabulary. It may have words whose tokens the training data lacked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import torch

from dkd.api import Assets, Column, Preprocessor, Sample, Source, SplitStats, TrimmedVocabulary, digest, load_tokenizer
from dkd.tasks.lm.pruning.columns import VocabularyColumn
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import TEACHER_LABELS, TEACHER_PROMPT, SequenceRecord
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.token_column import TokensColumn
from dkd.tasks.lm.tokens import Encoder, predicted_positions
from dkd.tasks.lm.turns import last_turn

_BYTES_PER_RECORD = 4096
"""A generous guess at a record's size. A scored split is small beside the training split."""


@dataclass
class TrimmedTokensColumn(Column, Preprocessor):
    """Stores a scored split as the student's own tokenizer gives it, which is how its users will prompt it."""

    unit = "sequences"
    is_cheap = True

    recipe: LmRecipe
    tokens: TokensColumn
    vocabulary: VocabularyColumn

    def __post_init__(self) -> None:
        self.needs = {self.tokens.name: ()}
        self.name = f"trimmed-{digest([self.tokens.name, self.vocabulary.name])[:6]}.{self.tokens.split}"
        self.title = f"The student's tokens for {self.tokens.split}"

    def settings(self) -> dict[str, Any]:
        return self.vocabulary.settings()

    def optional_settings(self) -> set[str]:
        return self.vocabulary.optional_settings()

    def sources(self, *, required: bool) -> dict[str, Source]:
        return self.vocabulary.sources(required=required)

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        record_count = Summary.of(assets[self.tokens.name]).records
        return {self.tokens.split: SplitStats(record_count, members=1, payload_bytes=record_count * _BYTES_PER_RECORD)}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        folder = assets[self.tokens.name]
        self._encoder = Encoder(load_tokenizer(folder), self.recipe.data, Summary.of(folder).stop_token_ids)
        self._added_ids = set(self._encoder.tokenizer.added_tokens_decoder)
        self._trimmed = TrimmedVocabulary.read(assets[self.vocabulary.name])
        return self

    def process(self, records: Sequence[SequenceRecord], counts: Counter[str]) -> list[Sample | None]:
        return [Sample(self._in_trimmed_tokens(record)) for record in records]

    def _in_trimmed_tokens(self, record: SequenceRecord) -> SequenceRecord:
        """Encodes again each run of text between the added tokens and the ends of the spans."""
        ids = record["ids"]
        added_positions = [position for position, token_id in enumerate(ids) if token_id in self._added_ids]
        cuts = {0, len(ids), *chain.from_iterable(record["spans"]), *added_positions}
        cuts.update(position + 1 for position in added_positions)

        new_ids: list[int] = []
        new_positions = {0: 0}
        for start, stop in pairwise(sorted(cuts)):
            new_ids += self._trimmed.encode_again(ids[start:stop], self._encoder.tokenizer)
            new_positions[stop] = len(new_ids)

        spans = [[new_positions[start], new_positions[stop]] for start, stop in record["spans"]]
        if not last_turn(record, self._encoder, self.recipe):  # Plain text is known by how early its labels begin.
            spans[0][0] = record["spans"][0][0]

        other_keys = {key: value for key, value in record.items() if key != TEACHER_PROMPT}
        return other_keys | {"ids": new_ids, "spans": spans, TEACHER_LABELS: len(predicted_positions(record))}
