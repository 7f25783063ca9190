"""Helpers that make a sweep of a test project's recipe."""

from dkd.sweeps.sweep import Sweep


def sweep_arguments(project, *overrides):
    """Writes a sweep file whose grid is empty until the overrides fill it, and returns the command's arguments."""
    path = project.root / "grid.yaml"
    path.write_text(f"recipe: {project.recipe}\n")
    _, *all_overrides = project.arguments(*overrides)
    return [str(path), *all_overrides]


def load_sweep(project, *overrides):
    """Returns the sweep that `sweep_arguments` describes."""
    name, *all_overrides = sweep_arguments(project, *overrides)
    return Sweep.load(name, all_overrides)
