"""Checks that a column was built from the settings, files and models that a recipe names."""

from collections.abc import Mapping
from typing import Any

from dkd.cache.format import FingerprintInputs, Manifest
from dkd.config.recipe import Cache
from dkd.errors import UserError
from dkd.io.digests import Source
from dkd.sdk.models import hub
from dkd.sdk.teacher import Column

Manifests = Mapping[str, Manifest]


class Stale(UserError):
    """A cache that was made from other things than a recipe names."""


def settings_of(column: Column, cache: Cache) -> dict[str, Any]:
    return {"cache.dtype": cache.dtype, "cache.shard_size": cache.shard_size} | column.settings()


def fingerprint_inputs(column: Column, cache: Cache, earlier: Manifests, *, required: bool) -> FingerprintInputs:
    return FingerprintInputs(
        settings=settings_of(column, cache),
        sources=column.sources(required=required)
        | {f"the part {name}": Source((earlier.get(name) or earlier[""]).fingerprint) for name in column.needs},
    )


def as_stored(wanted: FingerprintInputs, stored: FingerprintInputs, column: Column) -> FingerprintInputs:
    """Returns what a column needs now, in the terms of the release that began its folder with `stored`."""
    wanted = wanted.as_known_to(stored, column.optional_settings())
    changed = [
        key
        for key, source in wanted.sources.items()
        if key in stored.sources and source.digest not in (None, stored.sources[key].digest)
    ]
    if changed and stored.revision == 0:
        with hub.earlier_digests():
            earlier = column.sources(required=False)
        for key in changed:
            if key in earlier and earlier[key].digest == stored.sources[key].digest:
                wanted.sources[key] = earlier[key]
    return wanted


def refuse_stale(folder: object, made_from: FingerprintInputs, wanted: FingerprintInputs, remedy: str) -> None:
    """A source that is not on this machine is compared by name, where it has one."""
    differences = [
        f"{key} was {made_from.settings.get(key)} and is now {wanted.settings.get(key, 'the default')}"
        for key in wanted.settings | made_from.settings
        if made_from.settings.get(key) != wanted.settings.get(key)
    ]
    differences += [f"it was made with {key}" for key in made_from.sources if key not in wanted.sources]
    for key, now in wanted.sources.items():
        if (then := made_from.sources.get(key)) is None:
            differences.append(f"it was made without {key}")
        elif now.digest != then.digest and then.name and now.name and then.name != now.name:
            differences.append(f"{key} was {then.name} and is now {now.name}")
        elif now.digest not in (None, then.digest):
            differences.append(f"the content of {key} has changed")
    if differences:
        raise Stale(f"The cache {folder} is stale: {'; '.join(differences)}. {remedy}")
