"""Scores a file of predictions, from dkd or from anywhere else."""

from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.progress import counted, log
from dkd.tasks.vqa.metrics import accuracy
from dkd.tasks.vqa.questions import by_id, read_questions


def read_predictions(path: Path) -> dict[str, str]:
    """The answer to each question, by its id."""
    answers = {}
    for key, prediction in by_id(read_questions(path)).items():
        if prediction.gold is None or len(prediction.gold.scores) != 1:
            raise UserError(f"{prediction.place} should have one `answer`. Give the predictions first.")
        answers[key] = next(iter(prediction.gold.scores))
    return answers


def score_file(predictions: Path, annotations: Path, *, partial: bool) -> dict[str, Any]:
    """Unless `partial`, every annotated question needs a prediction."""
    truth, answered = by_id(read_questions(annotations)), []
    for key, answer in read_predictions(predictions).items():
        if key not in truth:
            raise UserError(f"{predictions}: the id {key} is not in {annotations}. Check that they are one split.")
        if (gold := truth[key].gold) is None:
            raise UserError(f"{truth[key].place} has no answers. Give the file of annotations.")
        answered.append((gold, truth.pop(key).answer_type, answer))
    if truth:
        lacking = f"{predictions} has no answer to {counted(len(truth), 'questions')}, such as {next(iter(truth))}"
        if not partial:
            raise UserError(f"{lacking}. Add --partial to score the others alone.")
        log.warning(f"{lacking}. They are left out.")
    return accuracy(answered)
