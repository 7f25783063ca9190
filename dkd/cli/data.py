"""The commands that get data."""

from pathlib import Path
from typing import Annotated

import typer

from dkd.commands.options import AsJson
from dkd.commands.output import report
from dkd.commands.plugin import installed_commands
from dkd.errors import UserError
from dkd.io.download import Public, get_corpus

app = typer.Typer(no_args_is_help=True, help="Get corpora, and prepare them.")


@app.command()
def sample(folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: AsJson = False) -> None:
    """Write each task's generated sample into a folder of its name, such as DIR/translation, DIR/vqa and DIR/lm."""
    files = []
    for name, commands in installed_commands().items():
        if commands.write_sample:
            files += commands.write_sample(folder / name)
    _list(files, as_json)


@app.command()
def get(
    name: Annotated[str, typer.Argument(help="Such as multi30k, wmt16, vqa2 or xgqa. An unknown name lists them all.")],
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Default: data/NAME, where recipes look.")
    ] = None,
    mirror: Annotated[str | None, typer.Option(help="The URL of a folder that has the same files.")] = None,
    as_json: AsJson = False,
) -> None:
    """Download a public corpus and check it. A download that was cut off resumes."""
    corpora: dict[str, Public] = {}
    for commands in installed_commands().values():
        corpora |= commands.corpora()
    if name not in corpora:
        raise UserError(f"There is no corpus {name!r}. Choose one of: {', '.join(corpora)}.")
    _list(get_corpus(name, corpora[name], folder or Path("data", name), mirror), as_json)


def _list(paths: list[Path], as_json: bool) -> None:
    report({"files": [str(path) for path in paths]}, as_json, lambda result: iter(result["files"]))
