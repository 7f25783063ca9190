"""The runs behind the manual's figures had the settings that its commands give today."""

from pathlib import Path

import pytest

from dkd.cluster.sweeps.sweep import Sweep
from dkd.recipe_files import load_task
from dkd.training.run_folder import RunFolder
from tests.manual import trained

KEPT = Path(__file__).parent.parent / "benchmarks/results"


def settings(recipe):
    train = recipe.train.model_dump(exclude={"workers", "validate_every", "checkpoint_every", "keep_checkpoints"})
    return recipe.data.target, recipe.teacher.model, recipe.student, recipe.loss, recipe.decode, train


def swept(name):
    sweep = Sweep.load(name, [])
    return [settings(sweep.task(point).recipe) for point in sweep.space.grid({})]


@pytest.mark.parametrize(("folder", "sweep"), [("multi30k", "sweeps/teachers"), ("multi30k-3k", "sweeps/teachers-3k")])
def test_a_tables_runs_are_trials_of_its_sweeps_and_every_arm_was_run(folder, sweep):
    kept = {run.name: settings(RunFolder(run).recipe()) for run in (KEPT / folder).iterdir()}
    arms, weights = swept(sweep), swept(f"{sweep}-nst")
    assert [name for name, run in kept.items() if run not in arms + weights] == []
    assert [arm for arm in arms if arm not in kept.values()] == []


@pytest.mark.parametrize(
    ("run", "recipe"),
    [
        ("multi30k/clip-decay-seed1", "multi30k-cpu"),
        ("multi30k-3k/clip-decay-seed1", "multi30k-3k"),
        ("multi30k-demo", "demo"),
        ("multi30k-long-en-de", "multi30k-long-en-de"),
        ("multi30k-long-en-fr", "multi30k-long-en-fr"),
    ],
)
def test_a_shipped_recipe_is_the_one_that_was_measured(run, recipe):
    assert settings(RunFolder(KEPT / run).recipe()) == settings(load_task(f"translation/{recipe}").recipe)


def vqa_settings(recipe):
    places = ("output", "data.root", "data.made", "cache.dir", "teacher.output", "teacher.model", "tracking.")
    layout = ("workers", "zero_stage")
    return {key: value for key, value in recipe.flat().items() if not (key.startswith(places) or key.endswith(layout))}


def test_the_vqa_commands_give_every_kept_run_and_no_other():
    written = {}
    for (task,) in trained("results.md", "VQA"):
        recipe = task.teacher_training().recipe if task.recipe.teacher.output else task.recipe
        written[str(recipe.output.relative_to(Path("runs").resolve()))] = vqa_settings(recipe)
    runs = (path.parent for path in KEPT.glob("xgqa*/**/recipe.yaml"))
    assert written == {str(run.relative_to(KEPT)): vqa_settings(RunFolder(run).recipe()) for run in runs}
