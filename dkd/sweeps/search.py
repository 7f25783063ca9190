"""Chooses the next trial. It keeps no state but the record, so a sweep that resumes draws as an unbroken one would."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from dkd.io import digests
from dkd.reporting.progress import log
from dkd.sweeps.record import Record, Setting, Trial
from dkd.sweeps.space import ARM, Point
from dkd.sweeps.sweep import Sweep

_DRAWS = 200
_RANDOM_AT_FIRST = 5

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass
class Search:
    sweep: Sweep
    record: Record

    def __post_init__(self) -> None:
        self.tried = {self._identity(setting.values) for setting in self.record.settings}
        self.grid, self.is_exhausted = self.sweep.space.grid(), False

    def next_trial(self, taken: set[str]) -> tuple[Setting, Trial] | None:
        """One that has not ended and is not `taken`. Earlier settings come first."""
        self.add_seeds()
        waiting = (pair for pair in self.record.trials() if not pair[1].has_ended and pair[1].name not in taken)
        return next(waiting, None) or (self.next_trial(taken) if self._add_setting() else None)

    def add_seeds(self) -> None:
        """ASHA judges a setting by its first seed, and the others wait for its verdict."""
        for setting in self.record.settings:
            is_repeated = not self.sweep.plan.asha.after or setting.finished
            for seed in self.sweep.seeds if is_repeated else self.sweep.seeds[:1]:
                if seed not in [trial.seed for trial in setting.trials]:
                    name = f"{setting.number:03d}" + (f"-seed{seed}" if setting.trials else "")
                    setting.trials.append(Trial(name=name, seed=seed))

    def _add_setting(self) -> bool:
        settings = self.record.settings
        if self.is_exhausted or len(settings) >= (self.sweep.plan.trials or np.inf):
            return False
        is_grid = self.sweep.plan.search == "grid"
        for point in (self.grid if is_grid else self._draws()) if settings else [self._own()]:
            if fault := self.sweep.fault(point):
                if is_grid:
                    log.warning(f"{Setting(number=0, values=point).label} is left out. {fault}")
            elif (identity := self._identity(point)) not in self.tried:
                self.tried.add(identity)
                settings.append(Setting(number=len(settings) + 1, values=self._typed(point)))
                return True
        if not is_grid:
            log.warning(f"{_DRAWS} draws gave no new setting, so the sweep ends with {len(settings)}.")
        self.is_exhausted = True
        return False

    def _own(self) -> Point:
        """The recipe as it is, under the name of an arm that changes nothing."""
        arms = [{ARM: name} for name in self.sweep.space.arms if not self.sweep.fault({ARM: name})]
        return next((arm for arm in arms if self._identity(arm) == self._identity({})), {})

    def _identity(self, point: Point) -> str:
        return digests.of_values([self.sweep.task(point).recipe.flat()])

    def _typed(self, point: Point) -> Point:
        values = self.sweep.task(point).recipe.flat()
        return ({ARM: point[ARM]} if ARM in point else {}) | {key: values.get(key) for key in self.sweep.space.keys}

    def _draws(self) -> Iterator[Point]:
        space, number = self.sweep.space, len(self.record.settings)
        seed = int(np.random.SeedSequence([self.sweep.seeds[0], number]).generate_state(1)[0])
        study = optuna.create_study(direction="maximize" if self.record.sign > 0 else "minimize")
        distributions = self.distributions()
        study.add_trials(self.history())
        for draw in range(_DRAWS):
            if draw == 0 and self.sweep.plan.search == "optuna":
                study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_AT_FIRST)
            else:  # What TPE likes best may have been tried, and it would offer that again.
                study.sampler = optuna.samplers.RandomSampler(seed=(seed + draw) % 2**32)
            point = {}
            for key, value in study.ask(distributions).params.items():
                if bounds := space.ranges.get(key):
                    rounded = float(f"{value:.3g}") if isinstance(value, float) else value
                    point[key] = rounded if bounds.low <= rounded <= bounds.high else value
                else:
                    point[key] = space.dimensions[key][value]
            yield point

    def distributions(self) -> dict[str, BaseDistribution]:
        """A listed value is known by its place."""
        found: dict[str, BaseDistribution] = {}
        for key, values in self.sweep.space.dimensions.items():
            if bounds := self.sweep.space.ranges.get(key):
                kind = IntDistribution if isinstance(self._value(key, values[0]), int) else FloatDistribution
                found[key] = kind(values[0], values[1], log=bounds.log)
            else:
                found[key] = CategoricalDistribution(range(len(values)))
        return found

    def _value(self, key: str, written: Any) -> Any:
        return self._typed(self.sweep.valid_point({key: written}))[key]

    def parameters(self) -> Iterator[tuple[Setting, dict[str, Any]]]:
        """Each setting as Optuna knows it. The recipe's own may lie outside the space, and is then left out."""
        space = self.sweep.space
        listed = {k: [self._value(k, one) for one in v] for k, v in space.dimensions.items() if k not in space.ranges}
        for setting in self.record.settings:
            given = {key: value for key, value in setting.values.items() if value is not None or key in listed}
            found = {key: values.index(given[key]) for key, values in listed.items() if given.get(key, ...) in values}
            found |= {k: given[k] for k, one in space.ranges.items() if one.low <= given.get(k, np.inf) <= one.high}
            if len(found) == len(space.dimensions):
                yield setting, found

    def history(self) -> list[optuna.trial.FrozenTrial]:
        """A setting that was stopped or that failed counts as worse than any that went further."""
        distributions, trials = self.distributions(), []
        for setting, parameters in self.parameters():
            if setting.trials and (first := setting.trials[0]).has_ended:
                outcome: dict[str, Any] = {"value": setting.score}
                if not setting.finished:
                    outcome = {"state": TrialState.PRUNED, "intermediate_values": dict(enumerate(first.scores, 1))}
                trials.append(optuna.trial.create_trial(params=parameters, distributions=distributions, **outcome))
        return trials
