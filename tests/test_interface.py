"""Pins all that users' programs may rely on. After adding to it: python -m tests.test_interface"""

import inspect
from pathlib import Path

import typer

from dkd import api
from dkd.cli.app import app
from dkd.config.files import leaf_fields, shipped_names
from dkd.launch.site import Site
from dkd.sweeps.sweep import Plan
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.vqa.recipe import VqaRecipe

PINNED = Path(__file__).with_name("interface.txt")
KEYS = {
    "translation": TranslationRecipe,
    "vqa": VqaRecipe,
    "lm": LmRecipe,
    "api.Recipe": api.Recipe,
    "sweep": Plan,
    "site": Site,
}
EXTENDED = [api.Method, api.Task, api.DataSpec, api.TeacherSpec, api.StudentSpec, api.MetricsSpec, api.Column]


def command_lines(command, name):
    """Yields a line for a command with its arguments, one for each flag, and the same for its subcommands."""
    arguments = [parameter.name.upper() for parameter in command.params if parameter.param_type_name == "argument"]
    yield " ".join([name, *arguments])
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"{name} {flag}" for flag in parameter.opts)
    for subcommand_name, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(subcommand, f"{name} {subcommand_name}")


def python_lines(name, value):
    """Yields a line for a public name, and one for each of a function's parameters or an extended class's members."""
    yield name
    if inspect.isfunction(value):
        for index, parameter in enumerate(inspect.signature(value).parameters.values()):
            position = f" at {index}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            optional = "" if parameter.default is parameter.empty else " optional"
            yield f"{name}({parameter.name}{position}){optional}"
    elif value in EXTENDED:
        yield f"{name} needs {', '.join(sorted(getattr(value, '__abstractmethods__', ())))}"
        members = dir(value)
        for base in value.__mro__:
            members += inspect.get_annotations(base)
        for member in members:
            if not member.startswith("_"):
                yield from python_lines(f"{name}.{member}", getattr(value, member, None))


def interface():
    """Returns a line for everything that a user's program may rely on today."""
    lines = set(command_lines(typer.main.get_command(app), "dkd"))
    for name in api.__all__:
        lines.update(python_lines(f"api.{name}", getattr(api, name)))
    for kind, section in KEYS.items():
        lines.update(f"key {kind} {key}" for key, _ in leaf_fields(section))
    lines.update(f"shipped {name}" for name in shipped_names("translation", "vqa", "lm", "sweeps", "accelerate"))
    return lines


def pinned_lines():
    return set(PINNED.read_text().splitlines())


def test_nothing_is_lost_and_all_that_is_new_is_pinned():
    pinned = pinned_lines()
    now = interface()
    assert sorted(pinned - now) == [], "Programs rely on these."
    assert sorted(now - pinned) == [], "Pin these, with `python -m tests.test_interface`."


if __name__ == "__main__":  # It only adds.
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned_lines() | interface())))
