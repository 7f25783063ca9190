"""Sweeps of a project's recipe."""

from dkd.sweeps.sweep import Sweep


def sweep_of(project, *overrides):
    """The arguments of a grid that is empty until the overrides fill it."""
    (path := project.root / "grid.yaml").write_text(f"recipe: {project.recipe}\n")
    return [str(path), *project.arguments(*overrides)[1:]]


def load(project, *overrides):
    name, *overrides = sweep_of(project, *overrides)
    return Sweep.load(name, overrides)
