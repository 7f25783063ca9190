"""The commands that get data."""

from pathlib import Path
from typing import Annotated

import typer

from dkd.cli.options import AsJson
from dkd.cli.report import report
from dkd.errors import UserError

app = typer.Typer(no_args_is_help=True, help="Get corpora, and prepare them.")


@app.command()
def sample(folder: Annotated[Path, typer.Argument(metavar="DIR")], as_json: AsJson = False) -> None:
    """Write the generated samples into DIR/translation, DIR/vqa and DIR/lm."""
    from dkd.tasks.lm import sample as lm
    from dkd.tasks.translation.data import sample as translation
    from dkd.tasks.vqa.data import sample as vqa

    _list(translation.write(folder / "translation") + vqa.write(folder / "vqa") + lm.write(folder / "lm"), as_json)


@app.command()
def get(
    name: Annotated[
        str, typer.Argument(help="multi30k, multi30k-descriptions, wmt16, vqa1, vqa2, xgqa or coco-features.")
    ],
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="Default: data/NAME, where recipes look.")
    ] = None,
    mirror: Annotated[str | None, typer.Option(help="The URL of a folder that has the same files.")] = None,
    as_json: AsJson = False,
) -> None:
    """Download a public corpus and check it. A download that was cut off resumes."""
    from dkd.io.download import get_corpus
    from dkd.tasks.translation.data import public as translation
    from dkd.tasks.vqa.data import public as vqa

    corpora = translation.CORPORA | vqa.CORPORA
    if name not in corpora:
        raise UserError(f"There is no corpus {name!r}. Choose one of: {', '.join(corpora)}.")
    _list(get_corpus(name, corpora[name], folder or Path("data", name), mirror), as_json)


def _list(paths: list[Path], as_json: bool) -> None:
    report({"files": [str(path) for path in paths]}, as_json, lambda result: iter(result["files"]))
