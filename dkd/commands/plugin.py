"""The class with which a task adds commands of its own to `dkd`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from dkd.io.download import PublicCorpus

Converter = Callable[[Path, Path | None, str | None], Path]


@dataclass(frozen=True)
class Commands:
    """A task's additions to the command line.

    Make an instance, and name it in the `dkd.commands` entry point group of your `pyproject.toml`:

        app = typer.Typer()

        @app.command()
        def count(file: Path, as_json: JsonFlag = False) -> None:
            print_result({"words": len(file.read_text().split())}, as_json=as_json)

        commands = Commands(main=app)

        [project.entry-points."dkd.commands"]
        my-task = "my_task.cli:commands"

    Every `dkd` command imports that module, so it should import torch only inside its functions. If the import fails,
    or if one of its commands has a name that is taken, dkd warns and goes on without this task's commands.
    """

    main: typer.Typer = field(default_factory=typer.Typer)
    """The commands that become `dkd NAME`."""
    data: typer.Typer = field(default_factory=typer.Typer)
    """The commands that become `dkd data NAME`."""
    score: typer.Typer = field(default_factory=typer.Typer)
    """The commands that become `dkd score NAME`."""
    write_sample: Callable[[Path], list[Path]] | None = None
    """A function that writes a generated corpus into a folder for `dkd data sample`, and returns its files."""
    corpora: Callable[[], Mapping[str, "PublicCorpus"]] = dict
    """A function that returns the public corpora that `dkd data get` can download, by name."""
    converters: Mapping[str, Converter] = field(default_factory=dict)
    """The functions with which `dkd export` converts the task's exports, by format. The first is the default.

    Each takes the export's folder, `--out` and `--quantize`, and returns the file or folder that it wrote. The entry
    point must have the task's name.
    """
