"""Reads a recipe from its YAML file, the recipes that it is based on, and dotted overrides.

A value stays text until its key's type reads it. So `1e-4` is a rate, `no` is Norwegian, and a folder may be
called `007` or `${x`.
"""

import difflib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from typing import Any, TypeVar, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from dkd.config import moved
from dkd.config.recipe import Recipe, Section, flatten, nest
from dkd.errors import UserError
from dkd.io.text_yaml import read_yaml
from dkd.io.urls import without_secrets

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

PRIVATE_OVERRIDES = "DKD_PRIVATE_OVERRIDES"
"""A variable that holds further overrides, a line each, which a command line would show to every user."""

S = TypeVar("S", bound=Section)
Settings = dict[str, tuple[Any, str]]
"""For each dotted key, its value and where that was written."""


def read_settings(path: Path, overrides: Sequence[str] = ()) -> Settings:
    return merge(read_file(path), parse_overrides([*os.environ.get(PRIVATE_OVERRIDES, "").splitlines(), *overrides]))


def parse_overrides(overrides: Sequence[str]) -> Settings:
    return dict(map(_parse_override, overrides))


def is_sweep(settings: Settings) -> bool:
    return "recipe" in settings


def public_override(override: str) -> str:
    """Without the secrets of a URL."""
    key, equals, value = override.partition("=")
    return key + equals + without_secrets(value) if "://" in value or key == "tracking.uri" else override


def private_overrides(recipe: Recipe, *keys: str) -> dict[str, str]:
    """A recipe's copy holds no password, so a job gets those of these keys in its environment."""
    urls = {"tracking.uri": recipe.tracking.uri, "cache.dir": recipe.cache.url or ""}
    secret = [key for key in keys if urls[key] != without_secrets(urls[key])]
    return {PRIVATE_OVERRIDES: "\n".join(f"{key}={urls[key]}" for key in secret)}


def to_yaml(section: Section, **more: Any) -> str:
    values = section.model_dump(mode="json") | more
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=sys.maxsize)  # A path stays on one line.


@cache
def installed_tasks() -> EntryPoints:
    return entry_points(group="dkd.tasks")


def shipped_names(*folders: str) -> list[str]:
    paths = (path for folder in folders or installed_tasks().names for path in SHIPPED.glob(f"{folder}/*.yaml"))
    return sorted(f"{path.parent.name}/{path.stem}" for path in paths)


def find(name: str, beside: Path = Path()) -> Path:
    for path in (beside / name, SHIPPED / f"{name}.yaml"):
        if path.is_file():
            return path
    shipped = ", ".join([*shipped_names(), *shipped_names("sweeps")])
    raise UserError(f"There is no recipe or sweep {name!r}. Give a YAML file, or one of: {shipped}.")


def read_file(path: Path, children: tuple[Path, ...] = ()) -> Settings:
    """A file of settings, on top of those that it is based on."""
    if path.resolve() in children:
        raise UserError(f"{path} is based on itself. Remove its `base`.")
    tree = read_yaml(path)
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold keys and values, each as `key: value`.")
    base = tree.pop("base", None)
    inherited = read_file(find(str(base), path.parent), (*children, path.resolve())) if base else {}
    return merge(inherited, {key: (value, str(path)) for key, value in moved.follow(path, flatten(tree)).items()})


def _parse_override(override: str) -> tuple[str, tuple[Any, str]]:
    key, equals, text = override.partition("=")
    if not equals or "://" in key:
        raise UserError(f"{without_secrets(override)!r} is not an override. Write key=value, such as train.steps=100.")
    return key, (None if text == "null" else text, "the overrides")


def merge(under: Settings, over: Settings) -> Settings:
    """Setting one of two alternatives, such as the lengths of a training section, clears the other."""
    given = [key.rpartition(".") for key, (value, _) in over.items() if value not in (None, "", 0, "0")]
    cleared = {
        f"{section}.{name}"
        for section, _, own in given
        for pair in (("steps", "epochs"), ("warmup_steps", "warmup_ratio"))
        for name in pair
        if section.endswith("train") and own in pair
    }
    return {key: setting for key, setting in under.items() if key not in cleared} | over


def validate(
    recipe_type: type[S], settings: Settings, name: str, sections: Sequence[str] = (), other_keys: Sequence[str] = ()
) -> S:
    types = {key: field.annotation for key, field in leaf_fields(recipe_type)}
    values: dict[str, Any] = {}
    for key, (value, origin) in settings.items():
        if get_origin(types.get(key.rpartition(".")[0])) is dict:
            values |= {} if value is None else {key: value}
            continue
        if key not in types or get_origin(types[key]) is dict:
            if key in types and value is not None:
                raise UserError(f"{origin}: {key} is a table. Set an entry of it, as {key}.NAME=VALUE.")
            if not any(f"{known}.".startswith(f"{key}.") for known in types):
                raise UserError(f"{origin}: unknown key {key}. Did you mean {_nearest(key, [*types, *other_keys])}?")
            if value is not None:
                raise UserError(f"{origin}: {key} is a section. Set a key in it, as {_nearest(key, types)}.")
            continue
        if isinstance(value, str) and get_origin(types[key]) in (list, tuple):
            value = split_list(value)
        values[key] = value
    try:
        return recipe_type.model_validate({section: {} for section in sections} | nest(values))
    except ValidationError as error:
        raise UserError("\n".join(_explain(error, settings, name))) from None


def split_list(text: str) -> list[str]:
    return [item.strip(" '\"") for item in text.strip("[]").split(",") if item.strip()]


def leaf_fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from leaf_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", field


def _nearest(key: str, known: Iterable[str]) -> str:
    same_leaf = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    return difflib.get_close_matches(key, same_leaf or list(known), n=1, cutoff=0)[0]


def _explain(error: ValidationError, settings: Settings, name: str) -> Iterator[str]:
    for problem in error.errors():
        key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part != "[key]")
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if key in settings:
            value, origin = settings[key]
            value = without_secrets(value) if isinstance(value, str) and "://" in value else value
            yield f"{origin}: {key} is {value!r}: {reason}."
        elif problem["type"] == "missing":
            yield f"{name}: {key} is not set. Add it to the recipe, or give {key}=VALUE."
        else:
            yield f"{name}: {reason}."
