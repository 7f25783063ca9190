"""Turns pairs into the student's tokens, and leaves out those that cannot be trained on."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dkd.errors import UserError
from dkd.sdk.data import Record
from dkd.sdk.teacher import Preprocessor, Sample
from dkd.tasks.translation import columns
from dkd.tasks.translation.data.batch import SIDES
from dkd.tasks.translation.data.corpus import LONGEST_SIDE
from dkd.tasks.translation.models.vocabulary import Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.shared_pieces import SharedPieces, translator_of

_RATIO_WORTH_COUNTING = 3


class Tokenizing(Preprocessor):
    def __init__(self, recipe: TranslationRecipe, assets: Path) -> None:
        self.recipe, self.vocabulary = recipe, Vocabulary.load(assets)
        self.shared = SharedPieces(translator_of(recipe), self.vocabulary) if recipe.loss.kd else None
        self.agreeing, self.differing, self.example = 0, 0, ""

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        sources, targets = ([record[side].strip()[:LONGEST_SIDE] for record in records] for side in SIDES)
        samples: list[Sample | None] = []
        for record, source, target in zip(
            records, self.vocabulary.encode(sources), self._targets(targets), strict=True
        ):
            if fault := self._fault(record, lengths := (len(source), len(target))):
                counts[f"pairs left out {fault}"] += 1
            elif _ratio(lengths) > _RATIO_WORTH_COUNTING:
                counts[f"pairs kept though one side is over {_RATIO_WORTH_COUNTING} times as long"] += 1
            ids = {"source_ids": source, "target_ids": target}
            samples.append(None if fault else Sample(record | ids, {}, lengths))
        return samples

    def _targets(self, lines: list[str]) -> list[list[int]]:
        own = self.vocabulary.encode(lines)
        if not self.shared:
            return own
        theirs = self.shared.encode(lines)
        if columns.cuts_targets_as_the_translator(self.recipe):
            own = [ids or otherwise for ids, otherwise in zip(theirs, own, strict=True)]
        differing = [line for line, ours, ids in zip(lines, own, theirs, strict=True) if ours != ids]
        self.agreeing, self.differing = self.agreeing + len(lines) - len(differing), self.differing + len(differing)
        self.example = self.example or next(iter(differing), "")
        return own

    def refuse_other_pieces(self) -> None:
        if self.differing > self.agreeing:
            raise UserError(
                f"loss.kd needs the student and {self.recipe.teacher.translator} to cut a target into the same tokens, "
                f"and they do not for {self.differing:,} of {self.differing + self.agreeing:,}, such as "
                f"{self.example[:80]!r}. Leave student.start unset, choose a translator that can spell "
                "this text, or set loss.kd=0."
            )

    def _fault(self, record: Record, lengths: Sequence[int]) -> str | None:
        data = self.recipe.data
        if min(lengths) <= 2:
            return "for an empty side"
        if max(lengths) > data.max_tokens or any(len(record[side]) > LONGEST_SIDE for side in SIDES):
            return "for their length"
        if data.max_length_ratio and _ratio(lengths) > data.max_length_ratio:
            return "for their unequal lengths"
        return "as exact duplicates" if record.get("is_duplicate") else None


def _ratio(lengths: Sequence[int]) -> float:
    """With `<s>` and `</s>`, so that a short sentence may differ more."""
    return max(lengths) / min(lengths)
