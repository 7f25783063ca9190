"""Stores the keys of a teacher's inputs, and finds where an earlier column has the output for each."""

from collections.abc import Iterable, Sequence

import numpy as np

from dkd.reporting.progress import Progress
from dkd.sdk.reuse import KEY_BYTES

KEY_TYPE = np.dtype(f"S{KEY_BYTES}")
STORED_KEY = np.dtype([("key", KEY_TYPE), ("row", "<u4"), ("position", "<u4")])
"""A row of `SPLIT.keys.npy`: an input's key, its sample's row in the index, and its position in that sample."""
LOCATION = np.dtype([("source", "<i4"), ("row", "<u4"), ("position", "<u4")])
"""Where an output is: the number of an earlier split, or `NOWHERE`, and then the row and position there."""
NOWHERE = -1

_KEYS_PER_CHUNK = 1 << 16


def key_rows(keys_by_sample: Iterable[Sequence[bytes | None]]) -> np.ndarray:
    """Returns a `STORED_KEY` for each key of each sample. A key of None keeps its position, and gets no row."""
    rows = (
        (key, row, position)
        for row, keys in enumerate(keys_by_sample)
        for position, key in enumerate(keys)
        if key is not None
    )
    return np.fromiter(rows, STORED_KEY)


def key_array(keys: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(keys), KEY_TYPE)


def key_set(keys: np.ndarray) -> set[bytes]:
    """Returns the keys in an array of `KEY_TYPE`. Read as text, they would lose any zeros at their end."""
    return set(keys.astype(f"V{KEY_BYTES}").tolist())


class KeyTable:
    """Says where the output is for each key that a rank wants.

    It takes 28 bytes a wanted key. The earlier columns' keys pass through in chunks, so their number does not count.
    """

    def __init__(self, wanted_keys: np.ndarray) -> None:
        """Takes over the array of the wanted keys, which may repeat, and sorts it."""
        self.keys = wanted_keys
        self.keys.sort()
        self.locations = np.empty(len(self.keys), LOCATION)
        """The location of each key. Of equal keys, only the first has one."""
        self.clear()

    def clear(self) -> None:
        self.locations["source"] = NOWHERE

    def add_source(self, source: int, stored_keys: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
        """Takes from one earlier split the locations of the keys that have none yet.

        Args:
            source: The number of that split.
            stored_keys: Its `STORED_KEY`s.
            is_usable: Whether each of its samples may be used.

        Returns:
            Whether each of its samples is now wanted.
        """
        is_wanted = np.zeros(len(is_usable), bool)
        for start in range(0, len(stored_keys), _KEYS_PER_CHUNK):
            chunk = np.array(stored_keys[start : start + _KEYS_PER_CHUNK])
            chunk = chunk[is_usable[chunk["row"]]]
            # Searching in sorted order stays in the processor's cache. Of equal keys, the first is kept.
            _, first_indices = np.unique(chunk["key"], return_index=True)
            chunk = chunk[first_indices]

            indices, is_present = self._search(chunk["key"])
            indices = indices[is_present]
            chunk = chunk[is_present]
            is_new = self.locations["source"][indices] == NOWHERE

            self.locations[indices[is_new]] = locations_in(source, chunk[is_new])
            is_wanted[chunk["row"][is_new]] = True
            Progress.moved()
        return is_wanted

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns the `LOCATION` of each key."""
        indices, is_present = self._search(keys)
        locations = np.zeros(len(keys), LOCATION)
        locations["source"] = NOWHERE
        locations[is_present] = self.locations[indices[is_present]]
        return locations

    def _search(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each key's index in the table, and whether the table has the key at all."""
        indices = np.searchsorted(self.keys, keys)
        is_present = indices < len(self.keys)
        is_present[is_present] = self.keys[indices[is_present]] == keys[is_present]
        return indices, is_present


def locations_in(source: int, stored_keys: np.ndarray) -> np.ndarray:
    """Returns the `LOCATION` of each of these keys of the earlier split with the number `source`."""
    locations = np.empty(len(stored_keys), LOCATION)
    locations["source"] = source
    locations["row"] = stored_keys["row"]
    locations["position"] = stored_keys["position"]
    return locations
