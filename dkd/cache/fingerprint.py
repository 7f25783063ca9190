"""Checks that a column was built from the settings, files and models that a recipe names."""

from collections.abc import Mapping
from typing import Any

from dkd.cache.format import FingerprintInputs, Manifest
from dkd.config.recipe import Cache
from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.sdk.teacher import Column

_NEEDED_COLUMN_PREFIX = "the part "


class StaleCache(UserError):
    """Raised for a cache that was made from other things than a recipe names."""


def settings_of(column: Column, cache: Cache) -> dict[str, Any]:
    """Returns the settings that shape a column: the cache's settings, and then the column's."""
    return {"cache.dtype": cache.dtype, "cache.shard_size": cache.shard_size} | column.settings()


def source_key_of(column_name: str) -> str:
    """Returns the key under which a column is among the sources of the columns that need it."""
    return f"{_NEEDED_COLUMN_PREFIX}{column_name}"


def needed_columns(inputs: FingerprintInputs) -> dict[str, str | None]:
    """Returns the fingerprint of each column that a stored column was made from, by its name."""
    fingerprints = {}
    for key, source in inputs.sources.items():
        if key.startswith(_NEEDED_COLUMN_PREFIX):
            fingerprints[key.removeprefix(_NEEDED_COLUMN_PREFIX)] = source.digest
    return fingerprints


def fingerprint_inputs(
    column: Column, cache: Cache, manifests: Mapping[str, Manifest], *, required: bool
) -> FingerprintInputs:
    """Returns what a column would be made from now.

    `manifests` must include the columns that `column` needs. With `required`, a source that is not on this machine is
    refused. Without it, such a source `is_absent`.
    """
    settings = settings_of(column, cache)
    sources = dict(column.sources(required=required))
    for name in column.needs:
        # A column that has no folder of its own is in the cache's root folder.
        manifest = manifests.get(name) or manifests[""]
        sources[source_key_of(name)] = Source(manifest.fingerprint)
    return FingerprintInputs(settings=settings, sources=sources)


def describe_differences(stored: FingerprintInputs, wanted: FingerprintInputs) -> list[str]:
    """Returns a clause for each way in which a stored column is stale.

    A source that is not on this machine has no digest, and so is compared by its name, if it has one.
    """
    differences = []
    for key in wanted.settings | stored.settings:
        if stored.settings.get(key) != wanted.settings.get(key):
            new_value = wanted.settings.get(key, "the default")
            differences.append(f"{key} was {stored.settings.get(key)} and is now {new_value}")

    for key in stored.sources:
        if key not in wanted.sources:
            differences.append(f"it was made with {key}")

    for key, wanted_source in wanted.sources.items():
        stored_source = stored.sources.get(key)
        if stored_source is None:
            differences.append(f"it was made without {key}")
        elif (
            wanted_source.digest != stored_source.digest
            and stored_source.name
            and wanted_source.name
            and stored_source.name != wanted_source.name
        ):
            differences.append(f"{key} was {stored_source.name} and is now {wanted_source.name}")
        elif not wanted_source.is_absent and wanted_source.digest != stored_source.digest:
            differences.append(f"the content of {key} has changed")
    return differences


def refuse_stale(location: object, stored: FingerprintInputs, wanted: FingerprintInputs, remedy: str) -> None:
    """Raises `StaleCache` if the column at a path or a URL was made from other things than are wanted.

    `remedy` is the sentence of advice that ends the message.
    """
    differences = describe_differences(stored, wanted)
    if differences:
        raise StaleCache(f"The cache {location} is stale: {'; '.join(differences)}. {remedy}")
