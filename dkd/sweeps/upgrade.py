"""Upgrades what an older dkd stored about a sweep, so that the rest of the package knows only today's format.

Upgrading happens in memory as the sweep is opened. Opening a sweep never rewrites its files.
"""

from collections.abc import Mapping, Set
from typing import Any

from dkd.config.recipe import flatten

_FIELDS_ADDED_SINCE_RELEASE_1 = {
    # A higher score was better for every metric that a sweep could rank by.
    "sign": 1,
    # The sweep's last folder was not recorded. `dkd.config.moved` then takes it from the `output` of sweep.yaml.
    "folder": None,
}


def upgrade_record(content: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the content of a `sweep.json` with the fields that the dkd which wrote it did not have."""
    return {**_FIELDS_ADDED_SINCE_RELEASE_1, **content}


def upgrade_fixed_settings(
    stored_settings: dict[str, Any], current_settings: dict[str, Any], keys_at_default: Set[str]
) -> dict[str, Any]:
    """Returns a record's fixed settings under dotted keys, with the keys that were added to dkd after it was stored.

    The default of a new key means what dkd did before it had the key. So where the current sweep leaves such a key
    at its default, the stored sweep has the same value. A new key with another value stays absent, and so differs.

    Args:
        stored_settings: The `method` of the stored record.
        current_settings: The `fixed_settings` of the sweep that is about to resume.
        keys_at_default: The dotted keys that this sweep leaves at their defaults.
    """
    defaults = {key: value for key, value in flatten(current_settings).items() if key in keys_at_default}
    return defaults | flatten(stored_settings)
