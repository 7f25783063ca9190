"""The commands that show the shipped recipes, sweeps and launcher files."""

from pathlib import Path
from typing import Annotated

import typer

from dkd.commands.options import AsJson, Overrides, RecipeName
from dkd.commands.output import report

app = typer.Typer(no_args_is_help=True, help="List, show and copy the shipped recipes, sweeps and launcher files.")


@app.command("list")
def list_all(as_json: AsJson = False) -> None:
    """Name each, and say what it is for."""
    from dkd.config.files import SHIPPED, find, shipped_names

    names = shipped_names(*(folder.name for folder in SHIPPED.iterdir()))
    purposes = {name: find(name).read_text("utf-8").partition("\n")[0].removeprefix("# ") for name in names}
    width = max(map(len, names))
    report(purposes, as_json, lambda _: (f"{name:<{width}}  {text}" for name, text in purposes.items()))


@app.command()
def show(
    name: RecipeName,
    overrides: Overrides = None,
    full: Annotated[bool, typer.Option("--full", help="Every key of a recipe. Overrides imply it.")] = False,
) -> None:
    """Print one."""
    from dkd.config.files import find, to_yaml
    from dkd.io.lines import read_text
    from dkd.sdk.registry import load_task

    print(to_yaml(load_task(name, overrides or []).recipe).rstrip() if full or overrides else read_text(find(name)))


@app.command()
def copy(
    name: RecipeName,
    file: Annotated[Path | None, typer.Argument(help="A file or a folder. Default: the current folder.")] = None,
    as_json: AsJson = False,
) -> None:
    """Copy one, to edit it. No file is overwritten."""
    from dkd.config.files import find
    from dkd.io.storage import write_new

    source, file = find(name), file or Path()
    (written,) = write_new({file / source.name if file.is_dir() else file: source.read_bytes()}, f"a copy of {name}")
    report({"file": str(written)}, as_json, lambda result: iter(result.values()))
