"""Scores groups of runs, and tests each group's difference from the first on the same resampled data."""

from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.review.runs import Run, by_seed
from dkd.sdk.metrics import MetricsSpec, Statistics

RESAMPLES, _SEED = 1000, 12345  # sacreBLEU's, so that the samples are the same as its own.


def compare(runs: Sequence[Run], splits: Sequence[str], by_name: bool = False) -> dict[str, Any]:
    groups, first = by_seed(runs, by_name), runs[0]
    splits = splits or first.task.data_spec.splits.tests or [first.task.data_spec.splits.validation]
    scores: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in groups}
    for split in dict.fromkeys(splits):
        measured = dict(zip(map(id, runs), shared_measures(runs, split), strict=True))
        for column in dict.fromkeys(name for measures in measured.values() for name in measures):
            each = {name: [measured[id(run)].get(column) for run in group] for name, group in groups.items()}
            found = {name: list(filter(None, measures)) for name, measures in each.items() if all(measures)}
            for name, cell in _column(first.task.metrics_spec, found, baseline=next(iter(groups))):
                scores[name].setdefault(split, {})[column] = cell
    systems = [
        {"name": name, "runs": [str(run.path) for run in group], "seeds": [run.seed for run in group]}
        | {"scores": scores[name]}
        for name, group in groups.items()
    ]
    test = first.task.metrics_spec.test_name
    return {"baseline": systems[0]["name"], "test": test, "resamples": RESAMPLES, "systems": systems}


def shared_measures(runs: Sequence[Run], split: str) -> list[dict[str, Statistics]]:
    """Each run's, once they are known to be of the same data. An average of different languages is left out."""
    measured, earliest, unlike = [run.measures(split) for run in runs], dict[str, tuple[Run, Statistics]](), set[str]()
    for run, measures in zip(runs, measured, strict=True):
        if not measures:
            raise UserError(f"{run.path} has no scores on {split}, which has no answers. Choose another --split.")
        for name, measure in measures.items():
            other, theirs = earliest.setdefault(name, (run, measure))
            if measure.data != theirs.data and measure.is_average:
                unlike.add(name)
            elif measure.data != theirs.data:
                raise UserError(
                    f"{other.path} and {run.path} were scored on different data: {split} ({name}) is not "
                    "the same in both. Compare runs that have the same test files."
                )
    if len(runs) > 1 and len(earliest) == sum(map(len, measured)):
        raise UserError(f"The runs were scored on different data: no two have the same language in {split}.")
    for name in sorted(unlike):
        log.warning(f"{split} {name} is left out, because the runs were scored on different languages.")
    for name in earliest:
        if not _have_one_teacher([measures[name] for measures in measured if name in measures]):
            log.warning(f"{split} {name} is left out, because the runs measure it against different teachers.")
            unlike.add(name)
    return [{name: measure for name, measure in measures.items() if name not in unlike} for measures in measured]


def _have_one_teacher(measures: Sequence[Statistics]) -> bool:
    """By its content, or by its name where a run of an earlier release knows only that."""
    teachers = [measure.teacher for measure in measures if measure.teacher]
    if all(teacher.digest for teacher in teachers):
        return len({teacher.digest for teacher in teachers}) <= 1
    return len({teacher.name for teacher in teachers}) == 1


def _column(metrics: MetricsSpec, groups: dict[str, list[Statistics]], baseline: str) -> Iterator[tuple[str, Any]]:
    is_tested = baseline in groups and len(groups) > 1
    samples = {name: resampled(measures) for name, measures in groups.items()} if is_tested else {}
    for name, measures in groups.items():
        values = [measure.value for measure in measures]
        spread = stdev(values) if len(values) > 1 else None
        cell: dict[str, Any] = {"mean": fmean(values), "sd": spread, "values": values}
        if is_tested and name != baseline:
            difference = cell["mean"] - fmean(measure.value for measure in groups[baseline])
            significance = metrics.significance(difference, samples[name] - samples[baseline], len(measures[0].rows))
            cell["difference"] = difference
            cell |= {key: value for key, value in significance._asdict().items() if value is not None}
        yield name, cell


def resampled(measures: Sequence[Statistics]) -> np.ndarray:
    """The seeds' mean score in each bootstrap sample. Every call draws the same samples, which pairs them."""
    random, units, scores = np.random.default_rng(_SEED), len(measures[0].rows), []
    for _ in range(RESAMPLES):
        drawn = random.choice(units, units)
        scores.append(fmean(measure.reduce(measure.rows[drawn]) for measure in measures))
    return np.array(scores)
