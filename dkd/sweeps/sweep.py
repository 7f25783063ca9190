"""Reads a sweep file, which holds a recipe, changes to it, a space over its keys, and a plan to search that space."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dkd.config.files import (
    Entry,
    Settings,
    find_recipe,
    is_sweep,
    leaf_fields,
    merge,
    read_settings,
    to_yaml,
    validate,
)
from dkd.config.recipe import Count, Folder, Positive, Recipe, Section, Weight, flatten
from dkd.errors import UserError
from dkd.io.storage import write_text_atomically
from dkd.sdk.registry import make_task
from dkd.sdk.task import Task
from dkd.sweeps.space import Point, Space
from dkd.sweeps.upgrade import upgrade_fixed_settings

SWEEP_FILE = "sweep.yaml"
"""The copy of the sweep file in a sweep's folder."""
BASE_FILE = "base.yaml"
"""The complete recipe that this copy names."""

_MAX_COMBINATIONS_TO_TRY = 200


class Asha(Section):
    """The settings of ASHA, which stops poor trials early."""

    after: Count | None = None
    """The number of validations after which ASHA may first stop a trial. If unset, no trial is stopped."""
    reduction: Annotated[float, Field(gt=1)] = 2
    """The reduction factor N. One trial in N continues at each check, and each check comes N times as late."""


class Resources(Section):
    """The resources that each trial asks Ray for."""

    ranks: Count = 1
    """The number of ranks in a trial. They all run on one node."""
    cpus: Positive = 1
    """The number of cores for each rank."""
    gpus: Annotated[Weight, Field(le=1)] | None = None
    """The GPUs for each rank: 1, 0, or a fraction so that trials share a GPU. If unset, it is 1 where Ray has GPUs."""
    concurrent: Count | None = None
    """The most trials that run at a time. If unset, as many run as fit."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        shares_a_gpu = self.gpus is not None and 0 < self.gpus < 1
        if shares_a_gpu and self.ranks > 1:
            raise ValueError("only trials of one rank can share a GPU; set resources.ranks or resources.gpus to 1")
        return self


class Plan(Section):
    """The keys of a sweep file that say how to search. The others belong to its space or to its recipe."""

    recipe: str = Field(min_length=1)
    """The recipe to vary: the name of a shipped one, or a path that starts from the sweep file's folder."""
    output: Folder
    """The folder that the sweep and its trials are written to."""
    search: Literal["grid", "random", "optuna"] = "grid"
    """`grid` tries every combination in order, `random` draws them, and `optuna` learns from the scores so far."""
    trials: Count | None = None
    """The number of settings to try, each with every seed. If unset, the whole grid is tried."""
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(default=[])
    """The seeds that each setting is trained with. If empty, the recipe's seed is used."""
    metric: str | None = None
    """The validation score to rank by. If unset, it is the one that picks a run's best checkpoint."""
    asha: Asha = Asha()
    resources: Resources = Resources()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.search != "grid" and not self.trials:
            raise ValueError(f"search={self.search} needs a budget; set trials")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("a seed is listed twice in seeds")
        return self


@dataclass
class Sweep:
    """A sweep as its file describes it. It makes the task for any point of its space."""

    name: str
    """The name or path that the user gave, for messages."""
    plan: Plan
    space: Space
    recipe_settings: Settings
    """The settings of the recipe, with the changes that the sweep file makes for every trial."""

    def __post_init__(self) -> None:
        self.base = self.task({})
        """The task of the unchanged recipe, with none of the space's values."""
        self.seeds = self.plan.seeds or [self.base.recipe.seed]
        self.metric = self.plan.metric or self.base.metrics_spec.chosen

    @classmethod
    def load(cls, name: str, overrides: list[str]) -> Self:
        """Reads and checks a sweep file. Any key that is not the plan's or the space's changes the recipe."""
        path = find_recipe(name)
        settings = read_settings(path, overrides)
        if not is_sweep(settings):
            raise UserError(f"{name} is not a sweep: it has no `recipe`. For an example, see sweeps/smoke.")

        plan_settings: Settings = {}
        space_settings: Settings = {}
        recipe_changes: Settings = {}
        for key, entry in settings.items():
            section = key.partition(".")[0]
            if section in Plan.model_fields:
                plan_settings[key] = entry
            elif section in ("space", "arms"):
                space_settings[key] = entry
            else:
                recipe_changes[key] = entry
        plan = validate(Plan, plan_settings, name)
        space = Space.read(space_settings, name)
        recipe_changes["output"] = Entry(str(plan.output), name)

        # A path on the command line starts from the current folder, and a path in a file from that file's folder.
        is_recipe_overridden = any(override.startswith("recipe=") for override in overrides)
        recipe_path = find_recipe(plan.recipe, Path() if is_recipe_overridden else path.parent)

        sweep = cls(name, plan, space, merge(read_settings(recipe_path), recipe_changes))
        sweep._choose_metric()
        sweep._check_space()
        return sweep

    def task(self, point: Point, overrides: dict[str, Any] | None = None) -> Task[Any]:
        """Returns the task of the recipe with a point's values, and with any `overrides` of dotted keys."""
        values = self.space.recipe_changes(point) | (overrides or {})
        changes = {key: Entry(value, self.name) for key, value in values.items()}
        # The plan's keys are passed on so that the error for a misspelt key can suggest them too.
        plan_keys = [key for key, _ in leaf_fields(Plan)]
        return make_task(merge(self.recipe_settings, changes), self.name, plan_keys)

    def error_at(self, point: Point) -> UserError | None:
        """Returns why a point is not a valid recipe, or None. Values that are each allowed may not go together."""
        try:
            self.task(point)
        except UserError as error:
            return error
        return None

    def is_valid(self, point: Point) -> bool:
        return self.error_at(point) is None

    def valid_point(self, fixed_values: Point) -> Point:
        """Returns a valid point that has `fixed_values`. It sets other keys only if those values need them."""
        combinations = islice(self.space.grid(fixed_values), _MAX_COMBINATIONS_TO_TRY)
        for point in (fixed_values, *combinations):
            if self.is_valid(point):
                return point
        raise UserError(str(self.error_at(fixed_values)))

    def _recipe_with(self, key: str, value: Any) -> dict[str, Any]:
        """Returns the dotted keys of a valid recipe in which one dimension has the given value."""
        return self.task(self.valid_point({key: value})).recipe.flat()

    def _choose_metric(self) -> None:
        """Refuses a metric that is not a validation score, or that the trials would measure against different things.

        A metric may depend on a recipe key, such as the one that names the teacher. All trials must agree on that key,
        so a sweep that names no metric takes the first score for which they do.
        """
        metric_names = self._metrics_of_every_trial()
        if not self.plan.metric and self.metric not in metric_names and metric_names:
            self.metric = metric_names[0]
        if self.metric not in metric_names:
            raise UserError(
                f"{self.name}: metric is {self.metric}. Choose a validation score: {', '.join(metric_names)}."
            )

        if not self.plan.metric:  # The recipe's own score may be one that cannot rank these trials.
            usable_names = (name for name in (self.metric, *metric_names) if not self._varied_reference(name))
            self.metric = next(usable_names, self.metric)

        reference_key = self._varied_reference(self.metric)
        if reference_key:
            raise UserError(
                f"{self.name}: {self.metric} is measured against {reference_key}, in which the trials differ, so "
                "it cannot rank them. Set metric to another score."
            )

    def _metrics_of_every_trial(self) -> list[str]:
        """Returns those of the recipe's validation scores that no value in the space takes away."""
        names = list(self.base.metrics_spec.higher_is_better())
        for key, values in self.space.dimensions.items():
            for value in values:
                trial_names = self.task(self.valid_point({key: value})).metrics_spec.higher_is_better()
                names = [name for name in names if name in trial_names]
        return names

    def _varied_reference(self, metric: str) -> str | None:
        """Returns a recipe key that the metric is measured against and in which the trials differ, if there is one."""
        for reference_key in self.base.metrics_spec.depends_on(metric):
            references = set()
            for key, values in self.space.dimensions.items():
                for value in values:
                    references.add(str(self._recipe_with(key, value)[reference_key]))
            if len(references) > 1:
                return reference_key
        return None

    def _check_space(self) -> None:
        """Refuses a value that no valid recipe has, and a range that is not over numbers or is part of a grid."""
        ranges = self.space.ranges
        for key, values in self.space.dimensions.items():
            for value in values:
                recipe = self._recipe_with(key, value)  # This refuses a value that no valid recipe has.
                if key in ranges and type(recipe[key]) not in (int, float):
                    raise UserError(f"{self.name}: {key} is not a number, so space.{key} must list its values.")

        if self.plan.search == "grid" and ranges:
            raise UserError(
                f"{self.name}: space.{next(iter(ranges))} is a range, and a grid needs listed values. "
                "List them, or set search to random or optuna."
            )

    def write(self, folder: Path, recipe: Recipe) -> Path:
        """Writes a copy of the sweep and of its `recipe`, which needs no other file, and returns the sweep's path."""
        write_text_atomically(folder / BASE_FILE, to_yaml(recipe))
        write_text_atomically(folder / SWEEP_FILE, to_yaml(self.plan, recipe=BASE_FILE, **self.space.to_dict()))
        return folder / SWEEP_FILE

    def fixed_settings(self) -> dict[str, Any]:
        """Returns all the settings that must stay the same when the sweep resumes."""
        return {
            **self.base.recipe.learning_settings(),
            **self.plan.model_dump(mode="json", include={"search", "asha"}),
            **self.space.to_dict(),
            "metric": self.metric,
            "seed": self.seeds[0],
        }

    def changes_since(self, stored_settings: dict[str, Any]) -> list[str]:
        """Describes each difference between this sweep's `fixed_settings` and those of a stored record."""
        current = flatten(self.fixed_settings())
        previous = upgrade_fixed_settings(stored_settings, current, self._keys_at_default())

        changes = []
        for key in current | previous:
            if previous.get(key) != current.get(key):
                changes.append(f"{key} was {previous.get(key)} and is now {current.get(key)}")
        return changes

    def _keys_at_default(self) -> set[str]:
        """Returns the dotted keys of the recipe, the plan and the ranges that have their default values."""
        keys = self.base.recipe.keys_at_default() | self.plan.keys_at_default()
        for key, bounds in self.space.ranges.items():
            keys |= {f"space.{key}.{field_name}" for field_name in bounds.keys_at_default()}
        return keys
