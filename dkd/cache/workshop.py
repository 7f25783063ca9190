"""A part's folder while a job works on it: what is finished, and how it becomes a finished part.

A finished shard has a receipt with its checksum, in `build/` or in the manifest. A job writes every shard
that has no receipt or does not match it, so building, resuming and repairing are the same work.
"""

import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from dkd import digests
from dkd.cache.fingerprint import refuse_stale
from dkd.cache.format import (
    ASSETS,
    BUILD,
    MANIFEST,
    RECEIPTS,
    STARTED,
    Ingredients,
    Manifest,
    Shard,
    Split,
    Started,
    index_name,
    prefixes_name,
    shard_name,
)
from dkd.cache.inspection import is_intact
from dkd.cache.shard import index_rows, prefix_checksums, write_shard
from dkd.errors import UserError
from dkd.storage import atomic, discard, give_usual_mode, write_text
from dkd.task import Sample


@dataclass(frozen=True)
class Span:
    """The records that one shard is made from."""

    split: str
    number: int
    first: int
    records: int
    estimated_bytes: int

    @property
    def name(self) -> str:
        return shard_name(self.split, self.number)


@dataclass(frozen=True)
class Workshop:
    folder: Path
    ingredients: Ingredients
    remedy: str

    def refuse_other_contents(self) -> None:
        has_files = any(not path.name.startswith(".") for path in self.folder.glob("*"))
        # In the order in which a job that is at work here makes them.
        if has_files and not any((self.folder / name).exists() for name in (STARTED, MANIFEST)):
            raise UserError(f"{self.folder} holds files and is not a cache. Choose a new folder for the cache.")

    def receipts(self) -> list[Shard]:
        """The shards that earlier jobs finished. Those of other ingredients are refused, never replaced."""
        if (self.folder / MANIFEST).exists():
            manifest = Manifest.read(self.folder / MANIFEST)
            refuse_stale(self.folder, manifest.ingredients, self.ingredients, self.remedy)
            return manifest.shards()
        if paths := self._receipt_paths():
            refuse_stale(self.folder, Started.read(self.folder / STARTED).ingredients, self.ingredients, self.remedy)
        return [Shard.model_validate_json(path.read_bytes()) for path in paths]

    def is_closed(self) -> bool:
        """Whether the manifest is there, with each index and asset as it says."""
        if not (self.folder / MANIFEST).exists() or (self.folder / BUILD).exists():
            return False
        files = Manifest.read(self.folder / MANIFEST).files
        return all(is_intact(self.folder / name, sha256) for name, sha256 in files.items())

    def has_whole_assets(self) -> bool:
        if not (self.folder / MANIFEST).exists():
            return (self.folder / ASSETS).is_dir()
        files = Manifest.read(self.folder / MANIFEST).files
        return all(is_intact(self.folder / name, files[name]) for name in files if name.startswith(f"{ASSETS}/"))

    def open(self, assets: Path | None, finished: Iterable[Shard]) -> None:
        """Without new `assets`, the folder keeps its own."""
        started = Started(format_version=self.ingredients.format_version, ingredients=self.ingredients)
        if (self.folder / BUILD).exists():
            started.write(self.folder / STARTED)
        else:
            with atomic(self.folder / BUILD) as build:
                started.write(build / Path(STARTED).name)
        for shard in finished:
            self._write_receipt(shard)
        if assets:
            with atomic(self.folder / ASSETS) as scratch:
                shutil.copytree(assets, scratch)
                give_usual_mode(scratch)
        (self.folder / MANIFEST).unlink(missing_ok=True)

    def store(self, span: Span, samples: list[Sample | None], counts: Counter[str]) -> None:
        dtype = self.ingredients.settings["cache.dtype"]
        shard = write_shard(self.folder / span.name, span.first, samples, counts, dtype)
        if shard.samples:
            rows = index_rows(self.folder / span.name, span.number)
            _save([rows], self._note(span.name, "npy"))
            _save([prefix_checksums(self.folder / span.name, rows)], self._note(span.name, "prefixes.npy"))
        self._write_receipt(shard)

    def void_receipts(self) -> None:
        for path in self._receipt_paths():
            path.unlink()

    def splits(self, spans: list[Span]) -> dict[str, Split]:
        return {
            name: Split.of([Shard.model_validate_json(self._note(span.name, "json").read_bytes()) for span in group])
            for name, group in groupby(spans, key=lambda span: span.split)
        }

    def close(self, splits: dict[str, Split]) -> None:
        for name, split in splits.items():
            self._write_index(name, split)
        assets = sorted(path for path in (self.folder / ASSETS).rglob("*") if path.is_file())
        files = [*assets, *(self.folder / name(split) for split in splits for name in (index_name, prefixes_name))]
        Manifest(
            format_version=self.ingredients.format_version,
            fingerprint=self.ingredients.fingerprint,
            ingredients=self.ingredients,
            splits=splits,
            files={path.relative_to(self.folder).as_posix(): digests.of_file(path) for path in files},
        ).write(self.folder / MANIFEST)
        discard(self.folder / BUILD)

    def _write_index(self, name: str, split: Split) -> None:
        index, prefixes = [], []
        for number, shard in enumerate(split.shards):
            if shard.samples:
                path = self.folder / shard.name
                rows, checksums = (self._note(shard.name, suffix) for suffix in ("npy", "prefixes.npy"))
                index.append(np.load(rows) if rows.exists() else index_rows(path, number))
                prefixes.append(np.load(checksums) if checksums.exists() else prefix_checksums(path, index[-1]))
        _save(index, self.folder / index_name(name))
        _save(prefixes, self.folder / prefixes_name(name))

    def _write_receipt(self, shard: Shard) -> None:
        write_text(self._note(shard.name, "json"), shard.model_dump_json())

    def _receipt_paths(self) -> list[Path]:
        return sorted((self.folder / BUILD).glob(RECEIPTS))

    def _note(self, shard: str, suffix: str) -> Path:
        return self.folder / BUILD / f"{shard}.{suffix}"


def _save(blocks: list[np.ndarray], path: Path) -> None:
    """As one array. Joining them first would double the memory."""
    header = np.lib.format.header_data_from_array_1_0(blocks[0])
    header["shape"] = (sum(map(len, blocks)), *blocks[0].shape[1:])
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(block.tobytes() for block in blocks)
