"""Keeps a run or a sweep as it began, where a later default or a later shipped recipe would change it."""

from pathlib import Path
from typing import Any

from dkd.config.files import SHIPPED_FOLDER, Entry, Settings, leaf_fields
from dkd.config.recipe import Recipe, flatten
from dkd.io.paths import expand_user
from dkd.io.text_yaml import read_yaml

_MAX_TRIAL_DEPTH = 3
_FITTED_KEYS = ("train.warmup_steps", "train.validate_every", "data.holdout")
"""The keys that may be `auto`. The recipes and defaults that now have that value used to have numbers."""


def with_earlier_defaults(recipe_type: type[Recipe], settings: Settings) -> Settings:
    """Returns the settings, with each unset key of `EARLIER_DEFAULTS` as the run or sweep at `output` has it.

    A stored recipe that lacks such a key was written before the key existed, and so gets the earlier default. A key
    that dkd, and not the user, has set to `auto` also gets its stored value.
    """
    unset_keys = [key for key in recipe_type.earlier_defaults() if key not in settings]
    unset_keys += _keys_left_to_dkd(recipe_type, settings)
    output = settings["output"].value if "output" in settings else None
    if not unset_keys or not isinstance(output, str | Path):
        return settings

    stored_file = _find_stored_recipe(expand_user(output).absolute())
    if stored_file is None:
        return settings
    tree = read_yaml(stored_file)
    stored_values: dict[str, Any] = recipe_type.earlier_defaults() | (flatten(tree) if isinstance(tree, dict) else {})
    return settings | {key: Entry(stored_values[key], str(stored_file)) for key in unset_keys if key in stored_values}


def _keys_left_to_dkd(recipe_type: type[Recipe], settings: Settings) -> list[str]:
    """Returns those of the `_FITTED_KEYS` that are `auto` by default, or because a shipped recipe says so."""
    keys = []
    for key, field in leaf_fields(recipe_type):
        if key not in _FITTED_KEYS:
            continue
        if key in settings:
            value, origin = settings[key]
            is_left = value == "auto" and Path(origin).is_relative_to(SHIPPED_FOLDER)
        else:
            is_replaced = key == "train.warmup_steps" and "train.warmup_ratio" in settings
            is_left = field.default == "auto" and not is_replaced
        if is_left:
            keys.append(key)
    return keys


def _find_stored_recipe(output: Path) -> Path | None:
    """Returns the recipe of the run in the folder `output`, or else of the sweep whose folder it is or is in."""
    candidates = [(output / "run.json", output / "recipe.yaml")]
    for folder in (output, *output.parents[:_MAX_TRIAL_DEPTH]):
        candidates.append((folder / "sweep.json", folder / "base.yaml"))

    for marker, recipe in candidates:
        try:
            if marker.is_file() and recipe.is_file():
                return recipe
        except (OSError, ValueError):  # A path that cannot be a run is refused later, with a better message.
            return None
    return None
