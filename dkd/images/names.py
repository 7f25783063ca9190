"""How users' files name their images, and which photograph or stored features each name leads to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable
from copy import copy
from pathlib import Path
from typing import Self

PHOTOGRAPH_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff", ".bmp", ".gif")
_NUMBER = re.compile(r"(COCO_[\w-]+_)?([0-9]+)")


def image_name(given: str) -> str:
    """Returns the normal form of an image's name: its folders and its id.

    `132417`, `COCO_train2014_000000132417` and `000000132417.jpg` are one id.
    """
    *folders, stem = re.split(r"[/\\]", unicodedata.normalize("NFC", given).strip())
    folders = [folder for folder in folders if folder not in ("", ".", "..")]
    if stem.lower().endswith(PHOTOGRAPH_SUFFIXES):
        stem = Path(stem).stem

    match = _NUMBER.fullmatch(stem)
    if match:
        coco_prefix, digits = match.groups()
        stem = str(int(digits))  # This drops the leading zeros.
        if coco_prefix:  # COCO's ids need no folder to be unique.
            folders = []
    return "/".join([*folders, stem])


def image_id(name: str) -> str:
    """Returns an `image_name` without its folders."""
    return name.rpartition("/")[2]


def may_be_same(first: str, second: str) -> bool:
    """Returns whether one name is the end of the other, as a relative path is of an absolute one."""
    return f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}")


class ImageNames:
    """A set of images, by their `image_name`. The cache knows each image by its `key`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_id: dict[str, list[str]] = defaultdict(list)
        self._findable_keys: Container[str] | None = None
        for name in dict.fromkeys(names):
            self._by_id[image_id(name)].append(name)

    @property
    def has_repeated_ids(self) -> bool:
        return any(len(names) > 1 for names in self._by_id.values())

    def key(self, name: str) -> str:
        """Returns the image's id, or its whole name if another image in the set has the same id."""
        return name if len(self._by_id[image_id(name)]) > 1 else image_id(name)

    def only(self, keys: Container[str]) -> Self:
        """Returns a copy with the same images and keys, whose `find` gives only these keys."""
        restricted = copy(self)
        restricted._findable_keys = keys
        return restricted

    def has(self, name: str) -> bool:
        return name in self._by_id.get(image_id(name), ())

    def like(self, name: str) -> list[str]:
        """Returns the names in this set that may stand for the same image as `name`."""
        return [candidate for candidate in self._by_id.get(image_id(name), ()) if may_be_same(candidate, name)]

    def find(self, stored_name: str, folder: str = "") -> str | None:
        """Returns the key of the one image in this set that a photograph or a row of features can be, or else None.

        `stored_name` is the `image_name` of that file or row. `folder`, which ends in a slash, is put before that
        name, so that an image in this set that names another folder does not match.
        """
        candidates = [stored_name] if self.has(stored_name) else self._by_id.get(image_id(stored_name), [])
        matches = [name for name in candidates if name == stored_name or may_be_same(name, folder + stored_name)]
        if len(matches) != 1:
            return None

        key = self.key(matches[0])
        return key if self._findable_keys is None or key in self._findable_keys else None
