"""The space of a sweep: listed values, ranges of numbers, and arms, which change several keys at once."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Self

from pydantic import model_validator

from dkd.config.files import Entry, Settings, split_list, validate
from dkd.config.recipe import Section
from dkd.errors import UserError

ARM = "arm"
"""The key under which a point holds the name of its arm."""

Point = dict[str, Any]
"""Values for some of the space's keys, and under `ARM` an arm's name. A key that is left out has the recipe's value."""

# An arm's name may hold dots, as `nst 0.2` does. So the key starts at the first dot that a letter or `_` follows.
_ARM_AND_KEY = re.compile(r"(.*?)(?:\.([A-Za-z_]\w*(?:\..*)?))?$", re.DOTALL)
_REMEDY_BY_FIXED_SECTION = {
    "task": "Make a sweep for each.",
    "output": "Each trial has its own.",
    "seed": "List seeds under `seeds`.",
    "tracking": "Set it outside the space.",
}


class Range(Section):
    """An interval from which a numeric key is drawn."""

    low: float
    """The smallest value that may be drawn."""
    high: float
    """The largest value that may be drawn."""
    log: bool = False
    """Whether values are drawn on a logarithmic scale."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        if self.log and self.low <= 0:
            raise ValueError("a log scale needs a low above 0")
        return self

    def includes(self, value: float) -> bool:
        return self.low <= value <= self.high

    def endpoints(self) -> list[int | float]:
        """Returns `low` and `high`. A whole number is returned as an int, so that an integer key accepts it."""
        return [int(bound) if bound.is_integer() else bound for bound in (self.low, self.high)]


@dataclass
class Space:
    """The keys that a sweep varies, and the values that each can take."""

    keys: dict[str, list[Any] | Range] = field(default_factory=dict)
    """The listed values or the range of each dotted recipe key. Listed values are still text, as they were read."""
    arms: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The changes that each arm makes to the recipe, by the arm's name."""

    @classmethod
    def read(cls, settings: Settings, sweep_name: str) -> Self:
        """Builds a space from the settings under `space` and `arms`.

        A later value for a key replaces an earlier one, whether each is a list or a range, and null removes it.
        """
        space = cls()
        range_fields: dict[str, Settings] = {}
        for dotted_key, entry in settings.items():
            if dotted_key.partition(".")[0] == "arms":
                space._read_arm_entry(dotted_key, entry)
            else:
                space._read_space_entry(dotted_key, entry, range_fields)

        for key, fields in range_fields.items():
            if "low" not in fields or "high" not in fields:
                raise UserError(f"{sweep_name}: space.{key} is a range, which needs both `low` and `high`.")
            space.keys[key] = validate(Range, fields, f"{sweep_name}: space.{key}")

        space._check_keys(sweep_name)
        return space

    def _read_arm_entry(self, dotted_key: str, entry: Entry) -> None:
        """Reads one entry under `arms`, which sets a key of an arm, or with null removes one arm or all of them.

        An arm is a named set of changes to the recipe. `dotted_key` is `arms.NAME.KEY`, `arms.NAME` or just `arms`.
        """
        # The pattern splits what follows "arms." into the arm's name and the recipe's key. It matches any text, so
        # there is always a first match, and a part that is absent is "".
        arm, key = _ARM_AND_KEY.findall(dotted_key.partition(".")[2])[0]
        if key:
            self.arms.setdefault(arm, {})[key] = entry.value
        elif entry.value is not None:
            raise UserError(f"{entry.origin}: {dotted_key} should hold keys, as `arms: {{NAME: {{loss.nst: 0}}}}`.")
        elif arm:  # arms.NAME=null
            self.arms.pop(arm, None)
        else:  # arms=null
            self.arms.clear()

    def _read_space_entry(self, dotted_key: str, entry: Entry, range_fields: dict[str, Settings]) -> None:
        """Reads one entry under `space`. A range comes as several entries, which are gathered in `range_fields`.

        `dotted_key` is `space.KEY` for listed values, `space.KEY.FIELD` for a field of a range such as `low`, or just
        `space`. A null value removes the key, or under `space` all keys.
        """
        key = dotted_key.partition(".")[2]
        if not key:
            if entry.value is not None:
                raise UserError(f"{entry.origin}: space should hold keys, as `space: {{loss.nst: [0, 2]}}`.")
            self.keys.clear()
            range_fields.clear()
            return

        range_key, _, field_name = key.rpartition(".")
        if field_name in Range.model_fields:
            range_fields.setdefault(range_key, {})[field_name] = entry
            self.keys[range_key] = []  # This holds the key's position until its range is complete.
            return

        range_fields.pop(key, None)  # A list or a null replaces any earlier range of the key.
        if entry.value is None:
            self.keys.pop(key, None)
            return
        values = split_list(entry.value) if isinstance(entry.value, str) else entry.value
        if not values:
            raise UserError(f"{entry.origin}: {dotted_key} has no values. List some, or give `low` and `high`.")
        self.keys[key] = values

    def _check_keys(self, sweep_name: str) -> None:
        """Refuses a key that a sweep cannot vary, and one that both the space and an arm set."""
        arm_keys = [key for changes in self.arms.values() for key in changes]
        for key in (*self.keys, *arm_keys):
            section = key.partition(".")[0]
            if section in _REMEDY_BY_FIXED_SECTION:
                raise UserError(f"{sweep_name}: a sweep cannot vary {key}. {_REMEDY_BY_FIXED_SECTION[section]}")
            if key in self.keys and key in arm_keys:
                raise UserError(f"{sweep_name}: {key} is in both the space and an arm. Keep it in one.")

    @property
    def ranges(self) -> dict[str, Range]:
        return {key: values for key, values in self.keys.items() if isinstance(values, Range)}

    @property
    def dimensions(self) -> dict[str, list[Any]]:
        """The values along each dimension: the arms' names, a key's listed values, or the two ends of its range."""
        dimensions: dict[str, list[Any]] = {}
        if self.arms:
            dimensions[ARM] = list(self.arms)
        for key, values in self.keys.items():
            dimensions[key] = values.endpoints() if isinstance(values, Range) else values
        return dimensions

    def grid(self, fixed_values: Point | None = None) -> Iterator[Point]:
        """Yields every combination of the dimensions' values, while holding `fixed_values` as they are."""
        dimensions = self.dimensions
        for key, value in (fixed_values or {}).items():
            dimensions[key] = [value]
        for values in product(*dimensions.values()):
            yield dict(zip(dimensions, values, strict=True))

    def recipe_changes(self, point: Point) -> dict[str, Any]:
        """Returns the recipe keys that a point sets, with its arm replaced by that arm's keys."""
        arm_changes = self.arms.get(point.get(ARM, ""), {})
        key_changes = {key: value for key, value in point.items() if key != ARM}
        return arm_changes | key_changes

    def to_dict(self) -> dict[str, Any]:
        """Returns the `space` and `arms` sections as a sweep file has them."""
        keys = {key: values.model_dump() if isinstance(values, Range) else values for key, values in self.keys.items()}
        return {"space": keys, "arms": self.arms}
