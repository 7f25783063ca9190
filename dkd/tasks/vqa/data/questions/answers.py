"""The list of answers that a model chooses from."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.io.lines import any_lines
from dkd.io.rows import read_json, suffix
from dkd.io.storage import write_text
from dkd.tasks.vqa.data.questions.reader import composed
from dkd.tasks.vqa.metrics.accuracy import Gold, fold, normalize

ANSWERS = "answers.json"


def read_answers(path: Path) -> list[str]:
    listed = read_json(path) if suffix(path) == ".json" else [line.strip() for line in any_lines(path) if line.strip()]
    if isinstance(listed, dict):
        listed = _in_order(listed.get("id2label", listed))
    if not listed or not isinstance(listed, list) or not all(isinstance(answer, str) for answer in listed):
        raise UserError(f"{path} is not an answer list. Give a list of texts, or each answer's place from 0.")
    places: dict[str, int] = {}
    for place, answer in enumerate(map(composed, listed), 1):
        if places.setdefault(answer, place) != place:
            raise UserError(f"{path}: answers {places[answer]} and {place} are both {answer!r}. Keep one of them.")
    return list(places)


def _in_order(listed: Any) -> Any:
    """From each answer's place, or from each place's answer, as a model's `id2label` has them."""
    places = list(map(str, range(len(listed)))) if isinstance(listed, dict) else []
    if places and set(map(repr, listed.values())) == set(places):
        return sorted(listed, key=listed.__getitem__)
    if places and set(listed) == set(places):
        return [listed[place] for place in places]
    return listed


def write_answers(folder: Path, answers: list[str]) -> None:
    write_text(folder / ANSWERS, json.dumps(answers, ensure_ascii=False, indent=0) + "\n")


def best_answers(golds: Iterable[Gold]) -> Counter[tuple[str, bool]]:
    """How often each answer is a question's best one, with whether its case matters there."""
    return Counter((max(sorted(one.scores), key=one.scores.__getitem__), one.any_case) for one in golds if one.scores)


def usual_spellings(best: Counter[tuple[str, bool]]) -> dict[str, str]:
    """For each answer whose case and spacing do not matter, the commonest way to write it."""
    ranked = sorted((-times, answer) for (answer, any_case), times in best.items() if any_case)
    usual = {fold(answer): answer for _, answer in reversed(ranked)}
    return {answer: usual[fold(answer)] for _, answer in ranked}


def commonest(golds: Iterable[Gold], at_least: int) -> list[str]:
    """The answers that are the best one to so many questions, commonest first."""
    best, times = best_answers(golds), Counter[str]()
    if not best:
        raise UserError(
            "No training question has an answer, so there is no answer list. Add answers, set data.answers, or start "
            "from the recipe vqa/photos, whose teacher writes a list."
        )
    usual = usual_spellings(best)
    for (answer, any_case), count in best.items():
        times[usual[answer] if any_case else answer] += count
    if not (answers := [answer for answer in sorted(times) if times[answer] >= at_least]):
        raise UserError(f"No answer is in {at_least} training questions. Lower data.answer_count.")
    return sorted(answers, key=lambda answer: -times[answer])


class Targets:
    """Finds what each answer of a list would earn for a question."""

    def __init__(self, answers: list[str]) -> None:
        self.exact = {answer: place for place, answer in enumerate(answers)}
        # Of the answers that normalise to one form, the first stands for it, unless that form is itself listed.
        self.normal = {normalize(answer): place for answer, place in reversed(self.exact.items())} | self.exact
        self.folded: dict[str, list[int]] = defaultdict(list)
        for answer, place in self.exact.items():
            self.folded[fold(answer)].append(place)

    def __call__(self, gold: Gold) -> list[tuple[int, float]]:
        if gold.any_case:
            listed = ((place, answer) for answer in gold.scores for place in self.folded.get(fold(answer), ()))
            return list({place: gold.of(answer) for place, answer in listed}.items())
        places = self.normal if gold.is_normalized else self.exact
        return [(places[answer], score) for answer, score in gold.scores.items() if answer in places]
