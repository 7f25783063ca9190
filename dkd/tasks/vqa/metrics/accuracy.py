"""The official VQA accuracy (Antol et al. 2015), which also gives the gold scores that training aims at."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

_MARKS = ';/[]"{}()=+\\_-><@`,?!'
_NUMBERS = "zero one two three four five six seven eight nine ten"
_SPELLINGS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd somebody'd've somebody'll
    somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll
    what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't
    would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""
_WORDS = (
    # A contraction that has lost one apostrophe gets it back.
    {word[:at] + word[at + 1 :]: word for word in _SPELLINGS.split() for at in range(len(word)) if word[at] == "'"}
    | {word: str(number) for number, word in enumerate(_NUMBERS.split())}
    | {"none": "0", "a": "", "an": "", "the": ""}
)
AGREEING = 3
"""An answer is wholly right if this many other people gave it."""


class Gold(NamedTuple):
    scores: dict[str, float]
    """The accuracy that each answer earns, from 0 to 1."""
    is_normalized: bool = False
    """As the official measure does it, where several people's answers differ."""
    any_case: bool = False
    """Otherwise: whether case and spacing do not matter. Of ten equal votes, the official measure says that they do."""

    def of(self, answer: str) -> float:
        if self.any_case and not self.is_normalized:
            return max((score for gold, score in self.scores.items() if fold(gold) == fold(answer)), default=0)
        return self.scores.get(normalize(answer) if self.is_normalized else tidy(answer), 0)


def fold(answer: str) -> str:
    """In lower case, with single spaces, and with `2` for the `2.0` that a spreadsheet may make of it."""
    return re.sub(r"^(\d+)\.0$", r"\1", " ".join(answer.casefold().split()))


def tidy(answer: str) -> str:
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 16)
def normalize(answer: str) -> str:
    """Without case, punctuation and articles, with digits for numbers and with whole contractions."""
    answer = tidy(answer)
    has_thousands = re.search(r"\d,\d", answer)
    marks = {ord(mark): "" if has_thousands or f" {mark}" in answer or f"{mark} " in answer else " " for mark in _MARKS}
    words = re.sub(r"\.(?!\d)", "", answer.translate(marks)).lower().split()
    return " ".join(filter(None, (_WORDS.get(word, word) for word in words)))


def gold_from(answers: Sequence[str], *, are_votes: bool = True) -> Gold:
    """The mean, over leaving out each person in turn, of min(1, matches / 3).

    Of three or fewer, or of wordings that are not votes, each is right.
    """
    given = [tidy(answer) for answer in answers]
    differ, people = len(set(given)) > 1, len(given)
    votes = Counter(map(normalize, given) if differ else given)
    if people <= AGREEING or not are_votes:
        return Gold(dict.fromkeys(votes, 1.0), differ, any_case=not differ)
    earned = {a: n * min(AGREEING, n - 1) + (people - n) * min(AGREEING, n) for a, n in votes.items()}
    return Gold({answer: points / (AGREEING * people) for answer, points in earned.items()}, differ)


def accuracy(answered: Iterable[tuple[Gold, str | None, str]]) -> dict[str, Any]:
    """From each question's gold, its answer type if it has one, and the answer that was given."""
    everything, by_type = [], defaultdict(list)
    for gold, kind, answer in answered:
        everything.append(100 * gold.of(answer))
        if kind:
            by_type[str(kind).strip()].append(everything[-1])
    return {
        "accuracy": fmean(everything),
        "by_answer_type": {kind: fmean(by_type[kind]) for kind in sorted(by_type)},
        "questions": len(everything),
    }
