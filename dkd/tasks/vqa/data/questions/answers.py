"""Reads, writes and builds the list of answers that a model chooses from."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dkd.api import UserError, file_format, read_json, read_lines, write_text_atomically
from dkd.tasks.vqa.data.questions.reader import compose_accents
from dkd.tasks.vqa.metrics.accuracy import Gold, fold, normalize

ANSWERS_FILE = "answers.json"


def read_answers(path: Path) -> list[str]:
    """Reads an answer list from a JSON list, a JSON mapping, a model's config, or a file with an answer a line."""
    if file_format(path) == ".json":
        content = read_json(path)
    else:
        content = [line.strip() for line in read_lines(path, split_at_cr=True) if line.strip()]
    if isinstance(content, dict):
        content = _list_from_mapping(content.get("id2label", content))

    if not content or not isinstance(content, list) or not all(isinstance(answer, str) for answer in content):
        raise UserError(f"{path} is not an answer list. Give a list of texts, or each answer's place from 0.")

    # The positions count from 1, since they are only for the error message.
    positions: dict[str, int] = {}
    for position, answer in enumerate(map(compose_accents, content), 1):
        if answer in positions:
            raise UserError(
                f"{path}: answers {positions[answer]} and {position} are both {answer!r}. Keep one of them."
            )
        positions[answer] = position
    return list(positions)


def _list_from_mapping(mapping: Any) -> Any:
    """Returns the answers of an answer-to-index or index-to-answer mapping, by index. Other values are unchanged."""
    if not isinstance(mapping, dict) or not mapping:
        return mapping

    indices = [str(index) for index in range(len(mapping))]
    # With `repr`, the integer 0 counts as an index, and the answer "0" does not.
    if {repr(value) for value in mapping.values()} == set(indices):
        return sorted(mapping, key=mapping.__getitem__)
    if set(mapping) == set(indices):
        return [mapping[index] for index in indices]
    return mapping


def write_answers(folder: Path, answers: list[str]) -> None:
    write_text_atomically(folder / ANSWERS_FILE, json.dumps(answers, ensure_ascii=False, indent=0) + "\n")


class BestAnswer(NamedTuple):
    """The answer that earns the most for a question."""

    text: str
    ignores_case: bool
    """Whether its case and spacing do not matter for that question."""


def count_best_answers(golds: Iterable[Gold]) -> Counter[BestAnswer]:
    """Counts how often each answer is a question's best one. A tie goes to the first in the alphabet."""
    counts = Counter[BestAnswer]()
    for gold in golds:
        if gold.scores:
            text = max(sorted(gold.scores), key=gold.scores.__getitem__)
            counts[BestAnswer(text, gold.ignores_case)] += 1
    return counts


def usual_spellings(counts: Counter[BestAnswer]) -> dict[str, str]:
    """Maps each answer whose case and spacing do not matter to the commonest way to write it.

    `counts` says for how many questions each answer is the best one.
    """
    caseless_answers = [answer for answer in counts if answer.ignores_case]
    caseless_answers.sort(key=lambda answer: (-counts[answer], answer.text))

    # The commonest come first, so the first spelling that is seen of each folded answer stands for all.
    commonest_spellings: dict[str, str] = {}
    spellings = {}
    for answer in caseless_answers:
        spellings[answer.text] = commonest_spellings.setdefault(fold(answer.text), answer.text)
    return spellings


def commonest_answers(golds: Iterable[Gold], min_count: int) -> list[str]:
    """Returns each answer that is the best one to at least `min_count` questions, the commonest first."""
    best_counts = count_best_answers(golds)
    if not best_counts:
        raise UserError(
            "No training question has an answer, so there is no answer list. Add answers, set data.answers, or start "
            "from the recipe vqa/photos, whose teacher writes a list."
        )

    spellings = usual_spellings(best_counts)
    counts = Counter[str]()
    for answer, count in best_counts.items():
        text = spellings[answer.text] if answer.ignores_case else answer.text
        counts[text] += count

    answers = [text for text, count in counts.items() if count >= min_count]
    if not answers:
        raise UserError(f"No answer is in {min_count} training questions. Lower data.answer_count.")
    return sorted(answers, key=lambda text: (-counts[text], text))


class AnswerTargets:
    """Finds what each answer of a list would earn for a question."""

    def __init__(self, answers: list[str]) -> None:
        self._exact_indices = {answer: index for index, answer in enumerate(answers)}

        self._normalized_indices: dict[str, int] = {}
        self._folded_indices: dict[str, list[int]] = defaultdict(list)
        for answer, index in self._exact_indices.items():
            self._normalized_indices.setdefault(normalize(answer), index)
            self._folded_indices[fold(answer)].append(index)
        # Of the answers that normalize to one form, the first stands for it, unless that form is itself listed.
        self._normalized_indices.update(self._exact_indices)

    def __call__(self, gold: Gold) -> list[tuple[int, float]]:
        """Returns the index and the score of each listed answer that is among a question's gold ones.

        Answers are matched as `gold` asks: ignoring case and spacing, in their official normal form, or exactly.
        """
        if gold.ignores_case:
            scores = {}
            for answer in gold.scores:
                for index in self._folded_indices.get(fold(answer), ()):
                    scores[index] = gold.score(answer)
            return list(scores.items())

        indices = self._normalized_indices if gold.is_normalized else self._exact_indices
        return [(indices[answer], score) for answer, score in gold.scores.items() if answer in indices]
