"""Reading a sweep file, and what is refused before anything starts."""

import pytest

from dkd.cache.layout import cache_folder
from dkd.config.files import SHIPPED_FOLDER
from dkd.sweeps.caches import SweepCaches
from dkd.sweeps.sweep import Sweep
from tests.conftest import contents, dkd
from tests.faults.jobs import new_project
from tests.sweeps.files import load_sweep, sweep_arguments

RANDOM = ["search=random", "trials=3"]
SWEEP_TEXT = """recipe: mine.yaml  # Größe
output: out
search: optuna
trials: 5
seeds: [1, 2]
train: {steps: 7}
space:
  loss.nst: {low: 1e-2, high: 10, log: true}
  student:
    layers: [1, 2]
arms:
  as it is: {loss.ce: 1}
  no: {loss.ce: 0.5}
"""


@pytest.mark.parametrize("path", sorted(SHIPPED_FOLDER.glob("sweeps/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_sweep_is_valid(path):
    sweep = Sweep.load(f"sweeps/{path.stem}", [])
    assert sweep.space.dimensions
    assert not any(map(sweep.error_at, sweep.space.grid()))
    SweepCaches(sweep).check_ranges()


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_a_file_finds_its_recipe_beside_it_and_its_copy_means_the_same(tmp_path, encode):
    folder = tmp_path / "sweeps"
    folder.mkdir()
    (folder / "mine.yaml").write_text("base: translation/smoke\nloss: {nst: 3}")
    (folder / "sweep.yaml").write_bytes(encode(SWEEP_TEXT))
    sweep = Sweep.load("sweeps/sweep.yaml", ["space.loss.nst.high=20"])
    assert (sweep.base.recipe.train.steps, sweep.base.recipe.loss.nst, sweep.metric) == (7, 3, "bleu")
    assert sweep.space.dimensions == {"arm": ["as it is", "no"], "loss.nst": [0.01, 20], "student.layers": ["1", "2"]}
    assert sweep.task({"arm": "no", "student.layers": "2"}).recipe.loss.ce == 0.5
    assert Sweep.load(str(sweep.write(tmp_path, sweep.base.recipe)), []).fixed_settings() == sweep.fixed_settings()


@pytest.mark.parametrize("name", ["nst 0.2", "v1.5, both ways", "CLIP + decay (w/ 3.0e-3)", "बहुभाषी"])
def test_an_arm_may_have_any_ordinary_name(tmp_path, name):
    arms = f'arms: {{"{name}": {{loss: {{nst: 0.2}}, train.lr: 0.5}}}}'
    (tmp_path / "sweep.yaml").write_text(f"recipe: translation/smoke\noutput: out\n{arms}")
    sweep = Sweep.load("sweep.yaml", [])
    assert sweep.space.arms == {name: {"loss.nst": "0.2", "train.lr": "0.5"}}
    assert not Sweep.load("sweep.yaml", [f"arms.{name}=null"]).space.arms


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["space.loss.nts=[1,2]"], "Did you mean loss.nst?"),
        (["trails=3"], "Did you mean trials?"),
        (["space.loss.nst=[1,-2]"], "loss.nst"),
        (["space.loss.nst=[]"], "has no values"),
        (["space.seed=[1,2]"], "List seeds under `seeds`"),
        (["space.loss.nst.low=1", *RANDOM], "both `low` and `high`"),
        (["space.loss.nst.low=2", "space.loss.nst.high=1", *RANDOM], "less than high"),
        (["space.loss.nst.low=0", "space.loss.nst.high=1", "space.loss.nst.log=true", *RANDOM], "above 0"),
        (["space.loss.nst.low=1", "space.loss.nst.high=2"], "a grid needs listed values"),
        (["space.loss.nst=[1,2]", "arms.a.loss.nst=3"], "both the space and an arm"),
        (["search=optuna"], "needs a budget"),
        (["seeds=[1,1]"], "listed twice"),
        (["metric=test.bleu"], "Choose a validation score"),
        (["resources.ranks=2", "resources.gpus=0.5"], "can share a GPU"),
        (["space.data.max_tokens.low=30", "space.data.max_tokens.high=60", *RANDOM], "shapes the cache"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(fresh, overrides, cause):
    dkd("sweep", *sweep_arguments(fresh, *overrides)).refused(cause)
    assert not fresh.output.exists() and not fresh.cache.exists()


def test_a_recipe_and_a_sweep_are_not_taken_for_each_other(trained):
    dkd("sweep", "translation/smoke").refused("is not a sweep")
    dkd("train", "sweeps/smoke").refused("dkd sweep")
    before = contents(trained.output)
    dkd("sweep", *sweep_arguments(trained, "space.loss.nst=[1,2]")).refused("is not a sweep of dkd's")
    assert contents(trained.output) == before


def test_weights_share_one_cache_and_each_listed_teacher_gets_its_own(fresh):
    assert (
        len(SweepCaches(load_sweep(fresh, "space.loss.nst=[0,1,2]", "space.student.layers=[1,2]")).tasks_to_cache())
        == 1
    )
    caches = SweepCaches(load_sweep(fresh, "space.loss.nst=[1,2]", "space.teacher.seeded.width=[48,32,16]"))
    folders = [cache_folder(task) for task in caches.tasks_to_cache()]
    assert (len(set(folders)), len(folders), folders[0]) == (3, 3, fresh.cache)
    assert cache_folder(caches.task({"loss.nst": 1, "teacher.seeded.width": 16})) == folders[2]


def test_vqa_weights_layers_and_heads_share_one_cache(tmp_path):
    space = ["space.loss.cls.low=0", "space.loss.cls.high=2", "arms.a.loss.cls_layers=[1]", "arms.b.loss.cls_heads=[1]"]
    caches = SweepCaches(load_sweep(new_project("vqa", tmp_path), *space, *RANDOM))
    caches.check_ranges()
    assert len(caches.tasks_to_cache()) == 1


def test_submit_chains_each_missing_cache_before_the_sweep(cached, monkeypatch):
    monkeypatch.setenv("HOME", str(cached.root))
    arguments = sweep_arguments(cached, "space.teacher.seeded.width=[48,32]")
    jobs = dkd("submit", *arguments, "--nodes=2", "--dry-run", "--json").json["jobs"]
    assert [job["stage"] for job in jobs] == ["cache-2", "sweep"]
