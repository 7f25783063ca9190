"""Scores groups of runs, and tests each group's difference from the first with a paired bootstrap."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.review.runs import Run, group_seeds
from dkd.review.teacher import score_split
from dkd.sdk.bootstrap import RESAMPLES, bootstrap_scores
from dkd.sdk.metrics import MetricsSpec, Statistics

Comparison = dict[str, Any]
"""What `dkd compare --json` prints.

- `baseline`: the name of the first system that has scores.
- `test` and `resamples`: the name of the significance test, and its number of bootstrap samples.
- `splits`: for each split, its `split_examples`, how many `examples` of those are scored, and the `reference` that
  they are scored against, which is `gold` or `teacher`. `teacher` names the teacher if its predictions were used.
- `systems`: an entry for each group of runs that differ only in their seeds, with its `name`, `kind`, `runs` and
  `seeds`, and a score in `scores[split][metric]`. Its `costs` are its first model's `parameters`, `bytes`,
  `examples_per_second` and `runtime`, and what it was `timed_on`. Whatever is unknown is None.

A score has the `values` of the group's runs, their `mean` and their `sd`. A score that was tested against the
baseline's also has the `difference`, the ends `low` and `high` of the difference's 95% interval, and `p`.
"""


def compare(runs: Sequence[Run], splits: Sequence[str], by_name: bool = False) -> Comparison:
    """Compares runs on some splits, by default the first run's test sets. The first run's group is the baseline.

    With `by_name`, the folders NAME-seed1, NAME-seed2 and so on are one group even if their recipes differ.
    """
    groups = group_seeds(runs, by_name)
    metrics_spec = runs[0].task.metrics_spec
    scored_splits = {split: score_split(runs, split) for split in splits or runs[0].default_splits()}

    # A teacher has no scores where its predictions stand in for the gold answers, and then cannot be the baseline.
    scored_runs = {run for scored in scored_splits.values() for run in scored.statistics}
    baseline = next(name for name, group in groups.items() if group[0] in scored_runs)

    # The scores are nested by group, then by split, and then by metric.
    scores: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in groups}
    for split, scored in scored_splits.items():
        statistics_by_run = _comparable_statistics(scored.statistics, split)
        metrics = dict.fromkeys(metric for statistics in statistics_by_run.values() for metric in statistics)
        for metric in metrics:
            statistics_by_group = {}
            for name, group in groups.items():
                if all(metric in statistics_by_run.get(run, {}) for run in group):
                    statistics_by_group[name] = [statistics_by_run[run][metric] for run in group]
            for name, score in _score_groups(metrics_spec, statistics_by_group, baseline).items():
                scores[name].setdefault(split, {})[metric] = score

    systems = [
        {
            "name": name,
            "kind": group[0].kind,
            "runs": [str(run.path) for run in group],
            "seeds": [run.seed for run in group],
            "scores": scores[name],
            "costs": group[0].costs(),
        }
        for name, group in groups.items()
    ]
    return {
        "baseline": baseline,
        "test": metrics_spec.test_name,
        "resamples": RESAMPLES,
        "splits": {split: scored.description() for split, scored in scored_splits.items()},
        "systems": systems,
    }


def _comparable_statistics(
    statistics_by_run: Mapping[Run, dict[str, Statistics]], split: str
) -> dict[Run, dict[str, Statistics]]:
    """Returns each run's statistics on a split, by metric, after checking that they are of the same data.

    Two kinds of metric are left out with a warning: an average over languages that differ between the runs, and one
    that is measured against teachers that differ.
    """
    for run, run_statistics in statistics_by_run.items():
        if not run_statistics:
            raise UserError(f"{run.path} has no scores on {split}, which has no answers. Choose another --split.")
    statistics_by_run = _without_unpaired_scores_of_models(statistics_by_run, split)

    first_run_by_metric: dict[str, Run] = {}
    statistics_by_metric: dict[str, list[Statistics]] = {}
    excluded_metrics = set()
    for run, run_statistics in statistics_by_run.items():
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
    if len(statistics_by_run) > 1 and not shares_a_metric:
        raise UserError(f"The runs were scored on different data: no two have the same language in {split}.")

    for metric in sorted(excluded_metrics):
        log.warning(f"{split} {metric} is left out, because the runs were scored on different languages.")
    for metric, metric_statistics in statistics_by_metric.items():
        if not _have_same_teacher(metric_statistics):
            log.warning(f"{split} {metric} is left out, because the runs measure it against different teachers.")
            excluded_metrics.add(metric)

    return {run: _without(statistics, excluded_metrics) for run, statistics in statistics_by_run.items()}


def _without_unpaired_scores_of_models(
    statistics_by_run: Mapping[Run, dict[str, Statistics]], split: str
) -> dict[Run, dict[str, Statistics]]:
    """Leaves out those scores of a teacher or an outside model that are of other data than the runs' scores.

    A perplexity over another tokenizer's tokens is one. A model that would have no score left keeps them all, so that
    it is refused for its different data.
    """
    first_run = next((run for run in statistics_by_run if run.kind == "run"), next(iter(statistics_by_run)))
    data_by_metric = {metric: statistics.data for metric, statistics in statistics_by_run[first_run].items()}

    kept = dict(statistics_by_run)
    for run, run_statistics in statistics_by_run.items():
        shared_metrics = run_statistics.keys() & data_by_metric.keys()
        unpaired = {metric for metric in shared_metrics if run_statistics[metric].data != data_by_metric[metric]}
        if run.kind in ("model", "teacher") and unpaired < shared_metrics:
            kept[run] = _without(run_statistics, unpaired)
            for metric in sorted(unpaired):
                log.warning(
                    f"{split} {metric} is left out for {run.name}, because it is not over the same tokens or "
                    f"examples as that of {first_run.name}."
                )
    return kept


def _without(statistics_by_metric: Mapping[str, Statistics], metrics: set[str]) -> dict[str, Statistics]:
    return {metric: statistics for metric, statistics in statistics_by_metric.items() if metric not in metrics}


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
