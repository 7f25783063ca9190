"""Keeps a folder of features in step with its photographs.

Recipes name that folder, so a new version has to take its place. The version is built inside the folder, from the
regions that are there, and replaces the folder only once it is whole.
"""

import shutil
from fnmatch import fnmatch
from pathlib import Path

from dkd.cache.build import build_cache
from dkd.cache.fingerprint import StaleCache
from dkd.cache.format import ASSETS, BUILD, MANIFEST, VERSION_PATTERN, VERSION_PREFIX, stored_inputs
from dkd.cache.neighbours import link_or_copy
from dkd.config.recipe import Cache
from dkd.distributed.ranks import run_on_main_process
from dkd.images.features import SPLIT, FeaturesColumn
from dkd.images.photographs import extractor_source
from dkd.io import digests
from dkd.io.locks import LOCK, locked
from dkd.io.storage import atomic_write, restore_replaced_folder
from dkd.reporting.progress import log
from dkd.sdk.models import hub

_COLUMN_FILES = (ASSETS, BUILD, MANIFEST, f"{SPLIT}-*.tar", f"{SPLIT}.*.npy", VERSION_PATTERN, f"{LOCK}*")
"""These globs match what dkd writes in a folder of features. Anything else there is the user's, and is kept."""


def build_feature_folder(column: FeaturesColumn, folder: Path, cache: Cache) -> None:
    """Builds, finishes, repairs or updates a folder of features. Every process of a job makes the same call."""
    run_on_main_process(lambda: restore_replaced_folder(folder))
    try:
        build_cache([column], folder, cache)
    except StaleCache:
        if not run_on_main_process(lambda: _has_same_extractor(column, folder)):
            raise
        log.info(f"The photographs have changed since {folder} was written, so a new version takes its place.")
        suffix = run_on_main_process(lambda: _source_digest(column)[:6])
        version = folder / f"{VERSION_PREFIX}{suffix}"
        build_cache([column], version, cache)
        run_on_main_process(lambda: _replace(folder, version))


def _has_same_extractor(column: FeaturesColumn, folder: Path) -> bool:
    """Returns whether the folder holds features from the column's extractor. No other cache may be replaced."""
    stored = stored_inputs(folder)
    if not stored or "the extractor" not in stored.sources:
        return False
    extractor = column.photographs.extractor
    current_digests = hub.digests_across_releases(lambda: extractor_source(extractor, required=True).digest)
    return stored.sources["the extractor"].digest in current_digests


def _source_digest(column: FeaturesColumn) -> str:
    return digests.of_values(source.digest for source in column.sources(required=True).values())


def _replace(folder: Path, version: Path) -> None:
    """Makes the finished `version` the content of `folder`. If the job is killed, the folder stays as it was."""

    def column_files(parent: str, names: list[str]) -> list[str]:
        if Path(parent) != folder:
            return []
        return [name for name in names if any(fnmatch(name, pattern) for pattern in _COLUMN_FILES)]

    with locked(folder, wait=True), atomic_write(folder) as scratch:
        shutil.copytree(folder, scratch, symlinks=True, ignore=column_files, copy_function=link_or_copy)
        shutil.copytree(version, scratch, dirs_exist_ok=True, copy_function=link_or_copy)
