"""A sweep file: a recipe, changes to it, a space over its keys, and how to search that."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dkd.config.files import Settings, find, is_sweep, leaf_fields, merge, read_settings, to_yaml, validate
from dkd.config.recipe import Count, Folder, Positive, Recipe, Section, Weight, flatten
from dkd.errors import UserError
from dkd.io.storage import write_text
from dkd.sdk.registry import make_task
from dkd.sdk.task import Task
from dkd.sweeps.space import Point, Space

SWEEP_FILE, BASE_FILE = "sweep.yaml", "base.yaml"
_COMBINATIONS_TO_TRY = 200


class Asha(Section):
    after: Count | None = None
    """The validation after which ASHA may first stop a trial. Unset: no trial is stopped."""
    reduction: Annotated[float, Field(gt=1)] = 2
    """One trial in so many continues at each check, and each check comes so many times as late as the last."""


class Resources(Section):
    ranks: Count = 1
    """The ranks of a trial, which are all on one node."""
    cpus: Positive = 1
    """Cores for each rank."""
    gpus: Annotated[Weight, Field(le=1)] | None = None
    """For each rank: 1, 0, or a fraction, with which trials share a GPU. Unset: 1 where Ray has GPUs."""
    concurrent: Count | None = None
    """The most trials at a time. Unset: as many as fit."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ranks > 1 and 0 < (self.gpus or 0) < 1:
            raise ValueError("only trials of one rank can share a GPU; set resources.ranks or resources.gpus to 1")
        return self


class Plan(Section):
    recipe: str = Field(min_length=1)
    """A shipped recipe, or a file, from the sweep file's folder."""
    output: Folder
    """The sweep's folder."""
    search: Literal["grid", "random", "optuna"] = "grid"
    """`grid` tries every combination in order, `random` draws them, and `optuna` learns from the scores so far."""
    trials: Count | None = None
    """The budget: how many settings to try, each with every seed. Unset: the whole grid."""
    seeds: list[Annotated[int, Field(ge=0, lt=2**32)]] = Field(default=[])
    """The seeds of each setting. Empty: the recipe's."""
    metric: str | None = None
    """The validation score to rank by. Unset: the one that picks a run's best checkpoint."""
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
    name: str
    plan: Plan
    space: Space
    settings: Settings
    """Of the recipe, with the sweep's changes."""

    def __post_init__(self) -> None:
        self.base = self.task({})
        self.seeds = self.plan.seeds or [self.base.recipe.seed]
        self.metric = self.plan.metric or self.base.metrics_spec.chosen

    @classmethod
    def load(cls, name: str, overrides: list[str]) -> Self:
        """Whatever key is not a sweep's own goes to the recipe."""
        path = find(name)
        if not is_sweep(settings := read_settings(path, overrides)):
            raise UserError(f"{name} is not a sweep: it has no `recipe`. For an example, see sweeps/smoke.")

        def take(*sections: str) -> Settings:
            return {key: settings.pop(key) for key in list(settings) if key.partition(".")[0] in sections}

        beside = Path() if any(override.startswith("recipe=") for override in overrides) else path.parent
        plan, space = validate(Plan, take(*Plan.model_fields), name), Space.read(take("space", "arms"), name)
        recipe = merge(read_settings(find(plan.recipe, beside)), settings | {"output": (str(plan.output), name)})
        sweep = cls(name, plan, space, recipe)
        sweep._check()
        return sweep

    def task(self, point: Point, **more: Any) -> Task[Any]:
        changes = {key: (value, self.name) for key, value in (self.space.changes(point) | more).items()}
        return make_task(merge(self.settings, changes), self.name, [key for key, _ in leaf_fields(Plan)])

    def fault(self, point: Point) -> UserError | None:
        """Values that are each allowed may not go together."""
        try:
            self.task(point)
        except UserError as error:
            return error
        return None

    def valid_point(self, fixed: Point) -> Point:
        """It has these values, and no others if it needs none."""
        for point in (fixed, *islice(self.space.grid(fixed), _COMBINATIONS_TO_TRY)):
            if not self.fault(point):
                return point
        raise UserError(str(self.fault(fixed)))

    def _check(self) -> None:
        if self.metric not in (known := self.base.metrics_spec.higher_is_better()):
            raise UserError(f"{self.name}: metric is {self.metric}. Choose a validation score: {', '.join(known)}.")
        for key in self.base.metrics_spec.depends_on(self.metric):
            points = ({name: value} for name, values in self.space.dimensions.items() for value in values)
            if len({str(self.task(self.valid_point(point)).recipe.flat()[key]) for point in points}) > 1:
                raise UserError(
                    f"{self.name}: {self.metric} is measured against {key}, in which the trials differ, so it cannot "
                    "rank them. Set metric to another score."
                )
        for key, values in self.space.dimensions.items():
            for value in values:
                recipe = self.task(self.valid_point({key: value})).recipe
                if key in self.space.ranges and type(recipe.flat()[key]) not in (int, float):
                    raise UserError(f"{self.name}: {key} is not a number, so space.{key} must list its values.")
        if self.plan.search == "grid" and (ranges := list(self.space.ranges)):
            raise UserError(
                f"{self.name}: space.{ranges[0]} is a range, and a grid needs listed values. "
                "List them, or set search to random or optuna."
            )

    def write(self, folder: Path, recipe: Recipe) -> Path:
        """A copy that needs no other file."""
        write_text(folder / BASE_FILE, to_yaml(recipe))
        write_text(folder / SWEEP_FILE, to_yaml(self.plan, recipe=BASE_FILE, **self.space.written()))
        return folder / SWEEP_FILE

    def method(self) -> dict[str, Any]:
        """All that must stay the same when the sweep resumes."""
        plan = self.plan.model_dump(mode="json", include={"search", "asha"})
        return self.base.recipe.method() | plan | self.space.written() | {"metric": self.metric, "seed": self.seeds[0]}

    def changes_since(self, method: dict[str, Any]) -> list[str]:
        """From a stored `method`. A key that it does not know is no change while it holds its default."""
        then, now = flatten(method), flatten(self.method())
        ranges = {f"space.{key}.{name}" for key, one in self.space.ranges.items() for name in one.keys_at_default()}
        added = (self.base.recipe.keys_at_default() | self.plan.keys_at_default() | ranges) - then.keys()
        changed = [key for key in now | then if key not in added and then.get(key) != now.get(key)]
        return [f"{key} was {then.get(key)} and is now {now.get(key)}" for key in changed]
