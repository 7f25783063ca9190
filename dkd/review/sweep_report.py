"""A report on a sweep: its ranking, the metric against each key, and which keys mattered."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from matplotlib.figure import Figure
from optuna.importance import FanovaImportanceEvaluator, get_param_importances

from dkd.reporting import figures
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Table
from dkd.sweeps.ranking import ranking_table, sweep_results
from dkd.sweeps.record import Record, Status, format_value
from dkd.sweeps.search import Search
from dkd.sweeps.space import Space
from dkd.sweeps.sweep import SWEEP_FILE, Sweep

_LOOKS = {"finished": {"color": "C0"}, "stopped": {"color": "C1", "markerfacecolor": "none"}}
_LEAST_SETTINGS = 4


def sections(folder: Path) -> Iterator[ReportSection]:
    record, sweep = Record.of(folder), Sweep.load(str(folder / SWEEP_FILE), [])
    text = "By validation scores alone. A setting with several seeds has their mean."
    text += "" if record.is_finished else " The sweep is unfinished."
    yield ReportSection("ranking", "Ranking", text, table=ranking_table(sweep_results(record, folder)))
    if failed := [[trial.name, one.label, trial.reason] for one, trial in record.trials() if trial.reason]:
        yield ReportSection("failures", "Trials that failed", "", table=Table(["trial", "setting", "reason"], failed))
    if any(trial.status in _LOOKS for _, trial in record.trials()):
        yield from [_against_keys(record, sweep.space)] if sweep.space.dimensions else []
        yield _progress(record)
        yield from [_importance(Search(sweep, record))] if len(sweep.space.dimensions) > 1 else []


def _with_legend(figure: Figure, lines: dict[Status, Any]) -> Figure:
    figures.legend(figure, list(lines.values()), ["stopped by ASHA" if s == "stopped" else s for s in lines])
    return figure


def _against_keys(record: Record, space: Space) -> ReportSection:
    figure, each = figures.panels(len(space.dimensions), sharey=True)
    ended, lines = [(setting, trial) for setting, trial in record.trials() if trial.status in _LOOKS], {}
    for axes, key in zip(each, space.dimensions, strict=True):
        values = [setting.values.get(key, "the recipe") for setting, _ in ended]
        is_number = all(type(value) in (int, float) for value in values)
        if key in space.ranges and is_number:
            if space.ranges[key].log:
                figures.log_scale(axes, space.ranges[key].low, has_zero=0 in values)
        else:
            names = list(dict.fromkeys(map(format_value, sorted(values) if is_number else values)))
            values = [names.index(format_value(value)) for value in values]
            axes.set_xticks(range(len(names)), names, **({} if is_number else {"rotation": 20, "ha": "right"}))
        for value, (_, trial) in zip(values, ended, strict=True):
            (lines[trial.status],) = axes.plot(value, trial.scores[-1], "o", **_LOOKS[trial.status])
        axes.set_xlabel(key)
    figure.supylabel(f"validation {record.metric}", fontsize=10)
    text = "A point for each trial. One that was stopped has the score that it had then, after less training."
    return ReportSection("keys", f"Validation {record.metric} against each key", text, _with_legend(figure, lines))


def _progress(record: Record) -> ReportSection:
    figure, (axes,) = figures.panels()
    lines = {}
    for _, trial in record.trials():
        if look := _LOOKS.get(trial.status):
            (lines[trial.status],) = axes.plot(range(1, len(trial.scores) + 1), trial.scores, "o-", alpha=0.7, **look)
    axes.set(xlabel="validation", ylabel=f"best {record.metric} so far")
    axes.locator_params(axis="x", integer=True)
    return ReportSection("progress", "Each trial's progress", "", _with_legend(figure, lines))


def _importance(search: Search) -> ReportSection:
    """All are scored after as much training as the shortest had, or a stopped trial would look worse than it is."""
    settings = search.settings_with_params()
    scored = [(s.trials[0], found) for s, found in settings if s.trials and s.trials[0].status in _LOOKS]
    stopped = min((len(trial.scores) for trial, _ in scored if trial.status == "stopped"), default=None)
    values, title = [trial.scores[:stopped][-1] for trial, _ in scored], "Which keys mattered"
    if len(scored) < _LEAST_SETTINGS or len(set(values)) == 1:
        return ReportSection("importance", title, f"That takes {_LEAST_SETTINGS} or more settings whose scores differ.")
    study, distributions = optuna.create_study(direction="maximize"), search.distributions()
    for (_, found), value in zip(scored, values, strict=True):
        study.add_trial(optuna.trial.create_trial(params=found, distributions=distributions, value=value))
    shares = get_param_importances(study, evaluator=FanovaImportanceEvaluator(seed=0))
    figure, (axes,) = figures.panels(height=0.9 + 0.4 * len(shares))
    axes.bar_label(axes.barh(list(shares), [100 * share for share in shares.values()]), fmt="%.0f", padding=3)
    axes.set(xlabel="share of the variance that single keys explain (%)", xlim=(0, 105))
    axes.invert_yaxis()
    when = f"after validation {stopped}, which every one of them reached" if stopped else "at their end"
    text = f"fANOVA on the first seed of {len(scored)} settings, scored {when}. With few settings it is a rough guide."
    table = Table(["key", "share (%)"], [[key, 100 * float(share)] for key, share in shares.items()])
    return ReportSection("importance", title, text, figure, table)
