"""Prints results on stdout, for a person or as JSON."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rich.filesize import decimal

from dkd.reporting.progress import counted, figure

if TYPE_CHECKING:
    from dkd.config.recipe import Tracking

Result = dict[str, Any]
T = TypeVar("T")


def print_result(result: Any, text: str | None = None, *, as_json: bool) -> None:
    """Prints a command's result on stdout. When several ranks run the command, only rank 0 prints.

    Args:
        result: The value that `--json` prints.
        text: The same result for a person to read. By default, `result` is taken as a dict of scores, and each is
            printed on a line after its name.
        as_json: The value of `JsonFlag`.
    """
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        text = json.dumps(result, ensure_ascii=False)
    elif text is None:
        text = "\n".join(describe_scores(result))
    print(text, flush=True)


def print_cache_summary(folder: Path, *, as_json: bool) -> None:
    """Prints the fingerprint, settings and sizes of each column of the finished cache in `folder`."""
    from dkd.cache.inspection import read_columns, summarize

    if os.environ.get("RANK", "0") == "0":
        summary = summarize(folder, read_columns(folder))
        print_result(summary, "\n".join(describe_cache(summary)), as_json=as_json)


def report(result: T, as_json: bool, describe: Callable[[T], Iterator[str]]) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(result, ensure_ascii=False) if as_json else "\n".join(describe(result)), flush=True)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """DeepSpeed, Gloo and NCCL print on stdout, from Python and from C, and stdout is for results."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def describe_cache(summary: Result) -> Iterator[str]:
    for number, column in enumerate(summary.get("parts", {"": summary}).values()):
        if number:
            yield ""
        yield from _describe_column(column)
    if summary.get("verified"):
        yield "Every byte matches its checksum."


def _describe_column(summary: Result) -> Iterator[str]:
    yield f"cache        {summary['cache']} (format {summary['format_version']})"
    yield f"fingerprint  {summary['fingerprint']}"
    ingredients = summary["ingredients"]
    names = {key: source["name"] for key, source in ingredients["sources"].items() if source["name"]}
    for key, value in (ingredients["settings"] | names).items():
        yield f"  {key}: {value}"
    for name, split in summary["splits"].items():
        samples, shards = (counted(split[unit], unit) for unit in ("samples", "shards"))
        yield f"{name}: {samples} in {shards}, {decimal(split['bytes'])}"
        yield from (f"  {field}: {decimal(size)}" for field, size in split["field_bytes"].items())
        yield from (f"  {what}: {figure(number)}" for what, number in split["counts"].items())
    if examples := summary.get("examples"):
        yield "examples, with ⟦what is in the loss⟧ marked:" if "⟦" in examples[0] else "examples:"
        yield from (f"  {example}" for example in examples)


def describe_evaluation(results: Result) -> Iterator[str]:
    for sample in results["samples"][:3]:
        yield from (f"{key:>10}  {text}" for key, text in sample.items())
        yield ""
    width = max(map(len, results["scores"]))
    for split, scores in results["scores"].items():
        yield f"{split:<{width}}  " + _one_line({k: v for k, v in scores.items() if not isinstance(v, dict)})
        for table in (value for value in scores.values() if isinstance(value, dict)):
            yield from (f"  {name:<{max(map(len, table))}}  {_one_line(row)}" for name, row in table.items())


def describe_tracking(tracking: "Tracking", folder: Path) -> Iterator[str]:
    if tracking.database:
        yield f"To open MLflow: {shlex.join(['dkd', 'ui', str(folder)])}"
    elif not tracking.is_off:
        yield f"MLflow has it at {tracking.flat()['uri']}"


def _one_line(scores: Result) -> str:
    return "  ".join(describe_scores(scores))


def describe_scores(scores: Result) -> Iterator[str]:
    for name, value in scores.items():
        if isinstance(value, dict):
            yield from describe_scores(value)
        elif isinstance(value, bool):
            yield from [name] if value else []
        else:
            yield f"{name} {value:.2f}" if isinstance(value, float) else f"{name} {value}"
