"""What a column's folder holds. A cache has such a folder for each of its columns.

manifest.json        written last: a cache without it is unfinished
SPLIT-000000.tar     samples, each a `.json` member and a `.FIELD.npy` member for each array
SPLIT.index.npy      where each sample is, its lengths and its checksum
SPLIT.prefixes.npy   for reading only a sample's first members: its checksum up to the end of each. Optional.
assets/              what a student starts from
build/               only while a job runs: its fingerprint, and a receipt for each finished shard
"""

from collections import Counter
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator, BaseModel

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.storage import Document

MANIFEST, ASSETS, BUILD = "manifest.json", "assets", "build"
STARTED = f"{BUILD}/started.json"
RECEIPTS = "*.tar.json"
REVISION = 1
"""Of the code that writes columns. It rises with each release that mends a fault which stored columns may hold."""


def _inside(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} is outside the cache")
    return name


Inside = Annotated[str, AfterValidator(_inside)]
"""A name that dkd makes a path of. A stranger may have written it."""


class FingerprintInputs(BaseModel):
    """All that shapes a cache."""

    settings: dict[str, Any]
    sources: dict[str, Source]
    format_version: int = 1
    revision: int = 0
    """The `REVISION` that began the column. It is no part of the fingerprint."""

    @property
    def fingerprint(self) -> str:
        values: list[object] = [self.settings, {key: source.digest for key, source in self.sources.items()}]
        return digests.of_values(values if self.format_version == 1 else [*values, self.format_version])

    def as_known_to(self, stored: "FingerprintInputs | None", optional: Container[str]) -> "FingerprintInputs":
        """In the format of a cache that was begun with `stored`, and without what was added after that.

        That is the `optional` settings, and sources. One that may not even apply, and is absent here, is left out too.
        """
        if stored is None:
            return self
        settings = {key: value for key, value in self.settings.items() if key in stored.settings or key not in optional}
        is_first = stored.format_version == 1
        later = {key for key, source in self.sources.items() if source.digest is None or (is_first and key in optional)}
        sources = {key: source for key, source in self.sources.items() if key in stored.sources or key not in later}
        return stored.model_copy(update={"settings": settings, "sources": sources})


class Started(Document):
    NEWEST_VERSION: ClassVar[int] = 2

    ingredients: FingerprintInputs


class Field(BaseModel):
    dtype: str
    bytes: int


class Shard(BaseModel):
    name: Inside
    sha256: str
    bytes: int
    records: int
    """Read from the corpus, including those that were left out."""
    samples: int
    fields: dict[str, Field]
    counts: dict[str, int]


class Split(BaseModel):
    samples: int
    fields: list[str]
    counts: dict[str, int | float]
    """Of what was left out, cut or unknown."""
    shards: list[Shard]

    @classmethod
    def of(cls, shards: list[Shard]) -> "Split":
        return cls(
            samples=sum(shard.samples for shard in shards),
            fields=sorted({field for shard in shards for field in shard.fields}),
            counts=dict(sorted(sum((Counter(shard.counts) for shard in shards), Counter[str]()).items())),
            shards=shards,
        )


class Manifest(Document):
    NEWEST_VERSION: ClassVar[int] = 2

    fingerprint: str
    ingredients: FingerprintInputs
    splits: dict[Inside, Split]
    files: dict[Inside, str]
    """The SHA-256 of each index and asset."""

    def shards(self) -> list[Shard]:
        return [shard for split in self.splits.values() for shard in split.shards]

    def checksums(self) -> dict[str, str]:
        return {shard.name: shard.sha256 for shard in self.shards()} | self.files


class Unbuilt(UserError):
    """A cache that the cache job can make, finish or repair."""


def damaged(place: object, how: str) -> Unbuilt:
    upload = "" if isinstance(place, Path) else " in a folder, and upload it again"
    return Unbuilt(f"{place} is {how}. Run `dkd cache RECIPE` to rebuild it{upload}.")


def read_manifest(folder: Path) -> Manifest:
    if (folder / MANIFEST).exists():
        return Manifest.read(folder / MANIFEST)
    if (folder / STARTED).exists():
        raise Unbuilt(f"The cache {folder} is unfinished. Run `dkd cache RECIPE` to finish it.")
    raise Unbuilt(f"There is no cache in {folder}. Run `dkd cache RECIPE` first, or check cache.dir.")


def stored_inputs(folder: Path) -> FingerprintInputs | None:
    """Of the cache in this folder, if it has at least one finished shard."""
    with suppress(FileNotFoundError):
        return Manifest.read(folder / MANIFEST).ingredients
    with suppress(FileNotFoundError):
        if any((folder / BUILD).glob(RECEIPTS)):
            return Started.read(folder / STARTED).ingredients
    return None


def index_name(split: str) -> str:
    return f"{split}.index.npy"


def prefixes_name(split: str) -> str:
    return f"{split}.prefixes.npy"


def index_type(lengths: int, fields: int) -> np.dtype:
    """`members` has the start and size, within the sample, of its JSON and then of each field by name."""
    place = [("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4")]
    return np.dtype([*place, ("lengths", "<u4", (lengths,)), ("members", "<u4", (1 + fields, 2))])
