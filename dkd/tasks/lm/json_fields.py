"""Reads the fields of the JSON in a reply."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Field = tuple[tuple[str, ...], str]
"""The keys that lead to a value, and the value as text."""


def fields_of(reply: str) -> Counter[Field]:
    """Returns the fields of the JSON object or list in a reply, or none if it has no valid JSON.

    Text around the JSON, such as a code fence, is passed over. The items of a list are fields with the list's keys, in
    any order. Case and spacing do not count, and neither does whether a number is in quotes.
    """
    # Prose may have a square bracket before the object. Nothing further in is tried, since that would be part of
    # some JSON that is broken.
    first_brace = reply.find("{")
    first_bracket = reply.find("[")
    starts = [first_brace]
    if first_brace < 0 or 0 <= first_bracket < first_brace:
        opens_list_of_objects = not reply[first_bracket + 1 : max(0, first_brace)].strip()
        starts = [first_bracket] if opens_list_of_objects else [first_bracket, first_brace]

    for start in starts:
        if start >= 0:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(reply, start)
                if end > first_brace:  # A list that ends before the object, such as `[1]`, is part of the prose.
                    return Counter(_leaves(value, ()))
    return Counter()


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[Field]:
    """Yields the fields in a value. An empty object or list is a field itself, so that it can be right."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, (*keys, _normalize(key)))
    elif isinstance(value, list) and value:
        for item in value:
            yield from _leaves(item, keys)
    elif isinstance(value, float) and value.is_integer():
        yield keys, str(int(value))
    else:
        yield keys, _normalize(value if isinstance(value, str) else json.dumps(value))


def _normalize(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())
