"""Manages a column's folder while a job works on it: what is finished, and how it becomes a finished column.

A finished shard has a receipt with its checksum, in `build/` or in the manifest. A job writes every shard
that has no receipt or does not match it, so building, resuming and repairing are the same work.
"""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dkd.cache import journal
from dkd.cache.fingerprint import refuse_stale
from dkd.cache.format import (
    ASSETS,
    BUILD,
    JOURNALS,
    LEFT_OUT,
    MANIFEST,
    RECEIPTS,
    STARTED,
    FingerprintInputs,
    Manifest,
    Shard,
    Split,
    Started,
    index_name,
    journals_in,
    keys_name,
    prefixes_name,
    receipt_path,
    repeats_journals_in,
    shard_index_path,
    shard_journal_path,
    shard_keys_path,
    shard_prefixes_path,
)
from dkd.cache.inspection import is_intact
from dkd.cache.keys import key_set
from dkd.cache.shard import index_rows, prefix_checksums, write_shard
from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.storage import apply_default_permissions, atomic_write, discard_folder, write_text_atomically
from dkd.sdk.teacher import Sample


@dataclass(frozen=True)
class ShardSpec:
    """Says which records one shard is made from."""

    split: str
    shard_number: int
    start: int
    """The index of its first record in the split."""
    records: int
    """The number of its records."""
    estimated_bytes: int

    @property
    def name(self) -> str:
        return f"{self.split}-{self.shard_number:06d}.tar"

    @property
    def rows(self) -> range:
        return range(self.start, self.start + self.records)


@dataclass(frozen=True)
class ProcessedShard:
    """A shard's samples, ready to be written."""

    spec: ShardSpec
    record_numbers: Sequence[int]
    """The index of each sample's record in the corpus."""
    samples: list[Sample | None]
    counts: Counter[str]
    keys: np.ndarray | None = None
    """The keys of the teacher's inputs, as `key_rows` gives them, if the column stores keys."""
    held_keys: frozenset[bytes] = frozenset()
    """The keys of the outputs that the samples hold, which the shard's journal then no longer needs."""


@dataclass(frozen=True)
class ColumnWriter:
    """Writes a column's folder: `open` it, `store` each shard, and `close` it. Any rank may call `store`."""

    folder: Path
    inputs: FingerprintInputs
    remedy: str
    """The advice that ends the message about a folder that was made from other `inputs`."""
    dtypes: Mapping[str, str]
    """The type to store an array in, by its name, for the arrays whose type the column declares."""

    def refuse_other_contents(self) -> None:
        """Refuses a folder that holds files, but no column."""
        has_files = any(not path.name.startswith(".") for path in self.folder.glob("*"))
        # Another job may finish the column meanwhile. It writes MANIFEST before it deletes STARTED, so looking for
        # STARTED first finds one of the two.
        is_column = (self.folder / STARTED).exists() or (self.folder / MANIFEST).exists()
        if has_files and not is_column:
            raise UserError(f"{self.folder} holds files and is not a cache. Choose a new folder for the cache.")

    def receipts(self) -> list[Shard]:
        """Returns the shards that earlier jobs finished. A stale column is refused, and never replaced."""
        if (self.folder / MANIFEST).exists():
            manifest = Manifest.read(self.folder / MANIFEST)
            refuse_stale(self.folder, manifest.ingredients, self.inputs, self.remedy)
            return manifest.shards()

        paths = self._receipt_paths()
        if paths:
            started = Started.read(self.folder / STARTED)
            refuse_stale(self.folder, started.ingredients, self.inputs, self.remedy)
        return [Shard.model_validate_json(path.read_bytes()) for path in paths]

    def is_closed(self) -> bool:
        """Returns whether the manifest is there, and each index and asset is as the manifest says."""
        if not (self.folder / MANIFEST).exists() or (self.folder / BUILD).exists():
            return False
        files = Manifest.read(self.folder / MANIFEST).files
        return all(is_intact(self.folder / name, sha256) for name, sha256 in files.items())

    def open(self, new_assets: Path | None, finished_shards: Iterable[Shard]) -> None:
        """Marks the column as unfinished, with receipts for its `finished_shards`, and copies in any new assets."""
        started = Started(format_version=self.inputs.format_version, ingredients=self.inputs)
        if (self.folder / BUILD).exists():
            started.write(self.folder / STARTED)
        else:
            # `build/` must never appear without `started.json`, or the folder would be refused as being no cache.
            with atomic_write(self.folder / BUILD) as scratch:
                started.write(scratch / Path(STARTED).name)
        self.add_receipts(finished_shards)

        if new_assets:
            with atomic_write(self.folder / ASSETS) as scratch:
                shutil.copytree(new_assets, scratch)
                apply_default_permissions(scratch)
        # The manifest is deleted last, since it is the only record of the finished shards until they have receipts.
        (self.folder / MANIFEST).unlink(missing_ok=True)

    def store(self, processed: ProcessedShard, nearby_files: Mapping[str, Sequence[Path]]) -> None:
        """Writes a shard, then its rows of the indexes, and last its receipt.

        `nearby_files` has nearby caches' files by checksum. If one has the same bytes, a link to it is kept.
        """
        name = processed.spec.name
        path = self.folder / name
        float_dtype = self.inputs.settings["cache.dtype"]
        shard = write_shard(
            path, processed.record_numbers, processed.samples, processed.counts, float_dtype, self.dtypes
        )

        if shard.samples:
            rows = index_rows(path, processed.spec.shard_number)
            _save_concatenated([rows], shard_index_path(self.folder, name))
            _save_concatenated([prefix_checksums(path, rows)], shard_prefixes_path(self.folder, name))
        self.store_keys(name, processed.keys)
        self._link_if_nearby(path, shard.sha256, nearby_files)
        self.add_receipts([shard])
        journal.drop_keys(shard_journal_path(self.folder, name), processed.held_keys)

    def store_keys(self, shard_name: str, keys: np.ndarray | None) -> None:
        """Writes a shard's keys. Given None, it deletes any that an earlier attempt at the shard left."""
        path = shard_keys_path(self.folder, shard_name)
        if keys is None:
            path.unlink(missing_ok=True)
        else:
            _save_concatenated([keys], path)

    def add_receipts(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            write_text_atomically(receipt_path(self.folder, shard.name), shard.model_dump_json())

    def discard_work(self) -> None:
        """Makes the next job compute every output and write every shard again."""
        for path in [*journals_in(self.folder), *self._receipt_paths()]:
            path.unlink()

    def mark_stale(self, cause: str) -> None:
        """Keeps any job from finishing the column, whose outputs can then only be reused. `cause` is a noun phrase."""
        inputs = self.inputs.model_copy(update={"sources": self.inputs.sources | {cause: Source("")}})
        Started(format_version=inputs.format_version, ingredients=inputs).write(self.folder / STARTED)

    def read_splits(self, specs: list[ShardSpec]) -> dict[str, Split]:
        """Describes each split from its shards' receipts, once all the shards are written."""
        shards_by_split: dict[str, list[Shard]] = {}
        for spec in specs:
            shard = Shard.model_validate_json(receipt_path(self.folder, spec.name).read_bytes())
            shards_by_split.setdefault(spec.split, []).append(shard)
        return {name: Split.from_shards(shards) for name, shards in shards_by_split.items()}

    def close(self, splits: dict[str, Split], nearby_files: Mapping[str, Sequence[Path]]) -> None:
        """Writes the indexes and then the manifest, which makes the column a finished one.

        An asset that is among the `nearby_files` becomes a link, since it may be a whole model.
        """
        paths = sorted(path for path in (self.folder / ASSETS).rglob("*") if path.is_file())
        for name, split in splits.items():
            self._write_indexes(name, split)
            paths += [self.folder / index_name(name), self.folder / prefixes_name(name)]
            paths += self._write_keys(name, split)
        paths += self._write_left_out()

        manifest = Manifest(
            format_version=self.inputs.format_version,
            fingerprint=self.inputs.fingerprint,
            ingredients=self.inputs,
            splits=splits,
            files={path.relative_to(self.folder).as_posix(): digests.of_file(path) for path in paths},
        )
        for name, sha256 in manifest.asset_checksums().items():
            self._link_if_nearby(self.folder / name, sha256, nearby_files)
        manifest.write(self.folder / MANIFEST)
        discard_folder(self.folder / BUILD)

    def _write_indexes(self, split_name: str, split: Split) -> None:
        """Joins the shards' rows of both indexes. Rows that are not in `build/` are computed from their shard."""
        index_blocks = []
        prefix_blocks = []
        for shard_number, shard in enumerate(split.shards):
            if not shard.samples:
                continue
            path = self.folder / shard.name
            rows_path = shard_index_path(self.folder, shard.name)
            prefixes_path = shard_prefixes_path(self.folder, shard.name)

            rows = np.load(rows_path) if rows_path.exists() else index_rows(path, shard_number)
            prefixes = np.load(prefixes_path) if prefixes_path.exists() else prefix_checksums(path, rows)
            index_blocks.append(rows)
            prefix_blocks.append(prefixes)

        _save_concatenated(index_blocks, self.folder / index_name(split_name))
        _save_concatenated(prefix_blocks, self.folder / prefixes_name(split_name))

    def _write_keys(self, split_name: str, split: Split) -> list[Path]:
        """Joins the shards' keys, and returns the file. A split whose shards have no keys gets none."""
        blocks = []
        first_row = 0
        for shard in split.shards:
            path = shard_keys_path(self.folder, shard.name)
            if path.exists():
                keys = np.load(path)
                keys["row"] += first_row
                blocks.append(keys)
            first_row += shard.samples

        if not blocks:
            return []
        _save_concatenated(blocks, self.folder / keys_name(split_name))
        return [self.folder / keys_name(split_name)]

    def _write_left_out(self) -> list[Path]:
        """Joins what the journals still have, and returns the file. A column that left no output out gets none."""
        for path in repeats_journals_in(self.folder):  # Each shard has copied what it needs from these.
            path.unlink()

        for path in (self.folder / BUILD).glob(JOURNALS):
            # A job may have been killed after a shard's receipt, and before it could trim that shard's journal.
            keys_path = shard_keys_path(self.folder, path.stem)
            if keys_path.exists():
                journal.drop_keys(path, key_set(np.load(keys_path)["key"]))

        journals = journals_in(self.folder)
        if not journals:
            return []
        journal.merge(journals, self.folder / LEFT_OUT)
        return [self.folder / LEFT_OUT]

    def _link_if_nearby(self, path: Path, sha256: str, nearby_files: Mapping[str, Sequence[Path]]) -> None:
        """Replaces a file with a hard link to an intact one that has the same checksum, if there is one."""
        link = self.folder / BUILD / f"{path.name}.link"
        for nearby_path in nearby_files.get(sha256, ()):
            with suppress(OSError):  # That file may be on another disk, another user's, or just deleted.
                if not nearby_path.is_symlink() and is_intact(nearby_path, sha256):
                    link.unlink(missing_ok=True)
                    os.link(nearby_path, link)
                    link.replace(path)
                    return

    def _receipt_paths(self) -> list[Path]:
        return sorted((self.folder / BUILD).glob(RECEIPTS))


def _save_concatenated(blocks: list[np.ndarray], path: Path) -> None:
    """Saves the blocks as one `.npy` array. Concatenating them in memory first would double the memory."""
    header = np.lib.format.header_data_from_array_1_0(blocks[0])
    row_count = sum(len(block) for block in blocks)
    header["shape"] = (row_count, *blocks[0].shape[1:])

    with atomic_write(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(block.tobytes() for block in blocks)
