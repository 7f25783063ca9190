"""A key that is added after a release, while it holds its default, orphans none of that release's work."""

import shutil
from pathlib import Path

import pytest
from pydantic import create_model

from dkd.sdk.registry import load_task
from dkd.sweeps import space, sweep
from dkd.sweeps.record import SweepRecord
from dkd.tasks.translation.task import Translation
from dkd.tasks.vqa.task import Vqa
from tests.conftest import contents, dkd
from tests.formats.write import MORE, SWEEP, TEACHER
from tests.launching import DKD, lengthy, needs_root
from tests.namespace import namespace


def unpack(name):
    """Unpacks an archive of format version 1 into the current folder."""
    shutil.unpack_archive(Path(__file__).parent / f"1/{name}.tar.xz", filter="data")


def with_key(section, key):
    """Returns a subclass of a recipe's section with one more dotted key, whose default is 7."""
    name, _, inner_key = key.partition(".")
    if not inner_key:
        return create_model(section.__name__, __base__=section, **{name: (int, 7)})
    field = section.model_fields[name]
    inner_section = with_key(field.annotation, inner_key)
    default = ... if field.is_required() else inner_section()
    return create_model(section.__name__, __base__=section, **{name: (inner_section, default)})


@pytest.mark.parametrize("key", ["teacher.later", "teacher.train.later", "teacher.seeded.later"])
def test_a_fine_tuned_teacher_is_not_trained_or_run_again(monkeypatch, key):
    unpack("teacher")
    before = contents(Path("caches"))
    released_task = load_task(TEACHER[0], TEACHER[1:])
    monkeypatch.setattr(Vqa, "recipe_type", with_key(Vqa.recipe_type, key))
    dkd("run", *TEACHER, MORE, "--ranks=1").ok()
    assert contents(Path("caches")) == before

    changed_task = load_task(TEACHER[0], [*TEACHER[1:], f"{key}=8"])
    assert changed_task.teacher_spec.columns()[-1].name != released_task.teacher_spec.columns()[-1].name


def test_a_sweep_is_the_same_sweep(monkeypatch):
    unpack("sweep")
    monkeypatch.setattr(Translation, "recipe_type", with_key(Translation.recipe_type, "student.later"))
    monkeypatch.setattr(sweep, "Plan", with_key(sweep.Plan, "asha.later"))
    monkeypatch.setattr(space, "Range", with_key(space.Range, "later"))
    before = contents(Path("sweep"))
    for arguments in (SWEEP, ["sweep/sweep.yaml"]):
        assert "nothing to do" in dkd("sweep", *arguments).ok().err
    for key in ("student.later", "asha.later", "space.loss.nst.later"):
        dkd("sweep", *SWEEP, f"{key}=8").refused("another sweep", f"{key} was None and is now 8")
    assert contents(Path("sweep")) == before
    assert len(dkd("compare", "sweep", "--json").json["systems"]) == 2


@lengthy
@needs_root
def test_a_sweep_takes_more_trials(tmp_path):
    unpack("sweep")
    before = contents(Path("sweep/trials")), contents(Path("caches"))
    with namespace(tmp_path) as closed:
        closed.run(*DKD, "sweep", *SWEEP, "trials=3").ok()
    assert [trial.status for _, trial in SweepRecord.of(Path("sweep")).trials()] == ["finished"] * 3
    assert before[0].items() < contents(Path("sweep/trials")).items()
    assert contents(Path("caches")) == before[1]
