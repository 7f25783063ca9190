"""The commands that show the shipped recipes, sweeps and launcher files."""

from pathlib import Path
from typing import Annotated

import typer

from dkd.cli.arguments import OverridesArgument, RecipeArgument
from dkd.commands.options import JsonFlag
from dkd.commands.output import print_result

app = typer.Typer(no_args_is_help=True, help="List, show and copy the shipped recipes, sweeps and launcher files.")


@app.command("list")
def list_files(as_json: JsonFlag = False) -> None:
    """List the shipped files and what each is for. The recipes to start from come first."""
    from dkd.config.shipped import GROUPS, shipped_files

    files = shipped_files()
    name_width = max(len(file.name) for file in files)
    paragraphs = []
    for group, heading in GROUPS.items():
        lines = [f"  {file.name:<{name_width}}  {file.purpose}" for file in files if file.group == group]
        paragraphs.append("\n".join([f"{heading}:", *lines]))

    purposes = {file.name: file.purpose for file in files}
    print_result(purposes, "\n\n".join(paragraphs), as_json=as_json)


@app.command()
def show(
    name: RecipeArgument,
    overrides: OverridesArgument = None,
    full: Annotated[
        bool, typer.Option("--full", help="Print every key of a recipe, with its defaults. Overrides imply this.")
    ] = False,
) -> None:
    """Print a recipe, a sweep or a launcher file."""
    from dkd.config.files import find_recipe, to_yaml
    from dkd.io.lines import read_text
    from dkd.sdk.registry import load_task

    if full or overrides:
        print(to_yaml(load_task(name, overrides or []).recipe).rstrip())
    else:
        print(read_text(find_recipe(name)))


@app.command()
def copy(
    name: RecipeArgument,
    file: Annotated[
        Path | None, typer.Argument(help="The file or folder to copy it to. Default: the current folder.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Copy a recipe, a sweep or a launcher file, so that you can edit it. No file is overwritten."""
    from dkd.config.files import find_recipe
    from dkd.io.storage import write_new

    source = find_recipe(name)
    destination = file or Path()
    if destination.is_dir():
        destination /= source.name
    write_new({destination: source.read_bytes()}, f"a copy of {name}")
    print_result({"file": str(destination)}, str(destination), as_json=as_json)
