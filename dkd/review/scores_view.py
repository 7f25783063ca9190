"""Saves the view of MLflow's table of runs that `dkd ui` opens on. MLflow's own view shows no metric.

MLflow keeps a saved view as JSON in a tag of the experiment, and an address names it by `viewStateShareKey`.
"""

import json
import time
from collections.abc import Sequence
from typing import Any

from dkd.runs.metrics_file import VALIDATION_PREFIX
from dkd.tracking.store import Store
from dkd.tracking.verdicts import HEADLINE_TAG, SPEEDUP, SUMMARY_TAG

VIEW_KEY = "dkd-scores"
_VIEW_TAG = f"mlflow.sharedViewState.{VIEW_KEY}"
_LATEST_RUNS = 100
"""The columns suit this many of the latest runs, which are those that MLflow's first page has."""
_MAX_SCORE_COLUMNS = 8
_FURTHER_METRICS = (SPEEDUP, "student.examples")
_HEADER_PIXELS = 44
_PIXELS_PER_CHARACTER = 7
_MIN_PIXELS = 100


def save_scores_view(store: Store, experiment_id: str) -> None:
    """Saves a view with the scores that the experiment's latest runs have. It replaces only dkd's own view."""
    runs = store.client.search_runs([experiment_id], max_results=_LATEST_RUNS)
    widths = {f"metrics.`{key}`": _width_for(key) for key in _metrics_to_show(runs)}
    summaries = [run.data.tags[SUMMARY_TAG] for run in runs if SUMMARY_TAG in run.data.tags]
    if summaries:
        widths[f"tags.`{SUMMARY_TAG}`"] = _width_for(max(summaries, key=len))

    state = {"selectedColumns": list(widths), "columnOrder": list(widths), "columnWidths": widths}
    named_view = {"name": "Scores", "createdAt": round(1000 * time.time()), "state": json.dumps(state)}
    # Before MLflow gave its views names, it read the state from the top level.
    store.client.set_experiment_tag(experiment_id, _VIEW_TAG, json.dumps(state | named_view))


def _metrics_to_show(runs: Sequence[Any]) -> list[str]:
    keys_by_run = [_score_keys(run) for run in runs]
    all_keys = dict.fromkeys(key for keys in keys_by_run for key in keys)
    # Each run's first score is sure of a column before any run's second.
    leading_keys = [keys[0] for keys in keys_by_run if keys]
    kept_keys = list(dict.fromkeys([*leading_keys, *all_keys]))[:_MAX_SCORE_COLUMNS]

    scores = [key for key in all_keys if key in kept_keys]
    return scores + [key for key in _FURTHER_METRICS if any(key in run.data.metrics for run in runs)]


def _score_keys(run: Any) -> list[str]:
    """Returns the metrics that best say how a run did."""
    if HEADLINE_TAG in run.data.tags:
        return json.loads(run.data.tags[HEADLINE_TAG])

    # A run of an earlier release has only its final scores, a sweep its best, and an unfinished run its validations.
    for prefix in ("final.", "best_", VALIDATION_PREFIX):
        keys = [key for key in run.data.metrics if key.startswith(prefix)]
        if keys:
            fewest_dots = min(key.count(".") for key in keys)  # The parts of a score, as by language, have more.
            return sorted(key for key in keys if key.count(".") == fewest_dots)
    return []


def _width_for(text: str) -> int:
    return max(_MIN_PIXELS, _HEADER_PIXELS + _PIXELS_PER_CHARACTER * len(text))
