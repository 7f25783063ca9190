"""The sections of a report on a sweep: its best student's table, its ranking, and how each key bore on the metric."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import optuna
from matplotlib.figure import Figure
from optuna.importance import FanovaImportanceEvaluator, get_param_importances

from dkd.reporting import figures
from dkd.reporting.sections import ReportSection
from dkd.reporting.tables import Table
from dkd.review import verdict_report
from dkd.runs.verdict import Verdict
from dkd.sweeps.ranking import rank_settings, ranking_table, sweep_results
from dkd.sweeps.record import Status, SweepRecord, format_value
from dkd.sweeps.search import Search
from dkd.sweeps.space import Range, Space
from dkd.sweeps.sweep import SWEEP_FILE, Sweep

_STYLE_BY_STATUS = {"finished": {"color": "C0"}, "stopped": {"color": "C1", "markerfacecolor": "none"}}
"""The style in which a trial is plotted. A trial with any other status has no score to plot."""
_MIN_SETTINGS_FOR_IMPORTANCE = 4


def sections(folder: Path) -> Iterator[ReportSection]:
    """Yields the sections of the report on the sweep in a folder."""
    record = SweepRecord.of(folder)
    sweep = Sweep.load(str(folder / SWEEP_FILE), [])

    verdicts = {}
    for setting in rank_settings(record):
        for trial in setting.finished_trials:
            verdicts[f"{trial.name} {setting.label}"] = Verdict.of(trial.folder(folder).results())
    yield from verdict_report.sections(verdicts, remark="The trials are in the order of their validation scores.")

    text = "By validation scores alone. A setting with several seeds has their mean."
    if not record.is_finished:
        text += " The sweep is unfinished."
    yield ReportSection("ranking", "Ranking", text, table=ranking_table(sweep_results(record, folder)))

    failures = [[trial.name, setting.label, trial.reason] for setting, trial in record.trials() if trial.reason]
    if failures:
        yield ReportSection("failures", "Trials that failed", "", table=Table(["trial", "setting", "reason"], failures))

    if not any(trial.status in _STYLE_BY_STATUS for _, trial in record.trials()):
        return
    num_dimensions = len(sweep.space.dimensions)
    if num_dimensions > 0:
        yield _scores_against_keys(record, sweep.space)
    yield _trial_curves(record)
    if num_dimensions > 1:
        yield _key_importance(Search(sweep, record))


def _scores_against_keys(record: SweepRecord, space: Space) -> ReportSection:
    """Plots each trial's best score against its value of each key."""
    figure, panels = figures.make_panels(len(space.dimensions), sharey=True)
    scored_trials = [(setting, trial) for setting, trial in record.trials() if trial.status in _STYLE_BY_STATUS]

    line_by_status = {}
    for axes, key in zip(panels, space.dimensions, strict=True):
        values = [setting.values.get(key, "the recipe") for setting, _ in scored_trials]
        positions = _set_up_x_axis(axes, values, space.ranges.get(key))
        for position, (_, trial) in zip(positions, scored_trials, strict=True):
            (line,) = axes.plot(position, trial.best_score, "o", **_STYLE_BY_STATUS[trial.status])
            line_by_status[trial.status] = line
        axes.set_xlabel(key)
    figure.supylabel(f"validation {record.metric}", fontsize=10)
    _add_status_legend(figure, line_by_status)

    text = "A point for each trial. One that was stopped has the score that it had then, after less training."
    return ReportSection("keys", f"Validation {record.metric} against each key", text, figure)


def _set_up_x_axis(axes: Any, values: list[Any], bounds: Range | None) -> list[Any]:
    """Gives the x axis a scale for a range, or else a tick for each distinct value. Returns the values' positions.

    `values` has each trial's value of one key. `bounds` is that key's range, or None if its values are listed.
    """
    are_numbers = all(type(value) in (int, float) for value in values)
    if bounds and are_numbers:
        if bounds.log:
            figures.use_log_x_axis(axes, bounds.low, has_zero=0 in values)
        return values

    ordered_values = sorted(values) if are_numbers else values
    labels = list(dict.fromkeys(format_value(value) for value in ordered_values))
    label_style = {} if are_numbers else {"rotation": 20, "ha": "right"}
    axes.set_xticks(range(len(labels)), labels, **label_style)
    return [labels.index(format_value(value)) for value in values]


def _trial_curves(record: SweepRecord) -> ReportSection:
    """Plots each trial's best score so far after each of its validations."""
    figure, (axes,) = figures.make_panels()
    line_by_status = {}
    for _, trial in record.trials():
        if trial.status in _STYLE_BY_STATUS:
            validations = range(1, len(trial.scores) + 1)
            (line,) = axes.plot(validations, trial.scores, "o-", alpha=0.7, **_STYLE_BY_STATUS[trial.status])
            line_by_status[trial.status] = line
    axes.set(xlabel="validation", ylabel=f"best {record.metric} so far")
    axes.locator_params(axis="x", integer=True)
    _add_status_legend(figure, line_by_status)
    return ReportSection("progress", "Each trial's progress", "", figure)


def _add_status_legend(figure: Figure, line_by_status: dict[Status, Any]) -> None:
    labels = ["stopped by ASHA" if status == "stopped" else status for status in line_by_status]
    figures.add_legend(figure, list(line_by_status.values()), labels)


def _key_importance(search: Search) -> ReportSection:
    """Estimates with fANOVA how much of the variance of the first seeds' scores each key explains.

    Every trial is scored after as much training as the shortest had, or a stopped one would look worse than it is.
    """
    title = "Which keys mattered"
    trials = []
    all_params = []
    for setting, params in search.settings_with_params():
        if setting.trials and setting.trials[0].status in _STYLE_BY_STATUS:
            trials.append(setting.trials[0])
            all_params.append(params)

    # This counts validations. It is None if no trial was stopped, and the slice below then keeps all the scores.
    earliest_stop = min((len(trial.scores) for trial in trials if trial.status == "stopped"), default=None)
    # A trial's scores are its best so far, so the last one up to that validation is its best by then.
    scores = [trial.scores[:earliest_stop][-1] for trial in trials]
    if len(scores) < _MIN_SETTINGS_FOR_IMPORTANCE or len(set(scores)) == 1:
        text = f"That takes {_MIN_SETTINGS_FOR_IMPORTANCE} or more settings whose scores differ."
        return ReportSection("importance", title, text)

    study = optuna.create_study(direction="maximize")
    distributions = search.distributions()
    for params, score in zip(all_params, scores, strict=True):
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=score))
    importances = get_param_importances(study, evaluator=FanovaImportanceEvaluator(seed=0))
    percent_by_key = {key: 100 * float(importance) for key, importance in importances.items()}

    figure, (axes,) = figures.make_panels(height=0.9 + 0.4 * len(percent_by_key))
    bars = axes.barh(list(percent_by_key), list(percent_by_key.values()))
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.set(xlabel="share of the variance that single keys explain (%)", xlim=(0, 105))
    axes.invert_yaxis()

    when = f"after validation {earliest_stop}, which every one of them reached" if earliest_stop else "at their end"
    text = f"fANOVA on the first seed of {len(trials)} settings, scored {when}. With few settings it is a rough guide."
    table = Table(["key", "share (%)"], [[key, percent] for key, percent in percent_by_key.items()])
    return ReportSection("importance", title, text, figure, table)
