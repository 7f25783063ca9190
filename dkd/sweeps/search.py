"""Chooses a sweep's next trial.

The search depends only on the record, so a sweep that resumes draws the same settings as an unbroken one would.
"""

from collections.abc import Iterable, Iterator, Set
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from dkd.io import digests
from dkd.reporting.progress import log
from dkd.sweeps.record import Setting, SweepRecord, Trial, format_point
from dkd.sweeps.space import ARM, Point
from dkd.sweeps.sweep import Sweep

_MAX_DRAWS = 200
"""The search ends when this many draws in a row are invalid or have been tried."""
_TPE_STARTUP_TRIALS = 5
"""Optuna's sampler draws at random until this many settings have been scored."""

optuna.logging.set_verbosity(optuna.logging.ERROR)


class Search:
    """Adds settings and trials to a sweep's record, as they are asked for."""

    def __init__(self, sweep: Sweep, record: SweepRecord) -> None:
        self.sweep = sweep
        self.record = record
        self._tried_recipe_digests = {self._recipe_digest(setting.values) for setting in record.settings}
        self._remaining_grid = sweep.space.grid()
        self._is_exhausted = False

    def next_trial(self, excluded_names: Set[str]) -> tuple[Setting, Trial] | None:
        """Returns the first trial that has not ended and is not excluded, adding a setting if there is none.

        Returns None when the budget or the space is used up.
        """
        while True:
            self._add_seeds()
            for setting, trial in self.record.trials():
                if not trial.has_ended and trial.name not in excluded_names:
                    return setting, trial
            if not self._add_setting():
                return None

    def _add_seeds(self) -> None:
        """Gives each setting its trials. ASHA judges a setting by its first seed, and the others await the verdict.

        So with ASHA a setting gets only its first seed until that trial has finished.
        """
        for setting in self.record.settings:
            seeds = self.sweep.seeds
            if self.sweep.plan.asha.after and not setting.finished_trials:
                seeds = seeds[:1]

            for seed in seeds:
                if any(trial.seed == seed for trial in setting.trials):
                    continue
                name = f"{setting.number:03d}"
                if setting.trials:
                    name += f"-seed{seed}"
                setting.trials.append(Trial(name=name, seed=seed))

    def _add_setting(self) -> bool:
        """Adds the next valid setting that has not been tried, and returns whether there was one."""
        settings = self.record.settings
        budget = self.sweep.plan.trials
        if self._is_exhausted or (budget and len(settings) >= budget):
            return False

        is_grid = self.sweep.plan.search == "grid"
        candidates: Iterable[Point]
        if not settings:
            candidates = [self._baseline_point()]
        elif is_grid:
            candidates = self._remaining_grid
        else:
            candidates = self._draw_points()

        for point in candidates:
            error = self.sweep.error_at(point)
            if error:
                if is_grid:
                    log.warning(f"{format_point(point)} is left out. {error}")
                continue
            digest = self._recipe_digest(point)
            if digest not in self._tried_recipe_digests:
                self._tried_recipe_digests.add(digest)
                settings.append(Setting(number=len(settings) + 1, values=self._parse_point(point)))
                return True

        if not is_grid:
            log.warning(f"{_MAX_DRAWS} draws gave no new setting, so the sweep ends with {len(settings)}.")
        self._is_exhausted = True
        return False

    def _baseline_point(self) -> Point:
        """Returns the point of the unchanged recipe. If an arm changes nothing, the point takes that arm's name."""
        for name in self.sweep.space.arms:
            point = {ARM: name}
            if self.sweep.is_valid(point) and self._recipe_digest(point) == self._recipe_digest({}):
                return point
        return {}

    def _recipe_digest(self, point: Point) -> str:
        """Returns a digest that is equal for two points that give the same recipe, as `2` and `2.0` do."""
        return digests.of_values([self.sweep.task(point).recipe.flat()])

    def _parse_point(self, point: Point) -> Point:
        """Returns a point with a value for every key of the space, each in the type that the recipe gives it."""
        recipe = self.sweep.task(point).recipe.flat()
        parsed_point = {ARM: point[ARM]} if ARM in point else {}
        for key in self.sweep.space.keys:
            parsed_point[key] = recipe.get(key)
        return parsed_point

    def _parse_value(self, key: str, value: Any) -> Any:
        """Returns a value of the sweep file in the type that the recipe gives its key."""
        return self._parse_point(self.sweep.valid_point({key: value}))[key]

    def _draw_points(self) -> Iterator[Point]:
        """Yields candidates for the next setting. They depend only on the first seed and on the record."""
        seed_sequence = np.random.SeedSequence([self.sweep.seeds[0], len(self.record.settings)])
        seed = int(seed_sequence.generate_state(1)[0])
        study = optuna.create_study(direction="maximize" if self.record.sign > 0 else "minimize")
        distributions = self.distributions()
        study.add_trials(self._history())

        for draw in range(_MAX_DRAWS):
            if draw == 0 and self.sweep.plan.search == "optuna":
                study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_TPE_STARTUP_TRIALS)
            else:
                # If the point that TPE likes best has been tried, TPE would only offer it again.
                study.sampler = optuna.samplers.RandomSampler(seed=(seed + draw) % 2**32)
            yield self._point_from_params(study.ask(distributions).params)

    def _point_from_params(self, params: dict[str, Any]) -> Point:
        """Turns Optuna's parameters into a point. A drawn float is rounded to three digits if it stays in range."""
        space = self.sweep.space
        point = {}
        for key, param in params.items():
            if key in space.ranges:
                rounded_param = float(f"{param:.3g}") if isinstance(param, float) else param
                point[key] = rounded_param if space.ranges[key].includes(rounded_param) else param
            else:
                point[key] = space.dimensions[key][param]  # Optuna knows a listed value by its index.
        return point

    def distributions(self) -> dict[str, BaseDistribution]:
        """Returns Optuna's distribution for each dimension. Optuna knows a listed value by its index."""
        space = self.sweep.space
        distributions: dict[str, BaseDistribution] = {}
        for key, values in space.dimensions.items():
            if key in space.ranges:
                # A range's two values are its bounds. It is over integers if the recipe gives its key that type.
                lower_bound, upper_bound = values
                is_integer = isinstance(self._parse_value(key, lower_bound), int)
                distribution_type = IntDistribution if is_integer else FloatDistribution
                distributions[key] = distribution_type(lower_bound, upper_bound, log=space.ranges[key].log)
            else:
                distributions[key] = CategoricalDistribution(range(len(values)))
        return distributions

    def settings_with_params(self) -> Iterator[tuple[Setting, dict[str, Any]]]:
        """Yields each setting with its values as Optuna's parameters, in which a listed value is given by its index.

        The setting of the unchanged recipe may lie outside the space, and is then left out.
        """
        space = self.sweep.space
        choices_by_key = {}
        for key, values in space.dimensions.items():
            if key not in space.ranges:
                choices_by_key[key] = [self._parse_value(key, value) for value in values]

        for setting in self.record.settings:
            params = {}
            for key, choices in choices_by_key.items():
                if key in setting.values and setting.values[key] in choices:
                    params[key] = choices.index(setting.values[key])
            for key, bounds in space.ranges.items():
                value = setting.values.get(key)
                if value is not None and bounds.includes(value):
                    params[key] = value
            # A value that lies outside the space has given no parameter above.
            if len(params) == len(space.dimensions):
                yield setting, params

    def _history(self) -> list[FrozenTrial]:
        """Returns the settings whose first trial has ended, as trials that Optuna can learn from.

        A setting that was stopped or that failed is given as pruned, so it counts as worse than any that went further.
        """
        distributions = self.distributions()
        history = []
        for setting, params in self.settings_with_params():
            if not setting.trials or not setting.trials[0].has_ended:
                continue
            if setting.finished_trials:
                trial = optuna.trial.create_trial(params=params, distributions=distributions, value=setting.score)
            else:
                trial = optuna.trial.create_trial(
                    params=params,
                    distributions=distributions,
                    state=TrialState.PRUNED,
                    intermediate_values=dict(enumerate(setting.trials[0].scores, start=1)),
                )
            history.append(trial)
        return history
