"""Loads the commands that installed tasks bring, from the `dkd.commands` entry points.

A faulty plugin must not take `dkd` down. So one that cannot be loaded, or that wants a name which is taken, is left out
whole, with a warning. dkd's own tasks are loaded first, and so cannot lose a name to another package.
"""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from importlib.metadata import EntryPoint, entry_points

import typer

from dkd.commands.plugin import Commands
from dkd.errors import first_line


@dataclass
class Plugins:
    """The outcome of loading the `dkd.commands` entry points."""

    commands: dict[str, Commands] = field(default_factory=dict)
    """The commands of each usable plugin, by the name of its entry point."""
    warnings: list[str] = field(default_factory=list)
    """A message for each plugin that was left out."""


def load_plugins(builtin_commands: Commands) -> Plugins:
    """Loads every installed plugin whose commands can stand beside `builtin_commands` and beside each other."""
    plugins = Plugins()
    package_by_command = dict.fromkeys(_command_names(builtin_commands), "dkd")

    for entry in sorted(entry_points(group="dkd.commands"), key=_load_order):
        package = _package_of(entry)
        problem: str | None
        try:
            with redirect_stdout(sys.stderr):  # What a module prints on import must not get into a JSON result.
                commands = entry.load()
            if not isinstance(commands, Commands):
                raise TypeError(f"it should be a dkd.api.Commands, and is a {type(commands).__name__}")
            names = _command_names(commands)
        except (Exception, SystemExit) as error:
            problem = f"{entry.value} could not be loaded ({describe_error(error)})"
        else:
            problem = _find_clash(entry, names, package_by_command, plugins)
            if not problem:
                plugins.commands[entry.name] = commands
                package_by_command |= dict.fromkeys(names, package)
                continue
        plugins.warnings.append(
            f"The commands of the package {package} are left out: {problem}. Mend or uninstall that package."
        )
    return plugins


def describe_error(error: BaseException) -> str:
    """Returns the type and the first line of an error that a plugin's code raised."""
    return f"{type(error).__name__}: {first_line(error) if isinstance(error, Exception) else error}"


def _find_clash(
    entry: EntryPoint, names: list[str], package_by_command: dict[str, str], plugins: Plugins
) -> str | None:
    """Returns a clause that says which name of a plugin is already taken, or None if none is.

    `names` are the full names of the plugin's commands. `package_by_command` and `plugins` hold what has been accepted
    so far.
    """
    if entry.name in plugins.commands:
        return f"another package also has a dkd.commands entry point called {entry.name}"
    for name in names:
        if name in package_by_command:
            return f"`{name}` is already a command of {package_by_command[name]}"
    return None


def _command_names(commands: Commands) -> list[str]:
    """Returns the full name of each command, such as `dkd data get`. It raises for one that Typer cannot build."""
    apps = {"dkd": commands.main, "dkd data": commands.data, "dkd score": commands.score}
    names = []
    for prefix, app in apps.items():
        names += [f"{prefix} {name}" for name in typer.main.get_group(app).commands]
    return names


def _package_of(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.module


def _load_order(entry: EntryPoint) -> tuple[bool, str, str]:
    """Returns a sort key that puts dkd's own plugins first, and does not depend on the order of `sys.path`."""
    package = _package_of(entry)
    return package != "dkd", package, entry.name
