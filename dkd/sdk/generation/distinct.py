"""Generates for each distinct text once, however often a corpus repeats it."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from dkd.reporting.progress import Progress

T = TypeVar("T")


def generate_once_per_text(
    texts: Iterable[str], generate: Callable[[list[str]], Sequence[T]], chunk_size: int
) -> dict[str, T]:
    """Returns the output of `generate` for each distinct text.

    `generate` is given up to `chunk_size` texts of similar length at a time, and returns an output for each. The
    chunks do not depend on the order of `texts`, so neither does any rounding that a batch brings with it.
    """
    shortest_first = sorted(set(texts), key=lambda text: (len(text), text))

    outputs: dict[str, T] = {}
    for start in range(0, len(shortest_first), chunk_size):
        chunk = shortest_first[start : start + chunk_size]
        outputs.update(zip(chunk, generate(chunk), strict=True))
        Progress.moved()
    return outputs
