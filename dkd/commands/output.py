"""Prints a command's result on stdout, for a person or as JSON. Everything else that dkd says goes to stderr."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from dkd.reporting.progress import format_count, format_number

_STDOUT_FD = 1
_STDERR_FD = 2


def is_main_process() -> bool:
    """Returns whether this process speaks for the command: it is rank 0, or no rank at all."""
    return os.environ.get("RANK", "0") == "0"


def print_result(result: Any, text: str | None = None, *, as_json: bool) -> None:
    """Prints a command's result on stdout. When several ranks run the command, only rank 0 prints.

    Args:
        result: The value that `--json` prints.
        text: The same result for a person to read. By default, `result` is taken as a dict of scores, and each is
            printed on a line after its name.
        as_json: The value of `JsonFlag`.
    """
    if not is_main_process():
        return
    if as_json:
        text = json.dumps(result, ensure_ascii=False)
    elif text is None:
        text = "\n".join(format_scores(result))
    print(text, flush=True)


def print_cache_summary(folder: Path, *, as_json: bool) -> None:
    """Prints the fingerprint, settings and sizes of each column of the finished cache in `folder`."""
    from dkd.cache.inspection import read_columns, summarize

    if is_main_process():
        summary = summarize(folder, read_columns(folder))
        print_result(summary, format_cache_summary(summary), as_json=as_json)


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Sends to stderr whatever is printed on stdout within the block, from Python or from C.

    DeepSpeed, Gloo and NCCL print on stdout, which must hold only the command's result.
    """
    original_stdout_fd = os.dup(_STDOUT_FD)
    os.dup2(_STDERR_FD, _STDOUT_FD)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(original_stdout_fd, _STDOUT_FD)
        os.close(original_stdout_fd)


def format_scores(scores: Mapping[str, Any]) -> list[str]:
    """Returns each score as `name value`. Nested scores are flattened, and a flag that is true is only named."""
    parts = []
    for name, value in scores.items():
        if isinstance(value, dict):
            parts += format_scores(value)
        elif isinstance(value, bool):
            if value:
                parts.append(name)
        elif isinstance(value, float):
            parts.append(f"{name} {value:.2f}")
        else:
            parts.append(f"{name} {value}")
    return parts


def format_cache_summary(summary: Mapping[str, Any]) -> str:
    """Returns the result of `dkd.cache.inspection.summarize` as text, with a paragraph for each column."""
    # Each column's summary is under `parts`, unless the cache's only column lies in its root folder.
    columns = summary["parts"].values() if "parts" in summary else [summary]
    return "\n\n".join(_format_column(column) for column in columns)


def _format_column(column: Mapping[str, Any]) -> str:
    lines = [
        f"cache        {column['cache']} (format {column['format_version']})",
        f"fingerprint  {column['fingerprint']}",
    ]

    ingredients = column["ingredients"]
    source_names = {key: source["name"] for key, source in ingredients["sources"].items() if source["name"]}
    lines += [f"  {key}: {value}" for key, value in (ingredients["settings"] | source_names).items()]

    for split_name, split in column["splits"].items():
        samples = format_count(split["samples"], "samples")
        shards = format_count(split["shards"], "shards")
        lines.append(f"{split_name}: {samples} in {shards}, {decimal(split['bytes'])}")
        lines += [f"  {field}: {decimal(size)}" for field, size in split["field_bytes"].items()]
        lines += [f"  {name}: {format_number(count)}" for name, count in split["counts"].items()]

    examples = column.get("examples")
    if examples:
        # An example may have these brackets around the tokens that count in the loss.
        has_loss_marks = "⟦" in examples[0]
        lines.append("examples, with ⟦what is in the loss⟧ marked:" if has_loss_marks else "examples:")
        lines += [f"  {example}" for example in examples]
    return "\n".join(lines)
