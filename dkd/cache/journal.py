"""Keeps each output of a `StreamingPreprocessor` on disk, from the moment it is finished until a shard holds it.

A journal is a text file with a line for each output: its key, the CRC-32 of the key and the entry, and the entry as
JSON. A line that a kill has torn, or that is damaged, fails its checksum and is passed over. Outputs are found by their
keys, so a journal serves any number of ranks, and any later version of the corpus.
"""

import base64
import io
import json
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dkd.cache.format import journals_in, stored_inputs
from dkd.io.storage import atomic_write, fsync_path, naming_write_errors
from dkd.reporting.progress import Progress
from dkd.sdk.teacher import Sample

_SECONDS_BETWEEN_SYNCS = 1
"""A line outlasts its process at once. This is about how much work a crash of the whole machine can lose."""


def encode_line(key: bytes, entry: Sample) -> bytes:
    """Returns the journal's line for an output, with its line break."""
    arrays = {}
    for name, array in entry.arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, array, allow_pickle=False)
        arrays[name] = base64.b64encode(buffer.getvalue()).decode()

    content = json.dumps({"record": entry.record, "arrays": arrays}, separators=(",", ":")).encode()
    return b"%s %s %s\n" % (key.hex().encode(), _checksum(key, content), content)


def decode_line(line: bytes) -> Sample:
    """Returns the entry in a line that `read_lines` has found intact."""
    content = json.loads(line.split(b" ", 2)[2])
    arrays = {}
    for name, text in content["arrays"].items():
        arrays[name] = np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False)
    return Sample(content["record"], arrays)


def read_lines(path: Path) -> Iterator[tuple[bytes, bytes]]:
    """Yields the key and the whole text of each intact line. A journal that is gone or unreadable has none."""
    with suppress(OSError), path.open("rb") as file:
        for raw_line in file:
            line = raw_line.removesuffix(b"\n")
            try:
                hex_key, checksum, content = line.split(b" ", 2)
                key = bytes.fromhex(hex_key.decode())
            except ValueError:
                continue
            if checksum == _checksum(key, content):
                yield key, line + b"\n"
            Progress.moved()


def _checksum(key: bytes, content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content, zlib.crc32(key))


def has_finished_outputs(folder: Path) -> bool:
    """Returns whether a column's folder has a finished shard, or any output in a journal."""
    return stored_inputs(folder) is not None or any(any(read_lines(path)) for path in journals_in(folder))


class JournalIndex:
    """Knows which of some journals has each key. It holds none of their entries."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.path_by_key: dict[bytes, Path] = {}
        self.add(paths)

    def add(self, paths: Iterable[Path]) -> None:
        for path in paths:
            for key, _ in read_lines(path):
                self.path_by_key.setdefault(key, path)

    def __contains__(self, key: bytes) -> bool:
        return key in self.path_by_key

    def lines(self, keys: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Yields each of these keys that a journal still has, once, with its line."""
        keys_by_path: dict[Path, set[bytes]] = defaultdict(set)
        for key in keys:
            if key in self.path_by_key:
                keys_by_path[self.path_by_key[key]].add(key)

        for path, wanted_keys in keys_by_path.items():
            for key, line in read_lines(path):
                if key in wanted_keys:
                    wanted_keys.remove(key)
                    yield key, line


class JournalWriter:
    """Appends lines to an open journal."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self.file = file
        self.path = path
        self.last_sync_time = time.monotonic()

    def append(self, line: bytes) -> None:
        with naming_write_errors(self.path):
            self.file.write(line)
            self.file.flush()
            if time.monotonic() - self.last_sync_time >= _SECONDS_BETWEEN_SYNCS:
                os.fsync(self.file.fileno())
                self.last_sync_time = time.monotonic()


@contextmanager
def appending_to(path: Path) -> Iterator[JournalWriter]:
    """Opens a journal, which may be new. Only one process may write to it at a time."""
    with path.open("ab") as file:
        fsync_path(path.parent)
        writer = JournalWriter(file, path)
        writer.append(b"\n")  # This ends any line that a kill has torn.
        yield writer
        with naming_write_errors(path):
            os.fsync(file.fileno())


def drop_keys(path: Path, keys: Collection[bytes]) -> None:
    """Takes the lines with these keys out of a journal, and deletes it if no other is left."""
    # Sorted lines do not depend on the order in which the outputs were finished.
    kept_lines = sorted(line for key, line in read_lines(path) if key not in keys)
    if not kept_lines:
        path.unlink(missing_ok=True)
        return
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        file.writelines(kept_lines)


def merge(paths: Iterable[Path], target: Path) -> None:
    """Writes one journal with the first line for each key in the others, which may include `target`."""
    seen_keys = set()
    with atomic_write(target) as scratch, scratch.open("wb") as file:
        for path in paths:
            for key, line in read_lines(path):
                if key not in seen_keys:
                    seen_keys.add(key)
                    file.write(line)
