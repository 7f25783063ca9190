"""Says what a cache holds, and checks its bytes."""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dkd.cache.format import MANIFEST, STARTED, VERSION_PATTERN, Manifest, Split, read_manifest
from dkd.cache.remote import Remote
from dkd.io import digests
from dkd.reporting.progress import Progress


def is_intact(path: Path | Remote, sha256: str) -> bool:
    """Returns whether a file exists and has this checksum. It reads the whole file."""
    if isinstance(path, Remote):
        return path.has_digest(sha256)
    return path.is_file() and digests.of_file(path) == sha256


def damaged_files(folder: Path | Remote, manifest: Manifest) -> list[str]:
    """Returns the names of a column's files that are missing, or do not match its manifest."""
    checksums = manifest.checksums()
    damaged_names = []
    with Progress("verify", "files", len(checksums)) as progress:
        for name, sha256 in checksums.items():
            if not is_intact(folder / name, sha256):
                damaged_names.append(name)
            progress.advance()
    return damaged_names


def read_columns(folder: Path | Remote) -> dict[str, Manifest]:
    """Returns the manifest of every column in a cache. It refuses an unfinished column, and a folder with none."""
    if isinstance(folder, Remote):
        # If the URL has no column, asking for the root folder's manifest raises the error that says so.
        names = folder.column_names() or [""]
        return {name: (folder / name).manifest() for name in names}

    # If the folder has no column, asking for the root folder's manifest raises the error that says so.
    return {name: read_manifest(folder / name) for name in column_names(folder) or [""]}


def column_names(folder: Path) -> list[str]:
    """Returns the names of a cache's columns, finished or not. A column in the root folder has the name ""."""
    marker_paths = [*folder.glob(f"[!.]*/{MANIFEST}"), *folder.glob(f"[!.]*/{STARTED}")]
    names = {path.relative_to(folder).parts[0] for path in marker_paths}
    if (folder / MANIFEST).exists() or (folder / STARTED).exists():
        names.add("")
    # A later version that is a single folder has a manifest too, and is no column of this cache.
    return sorted(name for name in names if not fnmatchcase(name, VERSION_PATTERN))


def summarize(
    folder: Path | Remote, manifests: dict[str, Manifest], examples: Mapping[str, list[str]] | None = None
) -> dict[str, Any]:
    """Returns what `dkd inspect --json` prints: the summary of each column, under "parts".

    If the only column is the one in the root folder, whose name is "", its summary is returned by itself.
    """
    summaries = {}
    for name, manifest in manifests.items():
        summary = {
            "cache": str(folder / name),
            **manifest.model_dump(include={"format_version", "fingerprint", "ingredients"}),
            "splits": {split_name: _summarize_split(split) for split_name, split in manifest.splits.items()},
        }
        if examples and examples.get(name):
            summary["examples"] = examples[name]
        summaries[name] = summary

    if list(summaries) == [""]:
        return summaries[""]
    return {"cache": str(folder), "parts": summaries}


def _summarize_split(split: Split) -> dict[str, Any]:
    field_bytes: Counter[str] = Counter()
    for shard in split.shards:
        for name, stats in shard.fields.items():
            field_bytes[f"{name} ({stats.dtype})"] += stats.bytes

    return {
        "samples": split.samples,
        "shards": len(split.shards),
        "bytes": sum(shard.bytes for shard in split.shards),
        "field_bytes": dict(field_bytes),
        "counts": split.counts,
    }
