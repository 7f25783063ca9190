"""Picks the English questions of the cache's records, for a teacher."""

from collections.abc import Iterable
from typing import NamedTuple

from dkd.api import SplitStats, digest
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import Gold, stored_gold
from dkd.tasks.vqa.recipe import ENGLISH


class AnsweredQuestion(NamedTuple):
    """A question that a teacher can be scored on, since it has an English text and gold answers."""

    position: int
    """The question's index among its image's questions."""
    text: str
    gold: Gold


def answered_questions(record: ImageRecord) -> list[AnsweredQuestion]:
    """Returns the record's questions that have an English text and gold answers."""
    questions = []
    for position, text in enumerate(record[text_column(ENGLISH)]):
        gold = stored_gold(record["questions"][position])
        if text and gold is not None:
            questions.append(AnsweredQuestion(position, text, gold))
    return questions


def english_questions(record: ImageRecord) -> dict[int, str]:
    """Returns the text of each question that has an English one, by the question's index in the record."""
    return {position: text for position, text in enumerate(record[text_column(ENGLISH)]) if text}


def sample_by_hash(texts: Iterable[str], count: int) -> list[str]:
    """Returns up to `count` of the texts. Their order has no effect on the choice, and a few new texts have little."""
    return sorted(texts, key=lambda text: digest([text]))[:count]


def stats_without_arrays(corpus: Corpus) -> dict[str, SplitStats]:
    """Returns each split's stats for a column that stores only a small record for each image."""
    return {split: SplitStats(len(images), members=1, payload_bytes=0) for split, images in corpus.splits.items()}
