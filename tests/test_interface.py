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


def commands(command, name):
    arguments = [one.name for one in command.params if one.param_type_name == "argument"]
    yield " ".join([name, *map(str.upper, arguments)])
    yield from (f"{name} {flag}" for one in command.params if one.param_type_name == "option" for flag in one.opts)
    for part, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {part}")


def names(name, value):
    yield name
    if inspect.isfunction(value):
        for place, one in enumerate(inspect.signature(value).parameters.values()):
            position = f" at {place}" * (one.kind is one.POSITIONAL_OR_KEYWORD)
            yield f"{name}({one.name}{position}){' optional' * (one.default is not one.empty)}"
    elif value in EXTENDED:
        yield f"{name} needs {', '.join(sorted(getattr(value, '__abstractmethods__', ())))}"
        members = [*dir(value), *(one for base in value.__mro__ for one in inspect.get_annotations(base))]
        for member in (one for one in members if not one.startswith("_")):
            yield from names(f"{name}.{member}", getattr(value, member, None))


def interface():
    lines = {*commands(typer.main.get_command(app), "dkd")}
    lines |= {line for name in api.__all__ for line in names(f"api.{name}", getattr(api, name))}
    lines |= {f"key {kind} {key}" for kind, section in KEYS.items() for key, _ in leaf_fields(section)}
    return lines | {f"shipped {name}" for name in shipped_names("translation", "vqa", "lm", "sweeps", "accelerate")}


def test_nothing_is_lost_and_all_that_is_new_is_pinned():
    pinned, now = set(PINNED.read_text().splitlines()), interface()
    assert sorted(pinned - now) == [], "Programs rely on these."
    assert sorted(now - pinned) == [], "Pin these, with `python -m tests.test_interface`."


if __name__ == "__main__":  # It only adds.
    PINNED.write_text("".join(f"{line}\n" for line in sorted({*PINNED.read_text().splitlines(), *interface()})))
