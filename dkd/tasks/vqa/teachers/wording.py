"""Finds gold answers that are in other words than the teacher's, as German ones are for BLIP.

The student would then learn `ja` from the gold answers and `yes` from the teacher, as rivals.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from dkd.tasks.vqa.metrics.accuracy import Gold, normalize

# One sign of a mismatch is a teacher that is nearly never right, on enough questions.
_MIN_QUESTIONS = 8
_MAX_SUSPECT_ACCURACY = 0.1

# The other sign is rival words, which `_count_rivals` defines. All the pairs of rivals together must account for
# `_MIN_SHARE_WITH_RIVALS` of the questions.
_MIN_RIVAL_REPEATS = 3
_MIN_RIVAL_SHARE = 0.6
_MIN_SHARE_WITH_RIVALS = 0.1


class _WordPair(NamedTuple):
    """What the teacher said to a question, and that question's best gold answer."""

    teacher: str
    gold: str


def describe_wording_mismatch(answers: Sequence[str], golds: Sequence[Gold], all_golds: Iterable[Gold]) -> str | None:
    """Describes how the teacher's wording differs from the gold answers'. Returns None without a clear difference.

    Args:
        answers: The teacher's answers to some questions.
        golds: The gold answers to the same questions.
        all_golds: The gold answers to every known question, which show the words that the data set uses.
    """
    gold_vocabulary: set[str] = set()
    for gold in all_golds:
        gold_vocabulary.update(map(normalize, gold.scores))

    pairs = []
    num_right = 0
    for answer, gold in zip(answers, golds, strict=True):
        best_gold = max(gold.scores, key=gold.scores.__getitem__, default="")
        pairs.append(_WordPair(normalize(answer), normalize(best_gold)))
        if normalize(answer) in map(normalize, gold.scores):
            num_right += 1

    rival_counts = _count_rivals(pairs, gold_vocabulary)
    is_nearly_never_right = len(golds) >= _MIN_QUESTIONS and num_right <= _MAX_SUSPECT_ACCURACY * len(golds)
    has_many_rivals = bool(rival_counts) and rival_counts.total() >= _MIN_SHARE_WITH_RIVALS * len(golds)
    if not (is_nearly_never_right or has_many_rivals):
        return None

    mismatch_counts = rival_counts or Counter(pair for pair in pairs if pair.teacher != pair.gold)
    examples = ", and ".join(f"{pair.teacher!r} for {pair.gold!r}" for pair, _ in mismatch_counts.most_common(3))
    return (
        f"The teacher gives the gold answer to {num_right} of {len(golds)} training questions. It says {examples}. "
        "So the gold answers seem to be in another language or wording than the teacher's."
    )


def _count_rivals(pairs: Sequence[_WordPair], gold_vocabulary: Container[str]) -> Counter[_WordPair]:
    """Returns how often each pair of rivals occurs. Rivals are two words for one answer, such as `yes` and `ja`.

    A word of the teacher's and a gold answer are rivals if all of these hold:

    - The teacher's word is never a gold answer, and the teacher never says the gold answer.
    - Of the questions to which the teacher says its word, at least `_MIN_RIVAL_SHARE` have that gold answer.
    - The pair occurs at least `_MIN_RIVAL_REPEATS` times.
    """
    teacher_word_counts = Counter(pair.teacher for pair in pairs)
    golds_by_teacher_word: dict[str, Counter[str]] = defaultdict(Counter)
    for pair in pairs:
        if pair.teacher not in gold_vocabulary and pair.gold not in teacher_word_counts:
            golds_by_teacher_word[pair.teacher][pair.gold] += 1

    rival_counts: Counter[_WordPair] = Counter()
    for teacher_word, gold_counts in golds_by_teacher_word.items():
        gold_word, count = gold_counts.most_common(1)[0]
        if count >= _MIN_RIVAL_REPEATS and count >= _MIN_RIVAL_SHARE * teacher_word_counts[teacher_word]:
            rival_counts[_WordPair(teacher_word, gold_word)] = count
    return rival_counts
