"""A report on VQA students: their languages, their behaviour, their alignment and their attention."""

from collections.abc import Iterator, Sequence

import torch

from dkd.reporting import figures
from dkd.reporting.progress import log
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Table
from dkd.sdk.metrics import AnalyzedRun
from dkd.tasks.vqa.analysis import alignment, attention, probes
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.models.predictor import Description, VqaPredictor
from dkd.tasks.vqa.teachers.column import TeacherColumn


def sections(
    runs: Sequence[AnalyzedRun], teacher: TeacherColumn | None, corpus: Corpus, device: torch.device
) -> Iterator[ReportSection]:
    if scores := _by_language(runs):
        yield scores
    behaviours, places, drawn = {}, {}, None
    for run in runs:
        log.info(f"Asking {run.name} partial and shuffled questions, and about wrong images.")
        (records, assets), predictor = run.inputs(), VqaPredictor.load(run.model, device)
        behaviours[run.name] = probes.behaviour(predictor, records)
        places[run.name] = alignment.place_questions(predictor, records)
        if run is runs[0]:
            drawn = attention.section(predictor, teacher, assets, records, corpus)
    yield from probes.sections(behaviours)
    yield from alignment.sections(places)
    yield from [drawn] if drawn else []


def _by_language(runs: Sequence[AnalyzedRun]) -> ReportSection | None:
    scores = {run.name: probes.accuracies(run.records, run.predictions) for run in runs}
    trained = {run.name: Description.of(run.model).languages for run in runs}
    if not (languages := list(dict.fromkeys(language for found in scores.values() for language in found))):
        return None
    groups = [one if any(one in known for known in trained.values()) else f"{one}\n(zero-shot)" for one in languages]
    series: dict[str, Sequence[float | None]] = {n: list(map(s.get, languages)) for n, s in scores.items()}
    unseen = {name: ", ".join(one for one in scores[name] if one not in trained[name]) for name in scores}
    table = Table(["run", *languages, "zero-shot"], [[name, *series[name], unseen[name] or None] for name in scores])
    text = "A zero-shot language is scored and not trained on. The recipe lists them in data.zero_shot."
    figure = figures.bars(groups, series, "accuracy")
    return ReportSection("languages", "Languages", text, figure, table.without_empty_columns())
