"""The metrics spec of the VQA task: a student's scores, its files of predictions, and its report."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dkd.api import (
    AnalyzedRun,
    Disagreement,
    MetricsSpec,
    ReportSection,
    Statistics,
    TableScore,
    UserError,
    write_text_atomically,
)
from dkd.images.features import REGION_ARRAYS
from dkd.images.names import PHOTOGRAPH_SUFFIXES
from dkd.tasks.vqa.data.batch import examples_of
from dkd.tasks.vqa.data.columns import TEACHER_ANSWERS, text_column
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import stored_gold
from dkd.tasks.vqa.metrics.against_teacher import find_disagreements, with_teacher_as_gold
from dkd.tasks.vqa.metrics.predictions import Prediction, build_prediction
from dkd.tasks.vqa.metrics.results import answerable_languages, score_split
from dkd.tasks.vqa.metrics.scoring import read_predictions
from dkd.tasks.vqa.metrics.tallies import LanguageTally, accuracy_statistics, tally_languages
from dkd.tasks.vqa.recipe import ENGLISH, PSEUDO_LABELLED, VqaRecipe
from dkd.tasks.vqa.teachers.spec import VqaTeacher


@dataclass
class VqaMetrics(MetricsSpec):
    """Scores a student by the official VQA accuracy, in each language.

    Runs are compared by a bootstrap over images, since the questions about one image are not independent.
    """

    test_name = "a paired bootstrap over images, with Student's t"

    recipe: VqaRecipe
    teacher: VqaTeacher

    def higher_is_better(self) -> Mapping[str, bool]:
        higher_is_better = dict.fromkeys(self.recipe.data.score_names(), True)
        if self.recipe.train.metric == PSEUDO_LABELLED:
            higher_is_better[PSEUDO_LABELLED] = True
        return higher_is_better

    def check(self, records: Iterable[ImageRecord] | None = None) -> None:
        """Refuses validation records that cannot give the score that picks a checkpoint, by scoring blank answers."""
        if records is None:
            return

        records_without_arrays = []
        blank_predictions = []
        for record in records:
            records_without_arrays.append({key: value for key, value in record.items() if key not in REGION_ARRAYS})
            image_examples = examples_of(record, self.recipe.data.scored)
            blank_predictions.append(build_prediction(record, image_examples, [""] * len(image_examples)))

        scores = self.score(records_without_arrays, blank_predictions)
        language_score_names = [f"by_language.{language}.accuracy" for language in scores.pop("by_language")]
        if self.chosen not in [*scores, *language_score_names]:
            raise UserError(
                f"No answered validation question counts towards {self.chosen}. Add answers, or change train.metric."
            )

    def score(self, records: Sequence[ImageRecord], predictions: Sequence[Prediction]) -> dict[str, Any]:
        """Scores a split. The score with pseudo-labels is added only if it picks the checkpoint and can be had."""
        with_pseudo_labels = False
        if self.chosen == PSEUDO_LABELLED:
            # Records from the corpus have no teacher's answers. A baseline has no teacher, and is scored on gold alone.
            with_pseudo_labels = TEACHER_ANSWERS in records[0] or not self.recipe.needs_teacher
        return score_split(self.recipe.data, records, predictions, with_pseudo_labels=with_pseudo_labels)

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[Prediction]) -> None:
        """Writes a file for each language, in the form that the VQA evaluation server takes.

        A model that answered in English alone, as a teacher does, gets an empty list in every other language.
        """
        answers_by_language: dict[str, list[dict[str, Any]]] = {}
        for prediction in predictions:
            for language, answers in prediction.items():
                answers_by_language.setdefault(language, []).extend(answers)
        if list(answers_by_language) == [ENGLISH]:
            answers_by_language = {language: [] for language in self.recipe.data.scored} | answers_by_language

        for language, answers in answers_by_language.items():
            # VizWiz's questions are known by their photographs' names, and its server wants those as `image`.
            if all(str(answer["question_id"]).lower().endswith(PHOTOGRAPH_SUFFIXES) for answer in answers):
                answers = [answer | {"image": answer["question_id"]} for answer in answers]
            write_text_atomically(folder / f"{split}.{language}.json", json.dumps(answers, ensure_ascii=False) + "\n")

    def read_predictions(
        self, find: Callable[[str], Path], split: str, records: Sequence[ImageRecord]
    ) -> list[Prediction]:
        """Reads the files that `write_predictions` wrote, and returns a prediction for each record.

        `find` returns the path of the file with a given name. A file that lacks a question's answer is refused.
        """
        data = self.recipe.data
        predictions: list[Prediction] = [{} for _ in records]
        for language in data.scored:
            path = find(f"{split}.{language}.json")
            examples_by_image = [examples_of(record, [language]) for record in records]
            if not any(examples_by_image):  # A language with no question in this split needs no file.
                continue
            if language != ENGLISH and path.is_file() and path.read_bytes().strip() == b"[]":
                continue

            answers = read_predictions(path)
            for record, image_examples, prediction in zip(records, examples_by_image, predictions, strict=True):
                question_ids = [str(record["questions"][example.question_index]["id"]) for example in image_examples]
                for question_id in question_ids:
                    if question_id not in answers:
                        raise UserError(f"{path} has no answer to the question {question_id}. It needs one for each.")
                image_answers = [answers[question_id] for question_id in question_ids]
                prediction.update(build_prediction(record, image_examples, image_answers))

        if ENGLISH not in data.scored:
            _add_english_answers(find(f"{split}.{ENGLISH}.json"), records, predictions)
        return predictions

    def show(self, record: ImageRecord, prediction: Prediction) -> dict[str, str]:
        """Returns the image's first question in its last language, with the student's and the gold answers."""
        if not prediction:
            return {"image": record["image"]}

        language = list(prediction)[-1]
        predicted = prediction[language][0]
        index = [question["id"] for question in record["questions"]].index(predicted["question_id"])
        gold = stored_gold(record["questions"][index])
        return {
            "image": record["image"],
            "question": record[text_column(language)][index],
            "answer": predicted["answer"],
            "gold": gold.text() if gold else "",
        }

    def disagreements(
        self,
        records: Sequence[ImageRecord],
        predictions: Sequence[Prediction],
        teacher_predictions: Sequence[Prediction],
    ) -> list[Disagreement]:
        """Returns each question, in each language, whose answer is not the teacher's to the English question."""
        disagreements = []
        for record, prediction, teacher_prediction in zip(records, predictions, teacher_predictions, strict=True):
            disagreements += find_disagreements(record, prediction, teacher_prediction)
        return disagreements

    def statistics(self, records: Sequence[ImageRecord], predictions: Sequence[Prediction]) -> dict[str, Statistics]:
        """Returns the accuracy in each language, and its averages, with a row for each image."""
        tallies = tally_languages(records, predictions, answerable_languages(self.recipe.data))
        statistics = {language: accuracy_statistics([tally]) for language, tally in tallies.items()}
        other_languages = sorted(tallies.keys() - {ENGLISH})
        if ENGLISH in tallies and len(other_languages) > 1:
            statistics["outside English"] = accuracy_statistics([tallies[language] for language in other_languages])
        if len(tallies) > 1:
            statistics["mean"] = accuracy_statistics([tallies[language] for language in sorted(tallies)])
        return statistics

    def table_scores(self, records: Sequence[ImageRecord], predictions: Sequence[Prediction]) -> dict[str, TableScore]:
        """Returns the accuracy in English, and that over all the questions in other languages.

        A teacher has only the first, so the summary compares the two models on the very same questions.
        """
        data = self.recipe.data
        tallies = tally_languages(records, predictions, answerable_languages(data))

        scores = {}
        if ENGLISH in tallies:
            name = "accuracy" if data.scored == [ENGLISH] else "English accuracy"
            scores[name] = tallies.pop(ENGLISH).table_score()
        if tallies:
            where = next(iter(tallies)) if len(tallies) == 1 else f"{len(tallies)} other languages"
            scores[f"accuracy in {where}"] = LanguageTally.pooled(list(tallies.values())).table_score()
        return scores

    def count_examples(self, records: Sequence[ImageRecord]) -> int:
        """Counts each question once, in however many languages it is asked."""
        return sum(len(record["questions"]) for record in records)

    def teacher_references(
        self, records: Sequence[ImageRecord], teacher_predictions: Sequence[Prediction]
    ) -> list[ImageRecord] | None:
        for record in records:
            if any(question["gold"] for question in record["questions"]):
                return None
        return [with_teacher_as_gold(*pair) for pair in zip(records, teacher_predictions, strict=True)]

    def report(self, runs: Sequence[AnalyzedRun], device: torch.device) -> Iterator[ReportSection]:
        from dkd.tasks.vqa.analysis.report import report_sections

        teacher_column = self.teacher.column if self.recipe.needs_teacher else None
        return report_sections(runs, teacher_column, self.teacher.data.corpus, device)


def _add_english_answers(path: Path, records: Sequence[ImageRecord], predictions: Sequence[Prediction]) -> None:
    """Adds a teacher's answers, if `path` has any, to predictions whose records have no English texts."""
    if not path.is_file():
        return
    answers = read_predictions(path)
    for record, prediction in zip(records, predictions, strict=True):
        for question in record["questions"]:
            if str(question["id"]) in answers:
                answer = {"question_id": question["id"], "answer": answers[str(question["id"])]}
                prediction.setdefault(ENGLISH, []).append(answer)
