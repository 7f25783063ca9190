"""What a sweep varies: listed values, ranges of numbers, and arms, which change several keys at once."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Self

from pydantic import model_validator

from dkd.config.files import Settings, split_list, validate
from dkd.config.recipe import Section
from dkd.errors import UserError

ARM = "arm"
_ARM_AND_KEY = re.compile(r"(.*?)(?:\.([A-Za-z_]\w*(?:\..*)?))?$", re.DOTALL)  # An arm may be called `nst 0.2`.
_NOT_VARIED = {
    "task": "Make a sweep for each.",
    "output": "Each trial has its own.",
    "seed": "List seeds under `seeds`.",
    "tracking": "Set it outside the space.",
}

Point = dict[str, Any]
"""A value for some of the space's keys, and under `ARM` an arm's name. What it leaves out is the recipe's own."""


class Range(Section):
    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        if self.log and self.low <= 0:
            raise ValueError("a log scale needs a low above 0")
        return self


@dataclass
class Space:
    keys: dict[str, list[Any] | Range] = field(default_factory=dict)
    arms: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, settings: Settings, name: str) -> Self:
        """From the keys under `space` and `arms`. A later value for a key replaces an earlier one of any kind."""
        space, bounds = cls(), dict[str, Settings]()
        for dotted, (value, origin) in settings.items():
            section, _, key = dotted.partition(".")
            stem, _, last = key.rpartition(".")
            if section == "arms":
                arm, key = _ARM_AND_KEY.findall(key)[0]
                if key:
                    space.arms.setdefault(arm, {})[key] = value
                elif value is None:
                    space.arms = {other: keys for other, keys in space.arms.items() if arm not in (other, "")}
                else:
                    raise UserError(f"{origin}: {dotted} should hold keys, as `arms: {{NAME: {{loss.nst: 0}}}}`.")
            elif not key:
                if value is not None:
                    raise UserError(f"{origin}: space should hold keys, as `space: {{loss.nst: [0, 2]}}`.")
                space.keys, bounds = {}, {}
            elif last in Range.model_fields:
                bounds.setdefault(stem, {})[last] = (value, origin)
                space.keys[stem] = []
            else:
                bounds.pop(key, None)
                space.keys[key] = split_list(value) if isinstance(value, str) else value
                if value is None:
                    del space.keys[key]
                elif not space.keys[key]:
                    raise UserError(f"{origin}: {dotted} has no values. List some, or give `low` and `high`.")
        for key, given in bounds.items():
            if not {"low", "high"} <= given.keys():
                raise UserError(f"{name}: space.{key} is a range, which needs both `low` and `high`.")
            space.keys[key] = validate(Range, given, f"{name}: space.{key}")
        space._check(name)
        return space

    def _check(self, name: str) -> None:
        in_arms = [key for changes in self.arms.values() for key in changes]
        for key in (*self.keys, *in_arms):
            if remedy := _NOT_VARIED.get(key.partition(".")[0]):
                raise UserError(f"{name}: a sweep cannot vary {key}. {remedy}")
            if key in self.keys and key in in_arms:
                raise UserError(f"{name}: {key} is in both the space and an arm. Keep it in one.")

    @property
    def ranges(self) -> dict[str, Range]:
        return {key: values for key, values in self.keys.items() if isinstance(values, Range)}

    @property
    def dimensions(self) -> dict[str, list[Any]]:
        """The values of each, where a range has its two ends."""
        ends = {key: [number(one.low), number(one.high)] for key, one in self.ranges.items()}
        listed = {key: values if isinstance(values, list) else ends[key] for key, values in self.keys.items()}
        return ({ARM: list(self.arms)} if self.arms else {}) | listed

    def grid(self, fixed: Point | None = None) -> Iterator[Point]:
        dimensions = self.dimensions | {key: [value] for key, value in (fixed or {}).items()}
        return (dict(zip(dimensions, values, strict=True)) for values in product(*dimensions.values()))

    def changes(self, point: Point) -> dict[str, Any]:
        """To the recipe."""
        return self.arms.get(point.get(ARM, ""), {}) | {key: value for key, value in point.items() if key != ARM}

    def written(self) -> dict[str, Any]:
        """As a sweep file has it."""
        keys = {key: one.model_dump() if isinstance(one, Range) else one for key, one in self.keys.items()}
        return {"space": keys, "arms": self.arms}


def number(value: float) -> int | float:
    return int(value) if value.is_integer() else value
