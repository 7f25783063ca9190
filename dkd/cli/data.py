"""The commands that get data. What they offer comes from the installed tasks."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dkd.cli.plugins import Plugins, describe_error
from dkd.commands.options import JsonFlag
from dkd.commands.output import print_result
from dkd.errors import UserError
from dkd.reporting.progress import log

if TYPE_CHECKING:
    from dkd.io.download import PublicCorpus

app = typer.Typer(no_args_is_help=True, help="Get corpora, and prepare them.")


@app.command()
def sample(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write into.")],
    as_json: JsonFlag = False,
) -> None:
    """Write each task's small generated corpus into DIR/TASK."""
    plugins: Plugins = context.obj
    paths = []
    for task_name, commands in plugins.commands.items():
        if commands.write_sample:
            paths += commands.write_sample(folder / task_name)
    _print_paths(paths, as_json=as_json)


@app.command()
def get(
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The name of the corpus. For an unknown name, dkd lists them all.")],
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="The folder to download into. Default: data/NAME, where recipes look."),
    ] = None,
    mirror: Annotated[str | None, typer.Option(help="The URL of a folder that has the same files.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Download a public corpus and check it. A download that was cut off resumes."""
    corpora = _public_corpora(context.obj)
    if name not in corpora:
        raise UserError(f"There is no corpus {name!r}. Choose one of: {', '.join(corpora)}.")
    paths = corpora[name].fetch(name, folder or Path("data", name), mirror)
    _print_paths(paths, as_json=as_json)


def _public_corpora(plugins: Plugins) -> dict[str, "PublicCorpus"]:
    """Returns the corpora of every task, by name. One task's fault does not hide the corpora of the others."""
    corpora: dict[str, PublicCorpus] = {}
    for task_name, commands in plugins.commands.items():
        try:
            task_corpora = dict(commands.corpora())
        except Exception as error:
            log.warning(f"The corpora of {task_name} are left out ({describe_error(error)}).")
            continue

        for name, corpus in task_corpora.items():
            if name in corpora:
                log.warning(f"The corpus {name} of {task_name} is left out, because another task has that name.")
            else:
                corpora[name] = corpus
    return corpora


def _print_paths(paths: list[Path], *, as_json: bool) -> None:
    files = [str(path) for path in paths]
    print_result({"files": files}, "\n".join(files), as_json=as_json)
