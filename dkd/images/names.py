"""How users' files name their images, and which photograph or stored features each name leads to."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable
from copy import copy
from pathlib import Path
from typing import Self

PHOTOGRAPHS = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif", ".tif", ".tiff", ".bmp", ".gif")
_NUMBER = re.compile(r"(COCO_[\w-]+_)?([0-9]+)")


def image_name(given: str) -> str:
    """An image's folders and its id. `132417`, `COCO_train2014_000000132417` and `000000132417.jpg` are one id."""
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", given).strip())
    folders, last = [part for part in parts[:-1] if part not in ("", ".", "..")], parts[-1]
    stem = Path(last).stem if last.lower().endswith(PHOTOGRAPHS) else last
    if number := _NUMBER.fullmatch(stem):
        folders, stem = [] if number[1] else folders, str(int(number[2]))  # COCO's ids need no folder to be unique.
    return "/".join([*folders, stem])


def image_id(name: str) -> str:
    return name.rpartition("/")[2]


def may_be_same(one: str, other: str) -> bool:
    """Whether one name is the end of the other, as a relative path is of an absolute one."""
    return f"/{one}".endswith(f"/{other}") or f"/{other}".endswith(f"/{one}")


class ImageNames:
    """A set of images. The cache knows each by a key: its id, or its whole name if another has that id."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_id: dict[str, list[str]] = defaultdict(list)
        self._only: Container[str] | None = None
        for name in dict.fromkeys(names):
            self._by_id[image_id(name)].append(name)

    @property
    def has_repeated_ids(self) -> bool:
        return any(len(names) > 1 for names in self._by_id.values())

    def key(self, name: str) -> str:
        return name if len(self._by_id[image_id(name)]) > 1 else image_id(name)

    def only(self, keys: Container[str]) -> Self:
        """The same images, of which `find` gives only these."""
        some = copy(self)
        some._only = keys
        return some

    def has(self, name: str) -> bool:
        return name in self._by_id.get(image_id(name), ())

    def like(self, name: str) -> list[str]:
        """Those that may be the image of that name."""
        return [own for own in self._by_id.get(image_id(name), ()) if may_be_same(own, name)]

    def find(self, stored: str, folder: str = "") -> str | None:
        """The key of the one image that a file of this name, in this folder, can be."""
        candidates = [stored] if self.has(stored) else self._by_id.get(image_id(stored), [])
        found = [name for name in candidates if name == stored or may_be_same(name, folder + stored)]
        key = self.key(found[0]) if len(found) == 1 else None
        return key if self._only is None or key in self._only else None
