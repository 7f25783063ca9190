"""The sections of a report on runs: how they stand against their teacher, their curves, and what their task finds."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

import torch

from dkd.distributed.devices import local_device
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Table
from dkd.review import curves, score_tables, verdict_report
from dkd.review.comparison import compare
from dkd.review.disagreements import disagreements_section
from dkd.review.runs import Run, name_groups
from dkd.review.teacher import Teacher
from dkd.runs.verdict import Verdict
from dkd.runs.verdict_display import small_split_scores
from dkd.sdk.data import Record
from dkd.sdk.metrics import AnalyzedRun
from dkd.sdk.models.exports import MODEL
from dkd.sdk.teacher import Assets
from dkd.training.rescoring import find_training_cache, open_split


def sections(runs: Sequence[Run], split: str, limit: int) -> Iterator[ReportSection]:
    """Yields the sections of a report on one split. A task may predict again for the split's first `limit` records."""
    # Each run is made a group of its own, only so that it gets a distinct name.
    runs_by_name = {name: group[0] for name, group in name_groups([[run] for run in runs]).items()}
    device = local_device()

    verdicts = {name: Verdict.of(run.folder.results()) for name, run in runs_by_name.items()}
    yield from verdict_report.sections(verdicts)
    disagreements = disagreements_section(runs[0], split)
    if disagreements:
        yield disagreements

    # A split without answers has scores only if the teacher's predictions stand in for them.
    teacher = Teacher("teacher", runs[0].folder, runs[0].task)
    if teacher.gives_the_answers(split) or runs[0].statistics(split):
        yield from _score_sections(runs, split, verdicts)
    yield from curves.sections(runs_by_name)

    analyzed_runs = []
    for name, run in runs_by_name.items():
        records, predictions = run.records_and_predictions(split)
        read_inputs = partial(_read_inputs, run, split, limit, device)
        analyzed_runs.append(AnalyzedRun(name, run.folder.path / MODEL, records, predictions, read_inputs))
    yield from runs[0].task.metrics_spec.report(analyzed_runs, device)


def _score_sections(runs: Sequence[Run], split: str, verdicts: dict[str, Verdict | None]) -> Iterator[ReportSection]:
    """Yields the runs' scores on a split, and the tests of their differences from the first."""
    comparison = compare(runs, [split])
    table = score_tables.scores_table(comparison)
    caption = score_tables.caption(comparison)

    counts_by_run = {name: small_split_scores(verdict, split) or {} for name, verdict in verdicts.items()}
    if all(counts_by_run.values()):
        score_names = list(dict.fromkeys(name for counts in counts_by_run.values() for name in counts))
        rows = [[run_name, *map(counts.get, score_names)] for run_name, counts in counts_by_run.items()]
        table = Table(["run", *score_names], rows)
        caption = f"Scores on {split}."
    yield ReportSection("scores", "Scores", caption, table=table)

    differences = score_tables.differences_table(comparison)
    if differences.rows:
        yield ReportSection("tests", f"Differences from {comparison['baseline']}", "", table=differences)


def _read_inputs(run: Run, split: str, limit: int, device: torch.device) -> tuple[list[Record], Assets | None]:
    """Returns a split's first records with their arrays, and the assets of the run's cache if that is still there."""
    cache = find_training_cache(run.task, run.folder)
    # The 0 and the 1 ask for every chunk, from the first on.
    chunks = open_split(run.task, split, cache, device).chunks(run.task.student_spec.eval_batch_size, 0, 1)
    records = list(islice(chain.from_iterable(chunks), limit))
    return records, cache.assets if cache else None
