"""Ranks a sweep's settings. Only validation scores are read, never those of a test set."""

from collections import Counter
from pathlib import Path
from statistics import stdev
from typing import Any, NamedTuple

from dkd.reporting.tables import NumericText, Table
from dkd.sweeps.record import BEST, Setting, SweepRecord, format_value
from dkd.sweeps.space import ARM


class _Merit(NamedTuple):
    """The sort key of a setting. Greater is better, and an earlier field outweighs all later ones."""

    all_seeds_finished: bool
    any_seed_finished: bool
    validations_reached: int
    """This orders the settings that have no finished trial, and is 0 for the others."""
    signed_score: float


def rank_settings(record: SweepRecord) -> list[Setting]:
    """Returns the settings that have trials, best first.

    A setting whose seeds all finished comes before one with only some finished, and that before one that was stopped.
    """
    settings = [setting for setting in record.settings if setting.trials]
    return sorted(settings, key=lambda setting: _merit(setting, record.sign), reverse=True)


def _merit(setting: Setting, sign: int) -> _Merit:
    validations = max(len(trial.scores) for trial in setting.trials)
    return _Merit(
        all_seeds_finished=len(setting.finished) == len(setting.trials),
        any_seed_finished=bool(setting.finished),
        validations_reached=0 if setting.finished else validations,
        signed_score=sign * (setting.score or 0),
    )


def sweep_results(record: SweepRecord, folder: Path) -> dict[str, Any]:
    """Returns the content of a sweep's `results.json`."""
    ranking = []
    for setting in rank_settings(record):
        final_scores = [trial.scores[-1] for trial in setting.finished] if len(setting.finished) > 1 else []
        trials = [trial.model_dump() | {"run": str(trial.folder(folder).path)} for trial in setting.trials]
        ranking.append(
            {
                "setting": setting.number,
                "values": setting.values,
                "score": setting.score,
                "spread": stdev(final_scores) if final_scores else None,
                "trials": trials,
            }
        )

    has_best = record.is_finished and any(setting.finished for setting in record.settings)
    return {"metric": record.metric, "best": str(folder / BEST) if has_best else None, "ranking": ranking}


def ranking_table(results: dict[str, Any]) -> Table:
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
