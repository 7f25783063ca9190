"""Compares VQA students by a paired bootstrap over images, whose questions are not independent of each other."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dkd import digests, figures
from dkd.analyst import Analyst, Finding, Measure, Subject
from dkd.errors import UserError
from dkd.progress import log
from dkd.tables import Table
from dkd.task import Record
from dkd.tasks.vqa import alignment, attention, probes
from dkd.tasks.vqa.answerer import Answerer, Description, Prediction
from dkd.tasks.vqa.batch import examples
from dkd.tasks.vqa.corpus import Corpus
from dkd.tasks.vqa.metrics import Gold
from dkd.tasks.vqa.recipe import ENGLISH, VqaRecipe
from dkd.tasks.vqa.scoring import read_predictions
from dkd.tasks.vqa.teacher import TeacherPart


def _accuracy(sums: np.ndarray) -> float:
    """Of points and questions in each language. A language that a sample happens to lack is left out."""
    points, questions = sums.reshape(-1, 2).T
    return float(100 * np.mean(points[questions > 0] / questions[questions > 0]))


@dataclass
class VqaAnalyst(Analyst):
    method = "a paired bootstrap over images, with Student's t"

    recipe: VqaRecipe
    corpus: Corpus
    teacher: TeacherPart | None

    @property
    def _languages(self) -> list[str]:
        return [*self.recipe.data.languages, *self.recipe.data.zero_shot]

    def read_predictions(self, find: Callable[[str], Path], split: str, records: Sequence[Record]) -> list[Prediction]:
        predictions: list[Prediction] = [{} for _ in records]
        for language in self._languages:
            path, answers = find(f"{split}.{language}.json"), None
            for record, prediction in zip(records, predictions, strict=True):
                for example in examples(record, [language]):
                    answers, asked = answers or read_predictions(path), record["questions"][example.question]["id"]
                    if str(asked) not in answers:
                        raise UserError(f"{path} has no answer to the question {asked}. It needs one for each.")
                    prediction.setdefault(language, []).append({"question_id": asked, "answer": answers[str(asked)]})
        return predictions

    def measures(self, records: Sequence[Record], predictions: Sequence[Prediction]) -> dict[str, Measure]:
        images = sorted(zip(records, predictions, strict=True), key=lambda pair: pair[0]["image"])
        tallies, data = {}, {}
        for language in self._languages:
            points, asked = np.zeros((len(images), 2)), []
            for place, (record, prediction) in enumerate(images):
                for example, answer in zip(examples(record, [language]), prediction.get(language, []), strict=True):
                    if gold := record["questions"][example.question]["gold"]:
                        points[place] += Gold(*gold).of(answer["answer"]), 1
                        asked.append((record["image"], example.text, digests.of_values(gold[:2])))
            if asked:
                tallies[language], data[language] = points, digests.of_values(sorted(asked))

        def measure(languages: list[str]) -> Measure:
            joined = np.hstack([tallies[language] for language in languages])
            scored, digest = joined[:, 1::2].any(axis=1), digests.of_values(data[one] for one in languages)
            return Measure(joined[scored], _accuracy, digest, is_average=len(languages) > 1)

        averages = {"outside English": sorted(set(tallies) - {ENGLISH})} if ENGLISH in tallies else {}
        averages |= {"mean": sorted(tallies)}
        groups = {one: [one] for one in tallies} | {name: group for name, group in averages.items() if len(group) > 1}
        return {name: measure(languages) for name, languages in groups.items()}

    def findings(self, subjects: Sequence[Subject], device: torch.device) -> Iterator[Finding]:
        if scores := self._by_language(subjects):
            yield scores
        behaviours, places, drawn = {}, {}, None
        for subject in subjects:
            log.info(f"Asking {subject.name} partial and shuffled questions, and about wrong images.")
            (records, assets), answerer = subject.inputs(), Answerer.load(subject.model, device)
            behaviours[subject.name] = probes.behaviour(answerer, records)
            places[subject.name] = alignment.place_questions(answerer, records)
            if subject is subjects[0]:
                drawn = attention.finding(answerer, self.teacher, assets, records, self.corpus)
        yield from probes.findings(behaviours)
        yield from alignment.findings(places)
        yield from [drawn] if drawn else []

    def _by_language(self, subjects: Sequence[Subject]) -> Finding | None:
        scores = {subject.name: probes.accuracies(subject.records, subject.predictions) for subject in subjects}
        trained = {subject.name: Description.of(subject.model).languages for subject in subjects}
        if not (languages := list(dict.fromkeys(language for found in scores.values() for language in found))):
            return None
        groups = [one + "\n(zero-shot)" * all(one not in known for known in trained.values()) for one in languages]
        series: dict[str, Sequence[float | None]] = {n: list(map(s.get, languages)) for n, s in scores.items()}
        unseen = {name: ", ".join(one for one in scores[name] if one not in trained[name]) for name in scores}
        table = Table(
            ["run", *languages, "zero-shot"], [[name, *series[name], unseen[name] or None] for name in scores]
        )
        text = "A zero-shot language is scored and not trained on. The recipe lists them in data.zero_shot."
        return Finding(
            "languages", "Languages", text, figures.bars(groups, series, "accuracy"), table.without_empty_columns()
        )
