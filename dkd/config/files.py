"""Reads a recipe from its YAML file, from the recipes that it is based on, and from dotted overrides.

A value stays text until its key's type reads it. So `1e-4` is a learning rate, `no` is Norwegian, and a folder may be
called `007` or `${x`.
"""

import difflib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from dkd.config import moved
from dkd.config.recipe import Recipe, Section, flatten, nest
from dkd.errors import UserError
from dkd.io.text_yaml import read_yaml
from dkd.io.urls import without_secrets

_PACKAGE = Path(__file__).parent.parent
SHIPPED_FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
"""The folder of the shipped recipes. A wheel holds it inside the package, and a checkout beside it."""

PRIVATE_OVERRIDES = "DKD_PRIVATE_OVERRIDES"
"""The environment variable for overrides, one a line, that hold secrets. Every user can see a command line."""

_ALTERNATIVE_TRAIN_KEYS = (("steps", "epochs"), ("warmup_steps", "warmup_ratio"))

SectionT = TypeVar("SectionT", bound=Section)


class Entry(NamedTuple):
    """The value of a key, as it was read and before its type is checked."""

    value: Any
    origin: str
    """The file that set the value, or "the overrides", for messages."""


Settings = dict[str, Entry]
"""The entries of a recipe, a sweep or a site, by their dotted keys."""


@cache
def installed_tasks() -> EntryPoints:
    """Returns the entry points of the installed tasks, without importing any of them."""
    return entry_points(group="dkd.tasks")


def shipped_names(*folders: str) -> list[str]:
    """Returns the names of the files in these folders of `SHIPPED_FOLDER`. By default: each task's folder."""
    names = []
    for folder in folders or installed_tasks().names:
        names += [f"{path.parent.name}/{path.stem}" for path in SHIPPED_FOLDER.glob(f"{folder}/*.yaml")]
    return sorted(names)


def find_recipe(name: str, folder: Path = Path()) -> Path:
    """Returns the file of a recipe or a sweep. `name` is a path that starts from `folder`, or a shipped name."""
    for path in (folder / name, SHIPPED_FOLDER / f"{name}.yaml"):
        if path.is_file():
            return path
    choices = ", ".join([*shipped_names(), *shipped_names("sweeps")])
    raise UserError(f"There is no recipe or sweep {name!r}. Give a YAML file, or one of: {choices}.")


def read_settings(path: Path, overrides: Sequence[str] = ()) -> Settings:
    """Reads a file of settings, and applies the overrides in `PRIVATE_OVERRIDES` and then `overrides`."""
    secret_overrides = os.environ.get(PRIVATE_OVERRIDES, "").splitlines()
    return merge(read_file(path), parse_overrides([*secret_overrides, *overrides]))


def read_file(path: Path, derived_files: tuple[Path, ...] = ()) -> Settings:
    """Reads a file of settings on top of its `base`.

    `derived_files` are the files whose `base` keys led to this file. They serve to detect a cycle.
    """
    if path.resolve() in derived_files:
        raise UserError(f"{path} is based on itself. Remove its `base`.")
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold keys and values, each as `key: value`.")

    base_name = tree.pop("base", None)
    base_settings: Settings = {}
    if base_name:
        base_settings = read_file(find_recipe(str(base_name), path.parent), (*derived_files, path.resolve()))

    # If the file belongs to a run or a sweep that was moved, its paths are corrected.
    values = moved.follow_move(path, flatten(tree))
    return merge(base_settings, {key: Entry(value, str(path)) for key, value in values.items()})


def parse_overrides(overrides: Sequence[str]) -> Settings:
    """Parses overrides of the form `key=value`. The value `null` unsets its key."""
    settings = {}
    for override in overrides:
        key, equals_sign, text = override.partition("=")
        # A bare URL may have an = in its query, and is no override either.
        if not equals_sign or "://" in key:
            raise UserError(
                f"{without_secrets(override)!r} is not an override. Write key=value, such as train.steps=100."
            )
        settings[key] = Entry(None if text == "null" else text, "the overrides")
    return settings


def merge(base: Settings, changes: Settings) -> Settings:
    """Returns `base` with `changes` applied. Setting one of two alternatives, as steps or epochs, clears the other."""
    cleared_keys: set[str] = set()
    for key, entry in changes.items():
        section, _, name = key.rpartition(".")
        is_unset = entry.value in (None, "", 0, "0")
        if not section.endswith("train") or is_unset:  # The section may be nested in another, as `teacher.train`.
            continue
        for alternatives in _ALTERNATIVE_TRAIN_KEYS:
            if name in alternatives:
                cleared_keys.update(f"{section}.{alternative}" for alternative in alternatives)

    inherited_settings = {key: entry for key, entry in base.items() if key not in cleared_keys}
    return inherited_settings | changes


def is_sweep(settings: Settings) -> bool:
    """Returns whether the settings are a sweep's. Only a sweep has the key `recipe`."""
    return "recipe" in settings


def validate(
    section_type: type[SectionT],
    settings: Settings,
    name: str,
    required_sections: Sequence[str] = (),
    other_keys: Sequence[str] = (),
) -> SectionT:
    """Reads each value by its key's type, and returns the recipe or other section that the settings describe.

    Args:
        section_type: The class to build.
        settings: The values, each with its origin.
        name: The name to use in a message that concerns no single value.
        required_sections: Sections that are built even if no key sets anything in them, so that a message names
            the key that is missing and not its whole section.
        other_keys: Keys from outside `section_type` that a mistyped key may have meant.

    Raises:
        UserError: A key is unknown, or a value is missing or wrong. The message says where it was set.
    """
    key_types = {key: field.annotation for key, field in leaf_fields(section_type)}

    values: dict[str, Any] = {}
    for key, entry in settings.items():
        container_type = get_origin(key_types.get(key))
        # A table is a key of type dict, whose entries are set as `TABLE.NAME`. A null entry is left out.
        is_table_entry = get_origin(key_types.get(key.rpartition(".")[0])) is dict
        if is_table_entry:
            if entry.value is not None:
                values[key] = entry.value
        elif key not in key_types or container_type is dict:
            _refuse_unless_null_section(key, entry, list(key_types), other_keys)
        elif container_type in (list, tuple) and isinstance(entry.value, str):
            values[key] = split_list(entry.value)
        else:
            values[key] = entry.value

    empty_sections: dict[str, Any] = {section: {} for section in required_sections}
    try:
        return section_type.model_validate(empty_sections | nest(values))
    except ValidationError as error:
        raise UserError("\n".join(_describe_problems(error, settings, name))) from None


def _refuse_unless_null_section(key: str, entry: Entry, known_keys: list[str], other_keys: Sequence[str]) -> None:
    """Refuses a key that takes no value of its own. A section, or a table (a key of type dict), may be null.

    `known_keys` are the keys that take a value. `other_keys` are only further candidates for "Did you mean".
    """
    is_table = key in known_keys
    is_section = any(known_key.startswith(f"{key}.") for known_key in known_keys)
    if not is_table and not is_section:
        suggestion = _nearest_key(key, [*known_keys, *other_keys])
        raise UserError(f"{entry.origin}: unknown key {key}. Did you mean {suggestion}?")

    if entry.value is None:
        return
    if is_table:
        raise UserError(f"{entry.origin}: {key} is a table. Set an entry of it, as {key}.NAME=VALUE.")
    raise UserError(f"{entry.origin}: {key} is a section. Set a key in it, as {_nearest_key(key, known_keys)}.")


def _nearest_key(key: str, known_keys: Iterable[str]) -> str:
    """Returns the known key that is most like `key`, preferring those with the same last part."""
    candidates = list(known_keys)
    last_part = key.rpartition(".")[2]
    namesakes = [candidate for candidate in candidates if candidate.rpartition(".")[2] == last_part]
    # With no cutoff, there is always a match.
    return difflib.get_close_matches(key, namesakes or candidates, n=1, cutoff=0)[0]


def _describe_problems(error: ValidationError, settings: Settings, name: str) -> Iterator[str]:
    """Yields a line for each of pydantic's errors, which names the key and where it was set.

    If no setting is at fault, the line begins with `name`, the name of the recipe.
    """
    reasons_by_key = defaultdict(list)
    for problem in error.errors():
        # pydantic's location also has list indices, and "[key]" for a dictionary's key. A dotted key has neither.
        key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part != "[key]")
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        union_key = key.rpartition(".")[0]
        if key in settings:
            yield _describe_value(key, settings[key], reason)
        elif union_key in settings and problem["type"] != "missing":
            # A key that takes either of two types has an error for each, whose location ends in the type's name.
            reasons_by_key[union_key].append(reason)
        elif problem["type"] == "missing":
            yield f"{name}: {key} is not set. Add it to the recipe, or give {key}=VALUE."
        else:
            yield f"{name}: {reason}."

    for key, reasons in reasons_by_key.items():
        yield _describe_value(key, settings[key], ", or ".join(reasons))


def _describe_value(key: str, entry: Entry, reason: str) -> str:
    value = entry.value
    if isinstance(value, str) and "://" in value:
        value = without_secrets(value)
    return f"{entry.origin}: {key} is {value!r}: {reason}."


def split_list(text: str) -> list[str]:
    """Splits a list that is written as `[a, b]` or as `a,b`."""
    items = text.strip("[]").split(",")
    return [item.strip(" '\"") for item in items if item.strip()]


def leaf_fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Yields the dotted key and the field of everything that takes a value, in a section and its subsections."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from leaf_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field


def to_yaml(section: Section, **extra_values: Any) -> str:
    """Returns every key of a recipe or other section as YAML, with `extra_values` added or replaced at the top."""
    values = section.model_dump(mode="json") | extra_values
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=sys.maxsize)  # A path stays on one line.


def override_without_secrets(override: str) -> str:
    """Returns an override without the secrets of any URL in its value."""
    key, equals_sign, value = override.partition("=")
    if "://" in value or key == "tracking.uri":
        return key + equals_sign + without_secrets(value)
    return override


def secret_environment(recipe: Recipe, *keys: str) -> dict[str, str]:
    """Returns the environment variable that passes the whole URLs under `keys` to a job, secrets and all.

    The job needs it because a stored copy of the recipe has its URLs without their secrets.
    """
    urls = {"tracking.uri": recipe.tracking.uri, "cache.dir": recipe.cache.url or ""}
    overrides = [f"{key}={urls[key]}" for key in keys if urls[key] != without_secrets(urls[key])]
    return {PRIVATE_OVERRIDES: "\n".join(overrides)}
