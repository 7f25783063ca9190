"""Ties a part of a recipe's cache to its folder: whether that was made from the same things."""

from collections.abc import Mapping
from typing import Any

from dkd.cache.format import Ingredients, Manifest
from dkd.errors import UserError
from dkd.recipe import Cache
from dkd.task import Part, Source


class Stale(UserError):
    """A cache that was made from other things than a recipe names."""


def settings_of(part: Part, cache: Cache) -> dict[str, Any]:
    return {"cache.dtype": cache.dtype, "cache.shard_size": cache.shard_size} | part.settings()


def ingredients(part: Part, cache: Cache, earlier: Mapping[str, Manifest], *, required: bool) -> Ingredients:
    return Ingredients(
        settings=settings_of(part, cache),
        sources=part.sources(required=required)
        | {f"the part {name}": Source(earlier[name].fingerprint) for name in part.needs},
    )


def refuse_stale(folder: object, made_from: Ingredients, wanted: Ingredients, remedy: str) -> None:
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
