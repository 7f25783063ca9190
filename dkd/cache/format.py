"""Describes the files in a column's folder. A cache has such a folder for each of its columns.

manifest.json        written last: a column without it is unfinished
SPLIT-000000.tar     samples, each a `.json` member and a `.FIELD.npy` member for each array
SPLIT.index.npy      where each sample is, its lengths and its checksum
SPLIT.prefixes.npy   optional: a sample's checksum up to the end of each member, for reading only its first members
SPLIT.keys.npy       optional: the digest of each of the teacher's inputs, by which a later cache finds its output
assets/              what a student starts from
left-out.journal     optional: the teacher's outputs for the records that were left out
build/               only while a job runs: its fingerprint, a receipt for each finished shard, and journals

The fields of the pydantic models here are the keys of stored files, and so keep their names.
"""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import AfterValidator, BaseModel

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.storage import JsonDocument

MANIFEST = "manifest.json"
ASSETS = "assets"
BUILD = "build"
STARTED = f"{BUILD}/started.json"
RECEIPTS = "*.tar.json"
JOURNALS = "*.journal"
LEFT_OUT = "left-out.journal"
VERSION_PREFIX = "version-"
VERSION_PATTERN = VERSION_PREFIX + "[0-9a-f]" * 6
"""A glob for the folder of a later version, inside a cache that `cache.dir` names."""
REVISION = 1
"""The revision of the code that writes columns. It rises when a release mends a fault that stored columns may hold."""


def _refuse_outside_path(name: str) -> str:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise ValueError(f"{name} is outside the cache")
    return name


RelativePath = Annotated[str, AfterValidator(_refuse_outside_path)]
"""A name in a manifest that dkd makes a path of. It is checked, since the manifest may be untrusted."""


class FingerprintInputs(BaseModel):
    """Everything that shapes a column."""

    settings: dict[str, Any]
    """The values that shape the column, mostly under their dotted recipe keys."""
    sources: dict[str, Source]
    """The files, models and other columns that it is made from, under the names that messages give them."""
    format_version: int = 1
    revision: int = 0
    """The `REVISION` that began the column. It is no part of the fingerprint."""
    teacher_identity: str | None = None
    """The digest of `Column.teacher_identity`, if the column stores keys. It is no part of the fingerprint either."""

    @property
    def fingerprint(self) -> str:
        source_digests = {key: source.digest for key, source in self.sources.items()}
        values: list[object] = [self.settings, source_digests]
        if self.format_version != 1:  # The fingerprints of version 1 do not include it, and must not change.
            values.append(self.format_version)
        return digests.of_values(values)


class Started(JsonDocument):
    """The content of `build/started.json`, which says what an unfinished column is being made from."""

    NEWEST_VERSION: ClassVar[int] = 2

    ingredients: FingerprintInputs


class FieldStats(BaseModel):
    """The stored type of one array, and its total size in a shard."""

    dtype: str
    bytes: int


class Shard(BaseModel):
    """Describes a finished shard. It is the shard's receipt while the job runs, and then a part of the manifest."""

    name: RelativePath
    sha256: str
    bytes: int
    records: int
    """The number of records that were read for the shard, including those that were left out."""
    samples: int
    fields: dict[str, FieldStats]
    """The type and size of each of the samples' arrays, by its name."""
    counts: dict[str, int]
    """How much the preprocessor left out, cut or did not know, by reason."""


class Split(BaseModel):
    """Describes one split of a column."""

    samples: int
    fields: list[str]
    """The names of each sample's arrays, sorted."""
    counts: dict[str, int | float]
    """How much was left out, cut or unknown, by reason."""
    shards: list[Shard]

    @classmethod
    def from_shards(cls, shards: list[Shard]) -> Self:
        fields: set[str] = set()
        counts: Counter[str] = Counter()
        for shard in shards:
            fields.update(shard.fields)
            counts += Counter(shard.counts)

        return cls(
            samples=sum(shard.samples for shard in shards),
            fields=sorted(fields),
            counts=dict(sorted(counts.items())),
            shards=shards,
        )


class Manifest(JsonDocument):
    """The content of `manifest.json`, which says what a finished column was made from and what it holds."""

    NEWEST_VERSION: ClassVar[int] = 2

    fingerprint: str
    ingredients: FingerprintInputs
    """What the fingerprint was computed from."""
    splits: dict[RelativePath, Split]
    files: dict[RelativePath, str]
    """The SHA-256 of each index and asset."""

    def shards(self) -> list[Shard]:
        """Returns the shards of every split."""
        return [shard for split in self.splits.values() for shard in split.shards]

    def checksums(self) -> dict[str, str]:
        """Returns the SHA-256 of every file of the column but the manifest, by its path in the folder."""
        return {shard.name: shard.sha256 for shard in self.shards()} | self.files

    def asset_checksums(self) -> dict[str, str]:
        """Returns the SHA-256 of every asset, by its path in the folder."""
        return {name: sha256 for name, sha256 in self.files.items() if name.startswith(f"{ASSETS}/")}


class UnbuiltCache(UserError):
    """Raised for a cache that the cache job can make, finish or repair."""


def damage_error(location: object, state: str) -> UnbuiltCache:
    """Returns the error for a cache's file, at a path or a URL, that is in a `state` such as "missing"."""
    upload_advice = "" if isinstance(location, Path) else " in a folder, and upload it again"
    return UnbuiltCache(f"{location} is {state}. Run `dkd cache RECIPE` to rebuild it{upload_advice}.")


def read_manifest(folder: Path) -> Manifest:
    """Returns the manifest of the column in `folder`, and refuses a column that is unfinished or absent."""
    if (folder / MANIFEST).exists():
        return Manifest.read(folder / MANIFEST)
    if (folder / STARTED).exists():
        raise UnbuiltCache(f"The cache {folder} is unfinished. Run `dkd cache RECIPE` to finish it.")
    raise UnbuiltCache(f"There is no cache in {folder}. Run `dkd cache RECIPE` first, or check cache.dir.")


def stored_inputs(folder: Path) -> FingerprintInputs | None:
    """Returns what the column in `folder` was made from, or None if it has no finished shard yet."""
    with suppress(FileNotFoundError):
        return Manifest.read(folder / MANIFEST).ingredients
    with suppress(FileNotFoundError):
        # The column is unfinished. Its inputs bind it only once some shard has a receipt.
        if any((folder / BUILD).glob(RECEIPTS)):
            return Started.read(folder / STARTED).ingredients
    return None


def index_name(split: str) -> str:
    return f"{split}.index.npy"


def prefixes_name(split: str) -> str:
    return f"{split}.prefixes.npy"


def keys_name(split: str) -> str:
    return f"{split}.keys.npy"


def receipt_path(folder: Path, shard: str) -> Path:
    """Returns where an unfinished column keeps a shard's receipt, which is written once the shard is whole."""
    return folder / BUILD / f"{shard}.json"


def shard_index_path(folder: Path, shard: str) -> Path:
    """Returns where an unfinished column keeps a shard's rows of the index."""
    return folder / BUILD / f"{shard}.npy"


def shard_prefixes_path(folder: Path, shard: str) -> Path:
    """Returns where an unfinished column keeps a shard's rows of the prefix checksums."""
    return folder / BUILD / f"{shard}.prefixes.npy"


def shard_keys_path(folder: Path, shard: str) -> Path:
    """Returns where an unfinished column keeps a shard's keys, whose rows count from the shard's first sample."""
    return folder / BUILD / f"{shard}.keys.npy"


def shard_journal_path(folder: Path, shard: str) -> Path:
    """Returns where an unfinished column keeps the outputs for a shard that the shard does not hold."""
    return folder / BUILD / f"{shard}.journal"


def repeats_journal_path(folder: Path, rank_index: int) -> Path:
    """Returns where a rank keeps the outputs that several shards of an unfinished column need."""
    return folder / BUILD / f"repeats-{rank_index}.shared.journal"


def repeats_journals_in(folder: Path) -> list[Path]:
    return sorted((folder / BUILD).glob("repeats-*.shared.journal"))


def journals_in(folder: Path) -> list[Path]:
    """Returns the journals of a column, whether it is finished or not."""
    return [*folder.glob(LEFT_OUT), *sorted((folder / BUILD).glob(JOURNALS))]


def index_type(length_count: int, array_count: int) -> np.dtype:
    """Returns the type of a row of the index, for samples that have so many lengths and arrays.

    A row describes one sample:

        shard     the number of its shard in the split
        offset    where its first tar header is in that shard, in bytes
        size      its length in bytes, with the tar headers and padding
        crc32     the checksum of those bytes
        lengths   its `Sample.lengths`
        members   the start and size, within those bytes, of its JSON and then of each array in order of name
    """
    return np.dtype(
        [
            ("shard", "<u4"),
            ("offset", "<u8"),
            ("size", "<u4"),
            ("crc32", "<u4"),
            ("lengths", "<u4", (length_count,)),
            ("members", "<u4", (1 + array_count, 2)),
        ]
    )
