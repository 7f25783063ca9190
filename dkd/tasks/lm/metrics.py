"""Scores a model by its replies, by its perplexity, and by how near it is to its teacher."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import (
    AnalyzedRun,
    MetricsSpec,
    Record,
    ReportSection,
    Source,
    Statistics,
    Table,
    TableScore,
    UserError,
    digest,
)
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.messages import ASSISTANT
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import IS_GENERATED, Prediction, prompt_text, row_text
from dkd.tasks.lm.scores import ENDED, Example, FunctionScore, ReplyScore, is_reply_score, reply_scores
from dkd.tasks.lm.target_column import TEACHER_DIGEST_KEY

_WORST_EXAMPLES_SHOWN = 20
_CHARACTERS_SHOWN = 400
_ROWS_TO_CHECK = 200


def _mean_per_token(rows: np.ndarray) -> float:
    """Returns the mean over all tokens. `rows` is [examples, 2]: a sum over an example's tokens, and their number."""
    sums, token_counts = rows.T
    return sums.sum() / max(1, token_counts.sum())


class _TokenScore(NamedTuple):
    """A score that is a mean over the labels."""

    sum_key: str
    """The key under which a prediction has the sum that the score is made from."""
    reduce: Callable[[np.ndarray], float]
    higher_is_better: bool


_TOKEN_SCORES = {
    "perplexity": _TokenScore("nll", lambda rows: np.exp(_mean_per_token(rows)), higher_is_better=False),
    "kl": _TokenScore("kl", _mean_per_token, higher_is_better=False),
    "agreement": _TokenScore("agreed", lambda rows: 100 * _mean_per_token(rows), higher_is_better=True),
}
_TITLES = {"exact_match": "exact match", "json_f1": "JSON F1", "answer": "accuracy", "chrf": "chrF", "kl": "KL"}
"""What the table that ends a run calls a score, where that is not the score's name."""


@dataclass
class LmMetrics(MetricsSpec):
    """Scores `Prediction`s. `kl` and `agreement` need the teacher's targets, and plain text has no replies."""

    recipe: LmRecipe
    data: LmData
    has_targets: bool = True
    """Whether the scored splits have the teacher's distributions."""

    @cached_property
    def _reply_scores(self) -> dict[str, ReplyScore]:
        return reply_scores(self.recipe)

    def higher_is_better(self) -> Mapping[str, bool]:
        directions = {name: score.higher_is_better for name, score in _TOKEN_SCORES.items()}
        if not self.has_targets:
            directions = {"perplexity": directions["perplexity"]}
        directions |= dict.fromkeys([*self._reply_scores, ENDED], True)
        fallback = self.recipe.score.fallback if self.recipe.has_teacher and self.has_targets else "perplexity"
        default = self.recipe.score.task_metric or fallback
        return {default: directions[default]} | directions

    def depends_on(self, name: str) -> list[str]:
        if name in ("kl", "agreement"):
            return ["teacher.model"]
        return {"answer": ["score.pattern"], "function": ["score.function"]}.get(name, [])

    def check(self, records: Iterable[Record] | None = None) -> None:
        """Refuses a score that cannot be loaded, or that the first rows of the validation set do not suit."""
        needed_names = [name for name in (self.recipe.score.task_metric, self.chosen) if is_reply_score(name)]
        if not needed_names:
            return

        split = self.data.splits.validation
        rows = list(islice(self.data.read(split), _ROWS_TO_CHECK)) if self.data.has_files(split) else []
        if rows and all("text" in row for row in rows):
            raise UserError(
                f"The split {split} is plain text, which has no replies for the score {needed_names[0]}. Give it "
                "prompts or chats, or take that score out of the recipe."
            )

        examples = []
        for row in rows:
            last_message = row["messages"][-1] if row.get("messages") else {}
            if last_message.get("role") == ASSISTANT and last_message["content"] and "tool_calls" not in last_message:
                reference = last_message["content"].strip()
                examples.append(Example(prompt_text(row, reference), reference, reference))
        for score in self._reply_scores.values():
            score.check(examples)

    def statistics(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, Statistics]:
        if not any(prediction.get("tokens") or "reply" in prediction for prediction in predictions):
            raise UserError(
                "No example has a reply to score. If the recipe's teacher writes replies, `dkd cache RECIPE` adds them."
            )
        return self._reply_statistics(records, predictions) | self._token_statistics(records, predictions)

    def _token_statistics(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, Statistics]:
        if "tokens" not in predictions[0]:  # The model gives only text.
            return {}
        examples = zip(records, predictions, strict=True)
        data_digest = digest([record["key"], prediction["tokens"]] for record, prediction in examples)
        teacher = Source(records[0].get(TEACHER_DIGEST_KEY), self.recipe.teacher.model)

        statistics = {}
        for name, score in _TOKEN_SCORES.items():
            if score.sum_key not in predictions[0]:  # Without the teacher's targets, there is only the perplexity.
                continue
            rows = np.array([[prediction[score.sum_key], prediction["tokens"]] for prediction in predictions], float)
            scored_against = teacher if self.depends_on(name) else None
            statistics[name] = Statistics(rows, score.reduce, data_digest, teacher=scored_against)
        return statistics

    def _reply_statistics(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, Statistics]:
        """Returns the scores of the predictions that have replies. Their digests do not depend on the tokenizer."""
        replied = [pair for pair in zip(records, predictions, strict=True) if "reply" in pair[1]]
        if not replied:
            return {}

        # Where a split has both kinds of reference, the teacher's would only flatter the teacher.
        with_reference = [(record, prediction) for record, prediction in replied if "reference" in prediction]
        with_gold = [(record, prediction) for record, prediction in with_reference if not record.get(IS_GENERATED)]
        scored = with_gold or with_reference

        statistics = {}
        if scored:
            examples = [self._example(record, prediction) for record, prediction in scored]
            data_digest = digest([record["key"], prediction["reference"]] for record, prediction in scored)
            for name, score in self._reply_scores.items():
                # Predictions that were stored without grades keep none, since reviewing them must run no user's code.
                lacks_grades = name == "function" and any(example.grade is None for example in examples)
                if not lacks_grades:
                    statistics[name] = Statistics(score.rows(examples), score.reduce, data_digest)

        has_ended = np.array([[prediction["ended"]] for _, prediction in replied], float)
        prompts_digest = digest(record["key"] for record, _ in replied)
        statistics[ENDED] = Statistics(has_ended, ReplyScore.percentage, prompts_digest)
        return statistics

    def _example(self, record: Record, prediction: Prediction) -> Example:
        reference = prediction["reference"]
        grade = self._with_grade(prediction).get("grade")
        return Example(prompt_text(record, reference), prediction["reply"], reference, grade)

    def _with_grade(self, prediction: Prediction) -> Prediction:
        """Returns a new prediction with what `score.function` gives its reply, and a stored one as it is."""
        score = self._reply_scores.get("function")
        if not isinstance(score, FunctionScore) or "grade" in prediction or "reference" not in prediction:
            return prediction
        return prediction | {
            "grade": score.function(prediction["prompt"], prediction["reply"], prediction["reference"])
        }

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[Any]) -> None:
        """Writes the predictions with their grades, so that a run is reviewed without the user's function."""
        super().write_predictions(folder, split, [self._with_grade(prediction) for prediction in predictions])

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[Any]:
        """Reads stored predictions. One that has no grade gets None, so that nothing calls `score.function` for it."""
        return [{"grade": None} | prediction for prediction in super().read_predictions(find, split, records)]

    def table_scores(self, records: Sequence[Record], predictions: Sequence[Any]) -> dict[str, TableScore]:
        """Returns the task's score or else chrF, the share of replies that end, the perplexity and the KL."""
        statistics = self.statistics(records, predictions)
        directions = self.higher_is_better()
        is_chosen_for_the_task = self.chosen in self._reply_scores
        task_metric = self.recipe.score.task_metric or (self.chosen if is_chosen_for_the_task else "chrf")

        scores = {}
        for name in (task_metric, ENDED, "perplexity", "kl"):
            if name in statistics:
                scores[self._title(name)] = TableScore(statistics[name], directions[name])
        return scores

    def _title(self, name: str) -> str:
        if name == "function" and self.recipe.score.function:
            function_name = self.recipe.score.function.rpartition(":")[2]
            is_taken = function_name in (ENDED, "perplexity", "KL")
            return name if is_taken else function_name
        return _TITLES.get(name, name)

    def teacher_references(self, records: Sequence[Record], teacher_predictions: Sequence[Any]) -> list[Record] | None:
        """A split with no replies of its own has the teacher's in its tokens already, so its records need no change."""
        if records and all(record.get(IS_GENERATED) for record in records):
            return [dict(record) for record in records]
        return None

    def show(self, record: Record, prediction: Any) -> dict[str, str]:
        if "reply" not in prediction:
            fields = {"text": _excerpt(row_text(record))}
            if prediction.get("tokens"):
                for name, statistics in self._token_statistics([record], [prediction]).items():
                    fields[name] = f"{statistics.value:.2f}"
            return fields

        reference = prediction.get("reference", "")
        reply = _excerpt(prediction["reply"])
        return {
            "prompt": _excerpt(prompt_text(record, reference), keeps_end=True),
            "reference": _excerpt(reference) if "reference" in prediction else "[cut at data.max_tokens]",
            "reply": reply if prediction["ended"] else f"{reply} [did not end]",
        }

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        """Yields a table of the examples on which the first run's perplexity is highest, with each run's value."""
        if not all("nll" in run.predictions[0] for run in runs):
            return
        first_run = runs[0]
        perplexities = [_perplexity(prediction) for prediction in first_run.predictions]
        worst_indices = np.argsort(perplexities)[::-1][:_WORST_EXAMPLES_SHOWN].tolist()

        rows: list[Any] = []
        for index in worst_indices:
            perplexity_by_run = [_perplexity(run.predictions[index]) for run in runs]
            rows.append([index + 1, _excerpt(row_text(first_run.records[index])), *perplexity_by_run])

        table = Table(["example", "text", *(run.name for run in runs)], rows)
        caption = f"The examples are ranked by the perplexities of {first_run.name}."
        yield ReportSection("worst", "The highest perplexities", caption, table=table)


def _perplexity(prediction: Mapping[str, float]) -> float:
    return float(np.exp(prediction["nll"] / max(1, prediction["tokens"])))


def _excerpt(text: str, *, keeps_end: bool = False) -> str:
    """Returns the start of a text, or else its end, on one line."""
    # Twice as many characters are taken, since runs of white space will shrink.
    part = text[-2 * _CHARACTERS_SHOWN :] if keeps_end else text[: 2 * _CHARACTERS_SHOWN]
    line = " ".join(part.split())
    if len(part) == len(text) and len(line) <= _CHARACTERS_SHOWN:
        return line
    return "…" + line[-_CHARACTERS_SHOWN:] if keeps_end else line[:_CHARACTERS_SHOWN] + "…"
