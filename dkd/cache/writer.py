"""A column's folder while a job works on it: what is finished, and how it becomes a finished column.

A finished shard has a receipt with its checksum, in `build/` or in the manifest. A job writes every shard
that has no receipt or does not match it, so building, resuming and repairing are the same work.
"""

import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from dkd.cache import format
from dkd.cache.fingerprint import refuse_stale
from dkd.cache.format import ASSETS, BUILD, MANIFEST, STARTED, FingerprintInputs, Manifest, Shard, Split, Started
from dkd.cache.inspection import is_intact
from dkd.cache.shard import index_rows, prefix_checksums, write_shard
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import atomic, discard, give_usual_mode, write_text
from dkd.sdk.teacher import Sample


@dataclass(frozen=True)
class ShardSpec:
    """The records that one shard is made from."""

    split: str
    number: int
    first: int
    records: int
    estimated_bytes: int

    @property
    def name(self) -> str:
        return f"{self.split}-{self.number:06d}.tar"


@dataclass(frozen=True)
class CacheWriter:
    folder: Path
    inputs: FingerprintInputs
    remedy: str
    dtypes: Mapping[str, str]

    def refuse_other_contents(self) -> None:
        has_files = any(not path.name.startswith(".") for path in self.folder.glob("*"))
        # In the order in which a job that is at work here makes them.
        if has_files and not any((self.folder / name).exists() for name in (STARTED, MANIFEST)):
            raise UserError(f"{self.folder} holds files and is not a cache. Choose a new folder for the cache.")

    def receipts(self) -> list[Shard]:
        """The shards that earlier jobs finished. Those of another fingerprint are refused, never replaced."""
        if (self.folder / MANIFEST).exists():
            manifest = Manifest.read(self.folder / MANIFEST)
            refuse_stale(self.folder, manifest.ingredients, self.inputs, self.remedy)
            return manifest.shards()
        if paths := self._receipt_paths():
            refuse_stale(self.folder, Started.read(self.folder / STARTED).ingredients, self.inputs, self.remedy)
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
        started = Started(format_version=self.inputs.format_version, ingredients=self.inputs)
        if (self.folder / BUILD).exists():
            started.write(self.folder / STARTED)
        else:
            with atomic(self.folder / BUILD) as build:
                started.write(build / Path(STARTED).name)
        self.add_receipts(finished)
        if assets:
            with atomic(self.folder / ASSETS) as scratch:
                shutil.copytree(assets, scratch)
                give_usual_mode(scratch)
        (self.folder / MANIFEST).unlink(missing_ok=True)

    def store(self, spec: ShardSpec, keys: Sequence[int], samples: list[Sample | None], counts: Counter[str]) -> None:
        dtype = self.inputs.settings["cache.dtype"]
        shard = write_shard(self.folder / spec.name, keys, samples, counts, dtype, self.dtypes)
        if shard.samples:
            rows = index_rows(self.folder / spec.name, spec.number)
            _save([rows], self._build_file(spec.name, "npy"))
            _save([prefix_checksums(self.folder / spec.name, rows)], self._build_file(spec.name, "prefixes.npy"))
        self._write_receipt(shard)

    def add_receipts(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self._write_receipt(shard)

    def void_receipts(self) -> None:
        for path in self._receipt_paths():
            path.unlink()

    def splits(self, specs: list[ShardSpec]) -> dict[str, Split]:
        return {
            name: Split.of(
                [Shard.model_validate_json(self._build_file(spec.name, "json").read_bytes()) for spec in group]
            )
            for name, group in groupby(specs, key=lambda spec: spec.split)
        }

    def has_changed_lengths(self, name: str, split: Split) -> bool:
        """Whether a shard that was written again has samples of other lengths than the split's earlier index."""
        try:
            earlier = np.load(self.folder / format.index_name(name), mmap_mode="r")
        except (OSError, ValueError, EOFError):
            return False
        for number, shard in enumerate(split.shards):
            rows = self._build_file(shard.name, "npy")
            earlier_lengths = earlier["lengths"][earlier["shard"] == number]
            if rows.exists() and not np.array_equal(np.load(rows)["lengths"], earlier_lengths):
                return True
        return False

    def close(self, splits: dict[str, Split]) -> None:
        for name, split in splits.items():
            self._write_index(name, split)
        assets = sorted(path for path in (self.folder / ASSETS).rglob("*") if path.is_file())
        indexes = [self.folder / name(split) for split in splits for name in (format.index_name, format.prefixes_name)]
        Manifest(
            format_version=self.inputs.format_version,
            fingerprint=self.inputs.fingerprint,
            ingredients=self.inputs,
            splits=splits,
            files={path.relative_to(self.folder).as_posix(): digests.of_file(path) for path in assets + indexes},
        ).write(self.folder / MANIFEST)
        discard(self.folder / BUILD)

    def _write_index(self, name: str, split: Split) -> None:
        index, prefixes = [], []
        for number, shard in enumerate(split.shards):
            if shard.samples:
                path = self.folder / shard.name
                rows, checksums = (self._build_file(shard.name, suffix) for suffix in ("npy", "prefixes.npy"))
                index.append(np.load(rows) if rows.exists() else index_rows(path, number))
                prefixes.append(np.load(checksums) if checksums.exists() else prefix_checksums(path, index[-1]))
        _save(index, self.folder / format.index_name(name))
        _save(prefixes, self.folder / format.prefixes_name(name))

    def _write_receipt(self, shard: Shard) -> None:
        write_text(self._build_file(shard.name, "json"), shard.model_dump_json())

    def _receipt_paths(self) -> list[Path]:
        return sorted((self.folder / BUILD).glob(format.RECEIPTS))

    def _build_file(self, shard: str, suffix: str) -> Path:
        return self.folder / BUILD / f"{shard}.{suffix}"


def _save(blocks: list[np.ndarray], path: Path) -> None:
    """As one array. Joining them first would double the memory."""
    header = np.lib.format.header_data_from_array_1_0(blocks[0])
    header["shape"] = (sum(map(len, blocks)), *blocks[0].shape[1:])
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(block.tobytes() for block in blocks)
