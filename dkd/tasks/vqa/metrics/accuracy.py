"""The official VQA accuracy (Antol et al. 2015), which also gives the gold scores that training aims at."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from dkd.api import FEW_EXAMPLES
from dkd.tasks.vqa.data.records import QuestionRecord

VOTES_FOR_FULL_SCORE = 3
"""An answer earns the full score if this many other people gave it."""

_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
_ARTICLES = ("a", "an", "the")
_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_CONTRACTIONS = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd he'd've
    he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't must've needn't not've
    o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've somebody'd somebody'd've somebody'll
    somebody's someone'd someone'd've someone'll someone's something'd something'd've something'll that's there'd
    there'd've there're there's they'd they'd've they'll they're they've 'twas wasn't we'd've we've weren't what'll
    what're what's what've when's where'd where's where've who'd who'd've who'll who's who've why'll why're why's won't
    would've wouldn't wouldn't've y'all y'all'll y'all'd've you'd you'd've you'll you're you've
"""


def _build_replacements() -> dict[str, str]:
    """Returns the normal form of each word that `normalize` changes. The empty string removes a word."""
    replacements = {}
    for contraction in _CONTRACTIONS.split():
        for index, character in enumerate(contraction):
            if character == "'":  # A contraction that has lost one apostrophe gets it back.
                replacements[contraction[:index] + contraction[index + 1 :]] = contraction

    for value, word in enumerate(_NUMBER_WORDS):
        replacements[word] = str(value)
    replacements["none"] = "0"

    for article in _ARTICLES:
        replacements[article] = ""
    return replacements


_REPLACEMENTS = _build_replacements()


class Gold(NamedTuple):
    """The right answers to one question, and how a given answer is matched against them.

    A cache stores the fields as a JSON list, so their order must not change.
    """

    scores: dict[str, float]
    """The accuracy that each answer earns, from 0 to 1."""
    is_normalized: bool = False
    """Whether answers are compared after `normalize`. The official measure does so where people's answers differ."""
    ignores_case: bool = False
    """Whether case and spacing are ignored in answers that are not normalized.

    For ten identical votes, the official measure says that they matter.
    """

    def score(self, answer: str) -> float:
        """Returns the accuracy that `answer` earns, from 0 to 1."""
        if self.is_normalized:
            return self.scores.get(normalize(answer), 0)
        if self.ignores_case:
            matches = [score for gold_answer, score in self.scores.items() if fold(gold_answer) == fold(answer)]
            return max(matches, default=0)
        return self.scores.get(tidy(answer), 0)

    def text(self) -> str:
        """Returns the right answers for a person to read, the best first."""
        return ", ".join(sorted(self.scores, key=lambda answer: -self.scores[answer]))


class ScoredAnswer(NamedTuple):
    """What the answer to one question earned."""

    score: float
    """The accuracy, from 0 to 1."""
    answer_type: str | None
    """The data set's category for the question, such as `yes/no`."""


def stored_gold(question: QuestionRecord) -> Gold | None:
    """Returns the gold answers of a question in a cached record, or None if it has none."""
    return Gold(*question["gold"]) if question["gold"] else None


def fold(answer: str) -> str:
    """Returns the answer in lower case, with single spaces, and with `2` for the `2.0` that a spreadsheet may write."""
    answer = " ".join(answer.casefold().split())
    return re.sub(r"^(\d+)\.0$", r"\1", answer)


def tidy(answer: str) -> str:
    """Returns the answer with spaces in place of newlines and tabs, and with no whitespace at either end."""
    return answer.replace("\n", " ").replace("\t", " ").strip()


@lru_cache(maxsize=1 << 16)
def normalize(answer: str) -> str:
    """Returns the official normal form of an answer.

    That form has no upper case, punctuation or articles. It has digits for small numbers, and whole contractions.
    """
    answer = tidy(answer)

    # A mark becomes a space, unless it already stands beside one or the answer has a number such as 1,000.
    has_thousands_separator = re.search(r"\d,\d", answer)
    mark_replacements = {}
    for mark in _PUNCTUATION:
        is_deleted = has_thousands_separator or f" {mark}" in answer or f"{mark} " in answer
        mark_replacements[ord(mark)] = "" if is_deleted else " "
    answer = answer.translate(mark_replacements)
    answer = re.sub(r"\.(?!\d)", "", answer)  # A decimal point stays.

    words = [_REPLACEMENTS.get(word, word) for word in answer.lower().split()]
    return " ".join(word for word in words if word)


def gold_from(answers: Sequence[str], *, are_votes: bool = True) -> Gold:
    """Scores the answers that people gave to one question.

    An answer's score is min(1, matching votes / 3), averaged over leaving out each voter in turn. Every answer earns
    the full score if there are three or fewer, or if they are acceptable wordings and not votes.
    """
    answers = [tidy(answer) for answer in answers]
    answers_differ = len(set(answers)) > 1
    if answers_differ:
        answers = [normalize(answer) for answer in answers]

    num_voters = len(answers)
    if num_voters <= VOTES_FOR_FULL_SCORE or not are_votes:
        return Gold(dict.fromkeys(answers, 1.0), is_normalized=answers_differ, ignores_case=not answers_differ)

    scores = {}
    for answer, votes in Counter(answers).items():
        # Leaving out one of the answer's own voters lowers its votes by 1. Leaving out any other voter does not.
        without_a_supporter = votes * min(VOTES_FOR_FULL_SCORE, votes - 1)
        without_another_voter = (num_voters - votes) * min(VOTES_FOR_FULL_SCORE, votes)
        scores[answer] = (without_a_supporter + without_another_voter) / (VOTES_FOR_FULL_SCORE * num_voters)
    return Gold(scores, is_normalized=answers_differ)


def count_if_few(scores: Sequence[float]) -> str | None:
    """Returns what a few answers earned, as "2 of 3". It returns None if they are enough for a percentage."""
    if len(scores) >= FEW_EXAMPLES:
        return None
    return f"{round(sum(scores), 1):g} of {len(scores)}"


def scores_by_answer_type(scored_answers: Iterable[ScoredAnswer]) -> dict[str, list[float]]:
    """Returns what the answers of each type earned, with the types in alphabetical order."""
    scores = defaultdict(list)
    for score, answer_type in scored_answers:
        if answer_type:
            scores[str(answer_type).strip()].append(score)
    return dict(sorted(scores.items()))


def summarize_accuracy(scored_answers: Sequence[ScoredAnswer]) -> dict[str, Any]:
    """Returns the accuracy in percent, overall and by answer type, and the number of questions."""
    by_answer_type = {name: _percentage(scores) for name, scores in scores_by_answer_type(scored_answers).items()}
    return {
        "accuracy": _percentage([answer.score for answer in scored_answers]),
        "by_answer_type": by_answer_type,
        "questions": len(scored_answers),
    }


def summarize_for_people(scored_answers: Sequence[ScoredAnswer]) -> dict[str, Any]:
    """Returns what `summarize_accuracy` does, but with a count in place of each percentage of a few questions."""
    summary = summarize_accuracy(scored_answers)
    summary["accuracy"] = count_if_few([answer.score for answer in scored_answers]) or summary["accuracy"]
    for name, scores in scores_by_answer_type(scored_answers).items():
        summary["by_answer_type"][name] = count_if_few(scores) or summary["by_answer_type"][name]
    return summary


def _percentage(scores: Sequence[float]) -> float:
    return fmean(100 * score for score in scores)
