"""How a task adds commands of its own to `dkd`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from dkd.io.download import Public


@dataclass(frozen=True)
class Commands:
    """A task's additions to the command line. Register an instance as a `dkd.commands` entry point.

    Every `dkd` command imports the module that holds it, so that module should import torch only inside its functions.
    """

    main: typer.Typer = field(default_factory=typer.Typer)
    """Its commands become `dkd NAME`."""
    data: typer.Typer = field(default_factory=typer.Typer)
    """Its commands become `dkd data NAME`."""
    score: typer.Typer = field(default_factory=typer.Typer)
    """Its commands become `dkd score NAME`."""
    write_sample: Callable[[Path], list[Path]] | None = None
    """Writes a generated corpus into a folder for `dkd data sample`, and returns the files."""
    corpora: Callable[[], Mapping[str, "Public"]] = dict
    """Returns the public corpora that `dkd data get` can download, by name."""


def installed_commands() -> dict[str, Commands]:
    """Loads the commands of every installed task, by the name of their entry point."""
    return {entry.name: entry.load() for entry in entry_points(group="dkd.commands")}
