"""A sweep's settings, best first. Only validation scores are read."""

from collections import Counter
from pathlib import Path
from statistics import stdev
from typing import Any

from dkd.reporting.tables import Figures, Table
from dkd.sweeps.record import BEST, Record, Setting, shown
from dkd.sweeps.space import ARM


def ranked(record: Record) -> list[Setting]:
    """A setting with every seed finished comes before one with some, and that before one that was stopped."""

    def merit(setting: Setting) -> tuple[bool, bool, int, float]:
        is_whole, validations = len(setting.finished) == len(setting.trials), max(len(t.scores) for t in setting.trials)
        score = record.sign * (setting.score or 0)
        return is_whole, bool(setting.finished), 0 if setting.finished else validations, score

    return sorted((setting for setting in record.settings if setting.trials), key=merit, reverse=True)


def summary(record: Record, folder: Path) -> dict[str, Any]:
    """The content of a sweep's `results.json`."""
    rows = [
        {
            "setting": setting.number,
            "values": setting.values,
            "score": setting.score,
            "spread": stdev(t.scores[-1] for t in setting.finished) if len(setting.finished) > 1 else None,
            "trials": [trial.model_dump() | {"run": str(trial.folder(folder).path)} for trial in setting.trials],
        }
        for setting in ranked(record)
    ]
    has_best = record.is_finished and any(setting.finished for setting in record.settings)
    return {"metric": record.metric, "best": str(folder / BEST) if has_best else None, "ranking": rows}


def ranking_table(results: dict[str, Any]) -> Table:
    rows = results["ranking"]
    keys = sorted(dict.fromkeys(key for row in rows for key in row["values"]), key=lambda key: key != ARM)
    lines = [
        [
            place,
            row["trials"][0]["name"],
            *(_cell(row["values"].get(key, "the recipe")) for key in keys),
            row["score"],
            row["spread"],
            _outcome(row["trials"]),
        ]
        for place, row in enumerate(rows, 1)
    ]
    header = ["rank", "trial", *keys, f"validation {results['metric']}", "sd", "outcome"]
    return Table(header, lines).without_empty_columns()


def _cell(value: Any) -> str:
    return Figures(shown(value)) if type(value) in (int, float) else shown(value)


def _outcome(trials: list[dict[str, Any]]) -> str:
    counts = Counter(
        f"stopped after validation {len(trial['scores'])}" if trial["status"] == "stopped" else trial["status"]
        for trial in trials
    )
    return ", ".join(f"{count} {status}" if len(trials) > 1 else status for status, count in counts.items())
