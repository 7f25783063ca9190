"""Ranks a sweep's settings. Only validation scores are read, never those of a test set."""

from collections import Counter
from pathlib import Path
from statistics import stdev
from typing import Any, NamedTuple

from dkd.reporting.tables import NumericText, Table
from dkd.sweeps.record import BEST, Setting, SweepRecord, format_value
from dkd.sweeps.space import ARM

SweepResults = dict[str, Any]
"""The content of a sweep's `results.json`, which has these keys:

- `metric`: the validation score that ranks the settings.
- `best`: the path of `best.yaml`, or None if the sweep is unfinished or no trial finished.
- `ranking`: an entry for each setting, best first. It has the number of the `setting`, its `values` and `score`, the
  `spread` (standard deviation) over its seeds, and its `trials`. Each has a `Trial`'s fields, and its folder as `run`.
"""


class _Merit(NamedTuple):
    """The sort key of a setting. Greater is better, and an earlier field outweighs all later ones."""

    all_seeds_finished: bool
    any_seed_finished: bool
    validations_reached: int
    """This orders the settings that have no finished trial, and is 0 for the others."""
    signed_score: float


def rank_settings(record: SweepRecord) -> list[Setting]:
    """Returns the settings that have trials, best first.

    First come the settings whose seeds all finished, then those with some seeds finished, and last those with none.
    """
    settings = [setting for setting in record.settings if setting.trials]
    return sorted(settings, key=lambda setting: _merit(setting, record.sign), reverse=True)


def _merit(setting: Setting, sign: int) -> _Merit:
    validations = max(len(trial.scores) for trial in setting.trials)
    return _Merit(
        all_seeds_finished=len(setting.finished_trials) == len(setting.trials),
        any_seed_finished=bool(setting.finished_trials),
        validations_reached=0 if setting.finished_trials else validations,
        signed_score=sign * (setting.score or 0),
    )


def sweep_results(record: SweepRecord, folder: Path) -> SweepResults:
    """Returns the content of a sweep's `results.json`."""
    ranking = []
    for setting in rank_settings(record):
        finished_trials = setting.finished_trials
        spread = stdev(trial.best_score for trial in finished_trials) if len(finished_trials) > 1 else None
        trials = [trial.model_dump() | {"run": str(trial.folder(folder).path)} for trial in setting.trials]
        ranking.append(
            {
                "setting": setting.number,
                "values": setting.values,
                "score": setting.score,
                "spread": spread,
                "trials": trials,
            }
        )

    has_best = record.is_finished and any(setting.finished_trials for setting in record.settings)
    return {"metric": record.metric, "best": str(folder / BEST) if has_best else None, "ranking": ranking}


def ranking_table(results: SweepResults) -> Table:
    """Returns the ranking in `sweep_results` as a table, with a column for each key that the sweep varies."""
    ranking = results["ranking"]
    keys = list(dict.fromkeys(key for entry in ranking for key in entry["values"]))
    keys.sort(key=lambda key: key != ARM)  # The arm comes first, and the other keys keep their order.

    rows = []
    for rank, entry in enumerate(ranking, start=1):
        trials = entry["trials"]
        values = [_value_cell(entry["values"].get(key, "the recipe")) for key in keys]
        rows.append([rank, trials[0]["name"], *values, entry["score"], entry["spread"], _describe_outcomes(trials)])

    header = ["rank", "trial", *keys, f"validation {results['metric']}", "sd", "outcome"]
    return Table(header, rows).without_empty_columns()


def _value_cell(value: Any) -> str:
    """Returns a value as a table's cell. A number is aligned as one, but keeps all its digits."""
    text = format_value(value)
    return NumericText(text) if type(value) in (int, float) else text


def _describe_outcomes(trials: list[dict[str, Any]]) -> str:
    """Says how a setting's trials ended, as in "2 finished, 1 failed"."""
    outcomes = []
    for trial in trials:
        if trial["status"] == "stopped":
            outcomes.append(f"stopped after validation {len(trial['scores'])}")
        else:
            outcomes.append(trial["status"])

    if len(outcomes) == 1:
        return outcomes[0]
    return ", ".join(f"{count} {outcome}" for outcome, count in Counter(outcomes).items())
