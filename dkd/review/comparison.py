"""Scores groups of runs, and tests each group's difference from the first with a paired bootstrap."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.review.runs import Run, group_seeds
from dkd.sdk.metrics import MetricsSpec, Statistics

# These values are sacreBLEU's, so that the bootstrap samples are the same as sacreBLEU draws.
RESAMPLES = 1000
_BOOTSTRAP_SEED = 12345

Comparison = dict[str, Any]
"""What `dkd compare --json` prints.

- `baseline`: the name of the first system.
- `test` and `resamples`: the name of the significance test, and its number of bootstrap samples.
- `systems`: an entry for each group of runs that differ only in their seeds, with its `name`, `runs` and `seeds`, and
  a score in `scores[split][metric]`.

A score has the `values` of the group's runs, their `mean` and their `sd`. A score that was tested against the
baseline's also has the `difference`, the ends `low` and `high` of the difference's 95% interval, and `p`.
"""


def compare(runs: Sequence[Run], splits: Sequence[str], by_name: bool = False) -> Comparison:
    """Compares runs on some splits, by default the first run's test sets. The first run's group is the baseline.

    With `by_name`, the folders NAME-seed1, NAME-seed2 and so on are one group even if their recipes differ.
    """
    groups = group_seeds(runs, by_name)
    baseline = next(iter(groups))
    metrics_spec = runs[0].task.metrics_spec

    # The scores are nested by group, then by split, and then by metric.
    scores: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in groups}
    for split in dict.fromkeys(splits or runs[0].default_splits()):
        statistics_by_run = dict(zip(runs, _comparable_statistics(runs, split), strict=True))
        metrics = dict.fromkeys(metric for statistics in statistics_by_run.values() for metric in statistics)
        for metric in metrics:
            statistics_by_group = {}
            for name, group in groups.items():
                if all(metric in statistics_by_run[run] for run in group):
                    statistics_by_group[name] = [statistics_by_run[run][metric] for run in group]
            for name, score in _score_groups(metrics_spec, statistics_by_group, baseline).items():
                scores[name].setdefault(split, {})[metric] = score

    systems = [
        {
            "name": name,
            "runs": [str(run.path) for run in group],
            "seeds": [run.seed for run in group],
            "scores": scores[name],
        }
        for name, group in groups.items()
    ]
    return {"baseline": baseline, "test": metrics_spec.test_name, "resamples": RESAMPLES, "systems": systems}


def _comparable_statistics(runs: Sequence[Run], split: str) -> list[dict[str, Statistics]]:
    """Returns each run's statistics on a split, by metric, after checking that they are of the same data.

    Two kinds of metric are left out with a warning: an average over languages that differ between the runs, and one
    that is measured against teachers that differ.
    """
    all_statistics = [run.statistics(split) for run in runs]

    first_run_by_metric: dict[str, Run] = {}
    statistics_by_metric: dict[str, list[Statistics]] = {}
    excluded_metrics = set()
    for run, run_statistics in zip(runs, all_statistics, strict=True):
        if not run_statistics:
            raise UserError(f"{run.path} has no scores on {split}, which has no answers. Choose another --split.")
        for metric, statistics in run_statistics.items():
            first_run_by_metric.setdefault(metric, run)
            statistics_by_metric.setdefault(metric, []).append(statistics)
            # `data` identifies what a score was measured on. It must equal the `data` of this metric's first run.
            if statistics.data == statistics_by_metric[metric][0].data:
                continue
            if not statistics.is_average:
                raise UserError(
                    f"{first_run_by_metric[metric].path} and {run.path} were scored on different data: "
                    f"{split} ({metric}) is not the same in both. Compare runs that have the same test files."
                )
            excluded_metrics.add(metric)

    shares_a_metric = any(len(statistics) > 1 for statistics in statistics_by_metric.values())
    if len(runs) > 1 and not shares_a_metric:
        raise UserError(f"The runs were scored on different data: no two have the same language in {split}.")

    for metric in sorted(excluded_metrics):
        log.warning(f"{split} {metric} is left out, because the runs were scored on different languages.")
    for metric, metric_statistics in statistics_by_metric.items():
        if not _have_same_teacher(metric_statistics):
            log.warning(f"{split} {metric} is left out, because the runs measure it against different teachers.")
            excluded_metrics.add(metric)

    return [
        {metric: statistics for metric, statistics in run_statistics.items() if metric not in excluded_metrics}
        for run_statistics in all_statistics
    ]


def _have_same_teacher(all_statistics: Sequence[Statistics]) -> bool:
    """Compares the scores' teachers by content, or by name if a run of an earlier release knows only that."""
    teachers = [statistics.teacher for statistics in all_statistics if statistics.teacher]
    if all(teacher.digest for teacher in teachers):
        return len({teacher.digest for teacher in teachers}) <= 1
    return len({teacher.name for teacher in teachers}) == 1


def _score_groups(
    metrics_spec: MetricsSpec, statistics_by_group: dict[str, list[Statistics]], baseline: str
) -> dict[str, dict[str, Any]]:
    """Returns each group's score on one metric, with its test against the baseline if the baseline has that metric.

    `statistics_by_group` has one `Statistics` for each seed of a group, and `baseline` is a group's name.
    """
    scores: dict[str, dict[str, Any]] = {}
    for name, seed_statistics in statistics_by_group.items():
        values = [statistics.value for statistics in seed_statistics]
        scores[name] = {"mean": fmean(values), "sd": stdev(values) if len(values) > 1 else None, "values": values}
    if baseline not in scores or len(scores) == 1:
        return scores

    baseline_samples = bootstrap_scores(statistics_by_group[baseline])
    for name, seed_statistics in statistics_by_group.items():
        if name == baseline:
            continue
        difference = scores[name]["mean"] - scores[baseline]["mean"]
        sampled_differences = bootstrap_scores(seed_statistics) - baseline_samples  # [RESAMPLES]
        num_units = len(seed_statistics[0].rows)
        # A unit is what the bootstrap resamples, such as a sentence, and has one row of statistics.
        significance = metrics_spec.significance(difference, sampled_differences, num_units)

        scores[name]["difference"] = difference
        scores[name] |= {key: value for key, value in significance._asdict().items() if value is not None}
    return scores


def bootstrap_scores(seed_statistics: Sequence[Statistics]) -> np.ndarray:
    """Returns the mean score of a group's seeds in each bootstrap sample, as [RESAMPLES].

    A sample draws units, such as sentences, with replacement. Each unit has one row of statistics. Every call draws the
    same samples, so the scores of two groups are paired.
    """
    rng = np.random.default_rng(_BOOTSTRAP_SEED)
    num_units = len(seed_statistics[0].rows)
    scores = []
    for _ in range(RESAMPLES):
        indices = rng.choice(num_units, num_units)
        scores.append(fmean(statistics.reduce(statistics.rows[indices]) for statistics in seed_statistics))
    return np.array(scores)
