"""What `dkd submit` writes, and what it refuses. `test_slurm.py` runs the scripts."""

import re
import shutil
from pathlib import Path

import pytest

from dkd.sdk.registry import load_task
from tests.conftest import contents, dkd
from tests.faults.jobs import new_project
from tests.launching import ROOT
from tests.sweeps.files import sweep_arguments


@pytest.fixture(autouse=True)
def _no_site_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("DKD_SITE", raising=False)


def scripts_for(project, *arguments):
    """Returns the text of each script that a dry run writes, by stage."""
    jobs = dkd("submit", *project.arguments(*arguments), "--dry-run", "--json").json["jobs"]
    assert [job["id"] for job in jobs] == [None] * len(jobs)
    return {job["stage"]: Path(job["script"]).read_text() for job in jobs}


def test_there_is_a_job_for_each_unfinished_stage(tmp_path):
    project = new_project("vqa", tmp_path)
    fine_tuning = ["teacher.fine_tune=true", "teacher.train.steps=2", "train.steps=2"]
    stages = ["data", "teacher", "cache", "train"]
    for done, stage in enumerate(stages):
        assert list(scripts_for(project, *fine_tuning)) == stages[done:]
        project("run", *fine_tuning, f"--stage={stage}").ok()
    assert scripts_for(project, *fine_tuning) == {}
    assert list(scripts_for(project, *fine_tuning, "train.steps=3")) == ["train"]
    assert list(scripts_for(project, *fine_tuning, "--stage=cache")) == ["cache"]


def test_a_language_model_has_two_jobs_and_a_student_that_cannot_work_has_none(tmp_path):
    project = new_project("lm", tmp_path)
    assert list(scripts_for(project)) == ["cache", "train"]
    dkd("submit", *project.arguments("student.layers=9")).refused("are 0 to 2")


def test_a_stale_cache_gets_a_job_and_another_recipes_run_is_refused_before_the_queue(trained):
    assert list(scripts_for(trained, "output=new", "data.max_tokens=40")) == ["cache", "train"]
    assert f"{trained.cache}/version-" in Path("new/slurm/recipe.yaml").read_text()
    dkd("submit", *trained.arguments("loss.nst=1")).refused("another recipe's run")


def test_a_missing_shard_gets_a_cache_job(cached):
    (cached.teacher_column / "train-000001.tar").unlink()
    assert list(scripts_for(cached)) == ["cache", "train"]


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_the_example_site(cached, tmp_path, encode):
    site = tmp_path / ".config/dkd/site.yaml"
    site.parent.mkdir(parents=True)
    site.write_bytes(encode((ROOT / "infra/slurm/site.yaml").read_text().replace('"4:00:00"', "4:00:00")))
    lines = scripts_for(cached, "--nodes=3")["train"].split("\n")
    options = ["nodes=3", "ntasks-per-node=4", "gpus-per-node=4", "time=4:00:00", "constraint=a100|h100"]
    assert {f"#SBATCH --{option}" for option in [*options, "qos=preemptible", "partition=gpu"]} <= set(lines)
    assert {"module load cuda", "export NCCL_SOCKET_IFNAME=ib0"} <= set(lines)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("partion: gpu", "Did you mean partition?"),
        ("time: 4 hours", "such as 4:00:00"),
        ('account: "a\\nb"', "one line"),
        ("gpus_per_node: many", "gpus_per_node"),
        (None, "does not exist"),
    ],
)
def test_a_mistake_in_the_site_file(cached, tmp_path, text, cause):
    if text:
        (tmp_path / "site.yaml").write_text(text)
    dkd("submit", *cached.arguments(), "--site=site.yaml").refused("site.yaml", cause)
    assert not cached.output.exists()


def test_no_password_is_written_and_nodes_leave_sqlite_alone(cached):
    script = scripts_for(cached, "tracking.uri=http://me:s3cret/s3cret@127.0.0.1:1")["train"]
    assert "${DKD_PRIVATE_OVERRIDES:?" in script
    assert not any(b"s3cret" in content for content in contents(cached.output).values())
    assert not load_task(str(cached.output / "slurm/recipe.yaml")).recipe.tracking.required

    log = dkd("submit", *cached.arguments("tracking.uri=sqlite:///mine.db"), "--dry-run").ok().err
    assert load_task(str(cached.output / "slurm/recipe.yaml")).recipe.tracking.is_off
    assert "dkd ui" in log and "mine.db" in log


def test_a_machine_without_slurm(cached, monkeypatch):
    monkeypatch.setenv("PATH", "")
    dkd("submit", *cached.arguments()).refused("no sbatch", "--dry-run")


def test_a_job_takes_its_passwords_from_the_environment(fresh, monkeypatch):
    monkeypatch.setenv("DKD_PRIVATE_OVERRIDES", "tracking.uri=http://me:a@127.0.0.1:1\ncache.dir=abfs://box@account/c")
    recipe = load_task(fresh.recipe).recipe
    assert (recipe.tracking.uri, recipe.flat()["cache.dir"]) == ("http://me:a@127.0.0.1:1", "abfs://box@account/c")


def test_a_finished_run_is_not_staged(trained):
    assert "nothing to do" in trained("train", "cache.stage=local").ok().err
    assert not Path("local").exists()


def test_a_site_that_asks_for_a_gpu_for_each_task_lets_its_ranks_see_them_all(cached, tmp_path):
    assert "--gpu-bind" not in scripts_for(cached)["train"]
    (tmp_path / "site.yaml").write_text("ranks_per_node: 4\nsbatch: {gpus-per-task: 'h100:1'}")
    script = scripts_for(cached, "--site=site.yaml")["train"]
    assert "#SBATCH --gpus-per-task=h100:1\n" in script and re.search(r"srun .* --gpu-bind=none", script)
    (job,) = dkd("submit", *sweep_arguments(cached), "--site=site.yaml", "--dry-run", "--json").json["jobs"]
    assert "#SBATCH --gpus-per-task=h100:4\n" in Path(job["script"]).read_text()


def test_an_option_with_no_value_is_given_as_a_flag(cached, tmp_path):
    (tmp_path / "site.yaml").write_text("sbatch:\n  exclusive:\n  contiguous: true\n  hold: false\n  qos: high\n")
    script = scripts_for(cached, "--site=site.yaml")["train"]
    assert "#SBATCH --exclusive\n#SBATCH --contiguous\n#SBATCH --qos=high\n" in script and "--hold" not in script


def test_a_run_is_not_finished_for_another_corpus(fresh):
    corpus_copy = Path(shutil.copytree(fresh.data, "other")).resolve()
    default_cache = ["cache.dir=null", "train.steps=1"]
    fresh("run", *default_cache).ok()
    submit = ["submit", *fresh.arguments(*default_cache, f"data.root={corpus_copy}"), "--dry-run"]
    assert "The run is finished" in dkd(*submit).ok().out
    (corpus_copy / "train.de").write_text((corpus_copy / "train.de").read_text().replace("Hund", "Fuchs"))
    dkd(*submit).refused("another corpus or teacher")
    fresh("run", *default_cache, f"data.root={corpus_copy}").refused("another corpus or teacher")
    assert len(list(Path("caches").iterdir())) == 1
    fresh.write("train.de", fresh.lines("train.de")[::-1])
    dkd("submit", *fresh.arguments(*default_cache), "--dry-run").refused("another corpus or teacher")
    (cache,) = Path("caches").iterdir()
    dkd("submit", *fresh.arguments("train.steps=1", f"cache.dir={cache}"), "--dry-run").refused("train.de has changed")
