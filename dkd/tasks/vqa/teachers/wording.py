"""Finds gold answers that are in other words than the teacher's, as German ones are for BLIP.

The student would then learn `ja` from the gold answers and `yes` from the teacher, as rivals.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from dkd.sdk.data import Record
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.metrics.accuracy import Gold, normalize
from dkd.tasks.vqa.recipe import ENGLISH

QUESTIONS_TO_ASK = 96
REMEDY = (
    "Write the gold answers as the teacher does, which is usually in English. Or, for a student that answers in your "
    "words, leave the teacher's answers out: set loss.pred=0, train.metric=accuracy_trained and "
    "teacher.check_accuracy=false."
)
_FEWEST_QUESTIONS = 8
_LOWEST_ACCURACY = 0.1
_FEWEST_REPEATS = 3
_SHARE_OF_A_RIVAL = 0.6
_MOST_WITH_RIVALS = 0.1


def answered_questions(record: Record) -> list[tuple[int, Gold]]:
    """Returns the index and the gold answers of each of an image's questions that has those, and is in English."""
    texts = record[text_column(ENGLISH)]
    questions = enumerate(record["questions"])
    return [(index, Gold(*question["gold"])) for index, question in questions if texts[index] and question["gold"]]


def other_wording(answers: Sequence[str], golds: Sequence[Gold], gold_words: Iterable[str]) -> str | None:
    """Describes how the teacher's `answers` miss the `golds`, if they plainly do. `gold_words` are all that occur."""
    answers = list(map(normalize, answers))
    best_golds = [normalize(max(gold.scores, key=gold.scores.__getitem__, default="")) for gold in golds]
    known = set(map(normalize, gold_words))

    golds_by_answer: dict[str, Counter[str]] = defaultdict(Counter)
    for answer, gold in zip(answers, best_golds, strict=True):
        if answer not in known and gold not in answers:
            golds_by_answer[answer][gold] += 1

    # A rival is a gold word that the teacher never says, and that nearly always goes with one word of its own.
    rivals: Counter[tuple[str, str]] = Counter()
    for answer, counts in golds_by_answer.items():
        ((gold, times),) = counts.most_common(1)
        if times >= max(_FEWEST_REPEATS, _SHARE_OF_A_RIVAL * answers.count(answer)):
            rivals[answer, gold] = times

    right = sum(answer in map(normalize, gold.scores) for answer, gold in zip(answers, golds, strict=True))
    is_nearly_never_right = len(golds) >= _FEWEST_QUESTIONS and right <= _LOWEST_ACCURACY * len(golds)
    if not is_nearly_never_right and (not rivals or rivals.total() < _MOST_WITH_RIVALS * len(golds)):
        return None

    misses = rivals or Counter(pair for pair in zip(answers, best_golds, strict=True) if pair[0] != pair[1])
    examples = ", and ".join(f"{answer!r} for {gold!r}" for (answer, gold), _ in misses.most_common(3))
    return (
        f"The teacher gives the gold answer to {right} of {len(golds)} training questions. It says {examples}. So the "
        "gold answers seem to be in another language or wording than the teacher's."
    )
