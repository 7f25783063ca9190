"""Says what a cache holds, and checks its bytes."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dkd.cache.format import MANIFEST, STARTED, Manifest, Split, read_manifest
from dkd.cache.remote import Remote
from dkd.io import digests
from dkd.reporting.progress import Progress


def is_intact(path: Path | Remote, sha256: str) -> bool:
    if isinstance(path, Remote):
        return path.has_digest(sha256)
    return path.is_file() and digests.of_file(path) == sha256


def damaged_files(folder: Path | Remote, manifest: Manifest) -> list[str]:
    checksums, damaged = manifest.checksums(), []
    with Progress("verify", "files", len(checksums)) as progress:
        for name, sha256 in checksums.items():
            if not is_intact(folder / name, sha256):
                damaged.append(name)
            progress.advance()
    return damaged


def read_columns(folder: Path | Remote) -> dict[str, Manifest]:
    """Every column in a cache's folder. An unfinished one is an error."""
    if isinstance(folder, Remote):
        return {name: (folder / name).manifest() for name in folder.column_names() or [""]}
    marks = (path for mark in (MANIFEST, STARTED) for path in folder.glob(f"*/{mark}"))
    own = [""] if (folder / MANIFEST).exists() else []
    names = own + sorted({path.relative_to(folder).parts[0] for path in marks})
    return {name: read_manifest(folder / name) for name in names or [""]}


def summarize(
    folder: Path | Remote, manifests: dict[str, Manifest], examples: Mapping[str, list[str]] | None = None
) -> dict[str, Any]:
    columns = {
        name: {
            "cache": str(folder / name),
            **manifest.model_dump(include={"format_version", "fingerprint", "ingredients"}),
            "splits": {name: _summarize_split(split) for name, split in manifest.splits.items()},
            **({"examples": examples[name]} if examples and examples.get(name) else {}),
        }
        for name, manifest in manifests.items()
    }
    return columns[""] if list(columns) == [""] else {"cache": str(folder), "parts": columns}


def _summarize_split(split: Split) -> dict[str, Any]:
    field_bytes: Counter[str] = Counter()
    for shard in split.shards:
        field_bytes.update({f"{name} ({field.dtype})": field.bytes for name, field in shard.fields.items()})
    return {
        "samples": split.samples,
        "shards": len(split.shards),
        "bytes": sum(shard.bytes for shard in split.shards),
        "field_bytes": dict(field_bytes),
        "counts": split.counts,
    }
