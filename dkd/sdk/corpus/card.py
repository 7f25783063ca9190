"""Reads which files each subset and split has from the `configs` in the YAML header of a data set's README.md."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from dkd.errors import UserError, first_line

_HEADER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)
_CONFIGS = re.compile(r"^configs:", re.MULTILINE)


@dataclass(frozen=True)
class CardSubset:
    """One of a README's `configs`."""

    name: str
    is_default: bool
    folder: str
    """The folder from which its patterns start."""
    patterns: dict[str, list[str]]
    """Each split's globs. If there are none, the splits are found in `folder` by their names."""


def read_card(readme: Path) -> list[CardSubset]:
    """Returns the subsets that a README lists. One without a header, or without `configs` in it, lists none."""
    header = _HEADER.match(readme.read_text(encoding="utf-8-sig", errors="replace"))
    if header is None or not _CONFIGS.search(header[1]):
        return []

    try:
        return _read_subsets(header[1])
    except (yaml.YAMLError, RecursionError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"{readme}: the `configs` in its header cannot be read ({first_line(error)}). "
            "Fix them, or name each split's files with data.files.SPLIT=GLOB."
        ) from None


@lru_cache(maxsize=4)
def _read_subsets(header: str) -> list[CardSubset]:
    """Parses a header. That can take a second for hundreds of subsets, and every search for a split needs it."""
    # This loader keeps every value as text, so that the subset `no` is Norwegian.
    configs = yaml.load(header, yaml.BaseLoader)["configs"]
    # Old cards have just a list of names here, which says nothing about files.
    return [_read_subset(config) for config in configs if not isinstance(config, str)]


def _read_subset(config: dict[str, Any]) -> CardSubset:
    name = _text(config.get("config_name", "default"))
    is_default = name == "default" or _text(config.get("default", "")).lower() == "true"

    data_files = config.get("data_files") or []
    if isinstance(data_files, dict):
        data_files = [{"split": split, "path": path} for split, path in data_files.items()]

    patterns: dict[str, list[str]] = {}
    for entry in _as_list(data_files):
        if isinstance(entry, str):  # Files that are given no split are all for training.
            entry = {"split": "train", "path": entry}
        patterns.setdefault(_text(entry["split"]), []).extend(map(_inner_path, _as_list(entry["path"])))
    return CardSubset(name, is_default, _inner_path(config.get("data_dir", "")), patterns)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a list or a mapping stands where a name should")
    return value


def _inner_path(value: Any) -> str:
    """Returns a path of the card's, and refuses one that leads out of the data set."""
    path = _text(value)
    if path.startswith(("/", "~")) or ".." in Path(path).parts:
        raise TypeError(f"{path} is outside the data set")
    return path
