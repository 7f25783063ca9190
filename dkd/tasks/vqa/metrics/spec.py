"""A VQA student's scores. Runs are compared by a bootstrap over images, whose questions are not independent."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dkd.config.recipe import flatten
from dkd.errors import UserError
from dkd.images.features import ARRAYS
from dkd.images.names import PHOTOGRAPHS
from dkd.io import digests
from dkd.io.storage import write_text
from dkd.reporting.sections import ReportSection
from dkd.sdk.data import Record
from dkd.sdk.metrics import AnalyzedRun, MetricsSpec, Scores, Statistics
from dkd.tasks.vqa.data.batch import examples
from dkd.tasks.vqa.data.columns import TEACHER_ANSWERS, text_column
from dkd.tasks.vqa.metrics import results
from dkd.tasks.vqa.metrics.accuracy import Gold
from dkd.tasks.vqa.metrics.scoring import read_predictions
from dkd.tasks.vqa.models.predictor import Prediction
from dkd.tasks.vqa.recipe import ENGLISH, PSEUDO_LABELLED, VqaRecipe
from dkd.tasks.vqa.teachers.spec import VqaTeacher


def _accuracy(rows: np.ndarray) -> float:
    """Of points and questions in each language. A language that a sample happens to lack is left out."""
    points, questions = rows.sum(axis=0).reshape(-1, 2).T
    return float(100 * np.mean(points[questions > 0] / questions[questions > 0]))


@dataclass
class VqaMetrics(MetricsSpec):
    test_name = "a paired bootstrap over images, with Student's t"

    recipe: VqaRecipe
    teacher: VqaTeacher

    def higher_is_better(self) -> Mapping[str, bool]:
        own = [PSEUDO_LABELLED] if self.recipe.train.metric == PSEUDO_LABELLED else []
        return dict.fromkeys(self.recipe.data.score_names() + own, True)

    def check(self, records: Iterable[Record] | None = None) -> None:
        if records is None:
            return
        texts = [{key: value for key, value in one.items() if key not in ARRAYS} for one in records]
        anything: list[Prediction] = [{} for _ in texts]
        for record, prediction in zip(texts, anything, strict=True):
            for one in examples(record, self.recipe.data.scored):
                answer = {"question_id": record["questions"][one.question]["id"], "answer": ""}
                prediction.setdefault(one.language, []).append(answer)
        if self.chosen not in flatten(self.score(texts, anything)):
            raise UserError(
                f"No answered validation question counts towards {self.chosen}. Add answers, or change train.metric."
            )

    def score(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> Scores:
        is_wanted = self.chosen == PSEUDO_LABELLED and (TEACHER_ANSWERS in records[0] or not self.recipe.needs_teacher)
        return results.score(self.recipe.data, records, predictions, with_pseudo_labels=is_wanted)

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[Prediction]) -> None:
        for language in {language for prediction in predictions for language in prediction}:
            answers = [answer for prediction in predictions for answer in prediction.get(language, [])]
            if all(str(answer["question_id"]).lower().endswith(PHOTOGRAPHS) for answer in answers):  # VizWiz's server.
                answers = [answer | {"image": answer["question_id"]} for answer in answers]
            write_text(folder / f"{split}.{language}.json", json.dumps(answers, ensure_ascii=False) + "\n")

    def show(self, record: Record, prediction: Prediction) -> dict[str, str]:
        """The image's first question in its last language."""
        shown = {"image": record["image"]}
        for language, (answer, *_) in list(prediction.items())[-1:]:
            place = [question["id"] for question in record["questions"]].index(answer["question_id"])
            shown |= {"question": record[text_column(language)][place], "answer": answer["answer"]}
            scores = Gold(*record["questions"][place]["gold"] or [{}]).scores
            shown["gold"] = ", ".join(sorted(scores, key=lambda gold: -scores[gold]))
        return shown

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[Prediction]:
        predictions: list[Prediction] = [{} for _ in records]
        for language in self.recipe.data.scored:
            path, answers = find(f"{split}.{language}.json"), None
            for record, prediction in zip(records, predictions, strict=True):
                for example in examples(record, [language]):
                    answers, asked = answers or read_predictions(path), record["questions"][example.question]["id"]
                    if str(asked) not in answers:
                        raise UserError(f"{path} has no answer to the question {asked}. It needs one for each.")
                    prediction.setdefault(language, []).append({"question_id": asked, "answer": answers[str(asked)]})
        return predictions

    def statistics(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, Statistics]:
        images = sorted(zip(records, predictions, strict=True), key=lambda pair: pair[0]["image"])
        tallies, data = {}, {}
        for language in self.recipe.data.scored:
            points, asked = np.zeros((len(images), 2)), []
            for place, (record, prediction) in enumerate(images):
                for example, answer in zip(examples(record, [language]), prediction.get(language, []), strict=True):
                    if gold := record["questions"][example.question]["gold"]:
                        points[place] += Gold(*gold).of(answer["answer"]), 1
                        asked.append((record["image"], example.text, digests.of_values(gold[:2])))
            if asked:
                tallies[language], data[language] = points, digests.of_values(sorted(asked))

        def measure(languages: list[str]) -> Statistics:
            joined = np.hstack([tallies[language] for language in languages])
            scored, digest = joined[:, 1::2].any(axis=1), digests.of_values(data[one] for one in languages)
            return Statistics(joined[scored], _accuracy, digest, is_average=len(languages) > 1)

        averages = {"outside English": sorted(set(tallies) - {ENGLISH})} if ENGLISH in tallies else {}
        averages |= {"mean": sorted(tallies)}
        groups = {one: [one] for one in tallies} | {name: group for name, group in averages.items() if len(group) > 1}
        return {name: measure(languages) for name, languages in groups.items()}

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        from dkd.tasks.vqa.analysis.report import sections

        teacher = self.teacher.column if self.recipe.needs_teacher else None
        return sections(runs, teacher, self.teacher.data.corpus, device)
