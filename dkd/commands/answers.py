"""Prints a model's answer to each line of a file or a pipe, for commands such as `dkd translate`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from dkd.commands.output import print_result
from dkd.reporting.progress import Progress, log

T = TypeVar("T")


def print_answers(
    chunks: Iterable[list[T]],
    total: int | None,
    answer: Callable[[list[T], Counter[str]], list[str]],
    *,
    title: str,
    result_name: str,
    as_json: bool,
) -> None:
    """Prints the answers to each chunk of inputs as soon as it has them, and at the end logs what was counted.

    Args:
        chunks: The inputs, such as the lines that `open_input_lines` gives.
        total: The number of inputs, if that is known.
        answer: Returns an answer for each input of a chunk, and counts anything unusual in the counter that it gets.
        title: The name of the work, for its progress.
        result_name: The key of the answers in the JSON result.
        as_json: The value of `JsonFlag`. With it, all the answers are printed together at the end.
    """
    counts = Counter[str]()
    all_answers = []
    shows_bar = not sys.stdout.isatty()  # On a terminal, the answers themselves show the progress.
    with Progress(title, "lines", total, bar=shows_bar) as progress:
        for chunk in chunks:
            answers = answer(chunk, counts)
            if as_json:
                all_answers += answers
            else:
                print(*answers, sep="\n", flush=True)
            progress.advance(len(chunk))

    nonzero_counts = {label: count for label, count in counts.items() if count}
    for label, count in nonzero_counts.items():
        log.info(f"{label}: {count:,}")
    if as_json:
        print_result({result_name: all_answers, "counts": nonzero_counts}, as_json=True)
