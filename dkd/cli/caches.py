"""The commands that show caches, and remove them."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from dkd.commands.options import JsonFlag
from dkd.commands.output import format_cache_summary, print_result
from dkd.errors import UserError
from dkd.reporting.progress import format_count

if TYPE_CHECKING:
    from dkd.cache.format import Manifest
    from dkd.cache.remote import Remote

app = typer.Typer()


@app.command()
def inspect(
    place: Annotated[str, typer.Argument(metavar="CACHE", help="The folder or URL of a cache, or a folder of caches.")],
    verify: Annotated[bool, typer.Option("--verify", help="Check every file against its checksum.")] = False,
    examples: Annotated[int, typer.Option(min=0, help="The number of examples to show from each column.")] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Show a cache's contents, counts and first examples, or list a folder's caches with their sizes and runs."""
    from dkd.cache.examples import first_examples
    from dkd.cache.files import caches_in
    from dkd.cache.inspection import read_columns, summarize
    from dkd.cache.remote import Remote
    from dkd.runs.caches import describe_caches

    folder = Remote(place) if "://" in place else Path(place)
    caches = caches_in(folder) if isinstance(folder, Path) else []
    descriptions = describe_caches(caches)
    other_caches = [cache for cache in caches if cache != folder]
    is_finished_cache = any(
        description["cache"] == str(folder) and description["state"] == "finished" for description in descriptions
    )

    summary: dict[str, Any] = {}
    paragraphs = []
    if is_finished_cache or not other_caches:
        manifests = read_columns(folder)
        if verify:
            _refuse_damage(folder, manifests)
        summary = summarize(folder, manifests, first_examples(folder, manifests, examples))
        paragraphs.append(format_cache_summary(summary))
    if descriptions:
        summary["caches"] = descriptions
        paragraphs.append(_format_caches(descriptions))

    summary["verified"] = verify
    if verify:
        for cache in other_caches:
            _refuse_damage(cache, read_columns(cache))
        paragraphs.append("Every byte matches its checksum.")
    print_result(summary, "\n\n".join(paragraphs), as_json=as_json)


@app.command()
def remove(
    caches: Annotated[list[Path], typer.Argument(metavar="CACHE...", help="Caches, as `dkd inspect` lists them.")],
    force: Annotated[bool, typer.Option("--force", help="Remove a cache that an unfinished run uses.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Remove caches. Their other versions stay usable, and files that dkd did not write are kept."""
    from dkd.runs.caches import remove_caches

    result = remove_caches(caches, force=force)
    lines = [f"Removed {format_count(len(result['removed']), 'caches')}, which freed {decimal(result['freed_bytes'])}."]
    lines += [f"Kept, since dkd did not write all of it: {path}" for path in result["kept"]]
    print_result(result, "\n".join(lines), as_json=as_json)


def _refuse_damage(folder: "Path | Remote", manifests: Mapping[str, "Manifest"]) -> None:
    from dkd.cache.inspection import damaged_files

    damaged_paths = []
    for column_name, manifest in manifests.items():
        damaged_paths += [str(Path(column_name, file)) for file in damaged_files(folder / column_name, manifest)]
    if damaged_paths:
        raise UserError(
            f"Damaged or missing in {folder}: {', '.join(damaged_paths)}. Run `dkd cache RECIPE` to rebuild."
        )


def _format_caches(descriptions: Sequence[Mapping[str, Any]]) -> str:
    """Returns a table with a row for each cache. Nothing in it is wrapped or cut, so that paths can be copied."""
    rows = [["cache", "written", "size", "removing frees", "corpus", "runs"]]
    for description in descriptions:
        written = f"{datetime.fromisoformat(description['written']):%Y-%m-%d %H:%M}"
        if description["state"] != "finished":
            written += f" ({description['state']})"
        corpus = f"{format_count(description['samples'], 'samples')} of {', '.join(description['corpus'])}"
        runs = [_format_run(run) for run in description["runs"]]
        sizes = [decimal(description["bytes"]), decimal(description["unshared_bytes"])]
        rows.append([description["cache"], written, *sizes, corpus.removesuffix(" of "), ", ".join(runs) or "none"])

    widths = [max(len(cell) for cell in cells) for cells in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return "\n".join(line.rstrip() for line in lines)


def _format_run(run: Mapping[str, Any]) -> str:
    path = Path(run["run"])
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return str(path) if run["finished"] else f"{path} (unfinished)"
