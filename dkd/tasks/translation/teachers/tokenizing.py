"""Turns pairs into the student's tokens, and leaves out those that cannot be trained on."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dkd.api import Preprocessor, Sample, UserError
from dkd.tasks.translation import columns
from dkd.tasks.translation.data.batch import SIDES
from dkd.tasks.translation.data.corpus import MAX_SIDE_CHARACTERS, PairRecord
from dkd.tasks.translation.models.vocabulary import Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.shared_pieces import SharedPieces, translator_of

_NOTABLE_LENGTH_RATIO = 3


def text_to_tokenize(pair: PairRecord, side: str) -> str:
    """Returns one side of a pair, cut to a length that is safe to tokenize. A pair that needs the cut is left out."""
    return pair[side].strip()[:MAX_SIDE_CHARACTERS]


class PairTokenizer(Preprocessor):
    """Adds `source_ids` and `target_ids` to each pair.

    Under `loss.kd` it also counts the targets that the student and the translator cut into different tokens.
    """

    def __init__(self, recipe: TranslationRecipe, assets: Path) -> None:
        self.recipe = recipe
        self.vocabulary = Vocabulary.load(assets)
        self.shared_pieces = SharedPieces(translator_of(recipe), self.vocabulary) if recipe.loss.kd else None

        self.agreeing_target_count = 0
        self.differing_target_count = 0
        self.differing_example = ""

    def process(self, records: Sequence[PairRecord], counts: Counter[str]) -> list[Sample | None]:
        """Returns each pair with its token ids, or None for a pair that is left out of training.

        `counts` tallies the pairs that are left out, by reason, and those that are kept though their lengths differ
        much.
        """
        sources = self.vocabulary.encode([text_to_tokenize(record, "source") for record in records])
        targets = self._encode_targets([text_to_tokenize(record, "target") for record in records])

        samples: list[Sample | None] = []
        for record, source_ids, target_ids in zip(records, sources, targets, strict=True):
            lengths = (len(source_ids), len(target_ids))
            reason = self._reason_to_leave_out(record, lengths)
            if reason:
                counts[f"pairs left out {reason}"] += 1
                samples.append(None)
                continue

            if _length_ratio(lengths) > _NOTABLE_LENGTH_RATIO:
                counts[f"pairs kept though one side is over {_NOTABLE_LENGTH_RATIO} times as long"] += 1
            samples.append(Sample(record | {"source_ids": source_ids, "target_ids": target_ids}, {}, lengths))
        return samples

    def refuse_differing_segmentation(self) -> None:
        """Refuses `loss.kd` if the student and the translator have cut most targets so far into different tokens."""
        if self.differing_target_count > self.agreeing_target_count:
            total = self.differing_target_count + self.agreeing_target_count
            raise UserError(
                f"loss.kd needs the student and {self.recipe.teacher.translator} to cut a target into the same tokens, "
                f"and they do not for {self.differing_target_count:,} of {total:,}, such as "
                f"{self.differing_example[:80]!r}. Leave student.start unset, choose a translator that can spell "
                "this text, or set loss.kd=0."
            )

    def _encode_targets(self, lines: list[str]) -> list[list[int]]:
        """Returns each target's token ids, from the translator's tokenizer if the recipe asks, or else the student's.

        Under `loss.kd`, it also counts the targets whose ids are and are not the translator's, for
        `refuse_differing_segmentation`.
        """
        student_tokenizations = self.vocabulary.encode(lines)
        if not self.shared_pieces:
            return student_tokenizations
        translator_tokenizations = self.shared_pieces.encode(lines)
        prefers_translator = columns.uses_translator_segmentation(self.recipe)

        targets = []
        for line, student_ids, translator_ids in zip(
            lines, student_tokenizations, translator_tokenizations, strict=True
        ):
            # `translator_ids` is None for a line that the translator's tokens cannot spell.
            target_ids = translator_ids if prefers_translator and translator_ids else student_ids
            targets.append(target_ids)

            if target_ids == translator_ids:
                self.agreeing_target_count += 1
            else:
                self.differing_target_count += 1
                self.differing_example = self.differing_example or line
        return targets

    def _reason_to_leave_out(self, record: PairRecord, lengths: Sequence[int]) -> str | None:
        """Returns why a pair is left out, as the words that follow "pairs left out", or None for a pair to keep.

        `lengths` has the number of tokens in its source and in its target.
        """
        data = self.recipe.data
        if min(lengths) <= 2:  # It has only <s> and </s>.
            return "for an empty side"
        if max(lengths) > data.max_tokens or any(len(record[side]) > MAX_SIDE_CHARACTERS for side in SIDES):
            return "for their length"
        if data.max_length_ratio and _length_ratio(lengths) > data.max_length_ratio:
            return "for their unequal lengths"
        if record.get("is_duplicate"):
            return "as exact duplicates"
        return None


def _length_ratio(lengths: Sequence[int]) -> float:
    """Returns the longer side's length over the shorter's. `<s>` and `</s>` count, so a short pair may differ more."""
    return max(lengths) / min(lengths)
