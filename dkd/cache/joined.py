"""A recipe's cache as a whole: its finished parts, and their samples joined by key."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from dkd import digests
from dkd.cache.fingerprint import Stale, ingredients, refuse_stale
from dkd.cache.format import ASSETS, MANIFEST, Manifest, Unbuilt, damaged, read_manifest
from dkd.cache.reader import SplitReader
from dkd.cache.remote import Range, Remote
from dkd.progress import Progress, log
from dkd.recipe import Recipe
from dkd.task import Assets, Fields, Part, Record, Sample, Task


@dataclass(frozen=True)
class Parts:
    folder: Path
    manifests: dict[str, Manifest] = field(default_factory=dict)
    remote: Remote | None = None
    """Where the shards are, if not in the folder."""

    @property
    def fingerprint(self) -> str:
        """Of these parts alone: others in the folder do not bind a run."""
        each = {name: manifest.fingerprint for name, manifest in self.manifests.items()}
        return each[""] if "" in each else digests.of_values([each])

    @property
    def assets(self) -> Assets:
        return {name: self.folder / name / ASSETS for name in self.manifests}

    def reader(self, name: str, split: str) -> SplitReader:
        remote = self.remote / name if self.remote else None
        return SplitReader(self.folder / name, split, self.manifests[name].splits[split], remote)

    def stored(self, split: str) -> Fields:
        return {name: manifest.splits[split].fields for name, manifest in self.manifests.items()}


class JoinedReader:
    def __init__(self, parts: Parts, split: str, fields: Fields) -> None:
        self.fields, self.readers = fields, {name: parts.reader(name, split) for name in fields}
        self.shard_samples = [shard.samples for shard in next(iter(self.readers.values())).split.shards]
        each = [reader.index["lengths"] for reader in self.readers.values()]
        self._lengths = each[0] if len(each) == 1 else np.hstack(each)

    def __len__(self) -> int:
        return sum(self.shard_samples)

    def lengths(self) -> np.ndarray:
        """samples × the kinds of every part"""
        return self._lengths

    def read(
        self,
        rows: Sequence[int],
        fields: Fields | None = None,
        chosen: Iterable[tuple[int, ...]] | None = None,
        unused_parts: Callable[[Sample], Container[str]] = lambda _: (),
    ) -> list[Sample]:
        """With only these `fields`, if given, and without each sample's `unused_parts`."""
        lengths = map(tuple, self._lengths[list(rows)].tolist())
        samples = [Sample({}, {}, *known) for known in zip(lengths, chosen or repeat((0,)), strict=False)]
        unused = list(map(unused_parts, samples))
        # Where two parts have a key, the first one's value stands.
        for name, wanted in reversed(list((self.fields if fields is None else fields).items())):
            places = [place for place, parts in enumerate(unused) if name not in parts]
            for place, part in zip(places, self.readers[name].read([rows[one] for one in places], wanted), strict=True):
                samples[place].record.update(part.record)
                samples[place].arrays.update(part.arrays)
        return samples

    def records(self, rows: Sequence[int]) -> list[Record]:
        return [sample.record | sample.arrays for sample in self.read(rows)]

    def stream(self, size: int) -> Iterator[Record]:
        """Every record, read `size` at a time."""
        for chunk in self.chunks(size, 0, 1):
            yield from chunk
            Progress.moved()

    def chunks(self, size: int, first: int, every: int) -> Iterator[list[Record]]:
        """Of the chunks of `size` records, the `first` and `every` so many after it."""
        for start in range(first * size, len(self), every * size):
            yield self.records(range(start, min(start + size, len(self))))


def check_cache(task: Task[Any], only: Sequence[Part] | None = None, *, is_quiet: bool = False) -> Parts:
    """The recipe's parts, once they are known to be finished, current and complete."""
    url, absent = task.recipe.cache.url, list[str]()
    parts = Parts(task.cache_folder(), remote=Remote(url) if url else None)
    for part in only or task.parts():
        place = (parts.remote or parts.folder) / part.name
        wanted = ingredients(part, task.recipe.cache, parts.manifests, required=False)
        manifest = parts.manifests[part.name] = read_manifest(place) if isinstance(place, Path) else place.manifest()
        wanted = wanted.as_known_to(manifest.ingredients, part.optional_settings())
        refuse_stale(place, manifest.ingredients, wanted, part.remedy)
        _check_files(place, manifest) if isinstance(place, Path) else _check_shard_ends(place, manifest)
        absent += [key for key, source in wanted.sources.items() if source.digest is None]
    if absent and not is_quiet:
        names = ", ".join(dict.fromkeys(absent))
        log.warning(f"Going by the cache's manifest for what is not on this machine: {names}.")
    return parts


def is_from_same_data(task: Task[Any], earlier: Recipe, fingerprint: str) -> bool | None:
    """Whether the task's corpus and teacher are those that an `earlier` recipe's cache had, with this fingerprint.

    None where neither's cache is there to tell.
    """
    with suppress(Unbuilt, Stale):  # The job itself says that its own cache is stale.
        return check_cache(task, is_quiet=True).fingerprint == fingerprint
    if not isinstance(earlier.cache.dir, Path) or earlier.cache.dir == task.cache_folder():
        return None
    cache = task.recipe.cache.model_copy(update={"dir": earlier.cache.dir})
    with_earlier_cache = type(task)(task.recipe.model_copy(update={"cache": cache}))
    try:
        return check_cache(with_earlier_cache, is_quiet=True).fingerprint == fingerprint or None
    except Stale:
        stored = stored_parts(with_earlier_cache)
        return False if stored and stored.fingerprint == fingerprint else None
    except Unbuilt:
        return None


def stored_parts(task: Task[Any]) -> Parts | None:
    """The finished parts in the recipe's cache folder, whatever they were made from."""
    folder, names = task.cache_folder(), [part.name for part in task.parts()]
    if not all((folder / name / MANIFEST).exists() for name in names):
        return None
    return Parts(folder, {name: read_manifest(folder / name) for name in names})


def _check_files(folder: Path, manifest: Manifest) -> None:
    sizes = {shard.name: shard.bytes for shard in manifest.shards()}
    for name in (*manifest.files, *sizes):
        path = folder / name
        if not path.is_file():
            raise damaged(path, "missing")
        if path.stat().st_size != sizes[name] if name in sizes else digests.remembered(path) != manifest.files[name]:
            raise damaged(path, "damaged")


def _check_shard_ends(remote: Remote, manifest: Manifest) -> None:
    ends = [Range(shard.name, shard.bytes - 1, 1) for shard in manifest.shards()]
    for end, found in zip(ends, remote.read(ends), strict=True):
        if not found:
            raise damaged(remote / end.name, "cut short")
