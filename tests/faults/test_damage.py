"""Damaged checkpoints, and disks that fill up."""

import shutil
import subprocess

import pytest

from tests.conftest import column, contents, dkd, flip_byte
from tests.faults.jobs import TASKS, Job, new_project
from tests.launching import needs_root

NEWEST = "checkpoints/step-00000060"
HARMS = {
    "optimizer.safetensors": lambda path: flip_byte(path, -1),
    "weights.safetensors": lambda path: path.unlink(),
    "state.json": lambda path: path.write_text(path.read_text().replace('"updates": 60', '"updates": 68')),
}


@pytest.mark.parametrize("name", HARMS)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(trained, finished, name):
    (trained.output / "results.json").unlink()
    HARMS[name](trained.output / NEWEST / name)
    harmed = contents(trained.output / NEWEST)
    stderr = trained("train").ok().err
    assert f"{NEWEST}/{name} is damaged" in stderr and "Falling back to the checkpoint of step 40" in stderr
    assert column(trained.output, "loss") == column(finished.output, "loss")
    assert contents(trained.output / NEWEST) == contents(finished.output / NEWEST)
    assert contents(trained.output / "checkpoints/damaged-step-00000060") == harmed


def test_a_finished_run_falls_back_only_when_it_has_more_to_do(trained, finished):
    (trained.output / NEWEST / "state.json").write_bytes(bytes(100))
    before = contents(trained.output)
    assert "nothing to do" in trained("train").ok().err
    assert contents(trained.output) == before
    assert "Falling back" in trained("train", "train.steps=62").ok().err
    assert column(trained.output, "loss")[:60] == column(finished.output, "loss")


def test_with_no_whole_checkpoint_nothing_is_touched(trained):
    for path in trained.output.glob("checkpoints/*/weights.safetensors"):
        flip_byte(path, -1)
    before = contents(trained.output)
    trained("train", "train.steps=70").refused("No checkpoint in", "delete them to begin again")
    assert contents(trained.output) == before


def test_a_checkpoint_of_a_newer_dkd_is_not_taken_for_a_damaged_one(trained):
    path = trained.output / NEWEST / "state.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 99'))
    trained("train", "train.steps=70").refused("Upgrade dkd")


def test_the_zeros_that_a_crashed_machine_leaves_in_the_metrics(cached, finished):
    cached("train", "train.steps=5").ok()
    with (cached.output / "metrics.jsonl").open("ab") as file:
        file.write(bytes(300) + b'"lr": 0.1}\n')
    cached("train", "train.steps=8").ok()
    assert column(cached.output, "loss") == column(finished.output, "loss")[:8]


class Disk:
    """A small file system that a test can fill."""

    def __init__(self, path):
        self.path = path
        self.filler = path / "filler"

    def fill(self, leave=0):
        """Takes all the free space but `leave` bytes."""
        self.filler.write_bytes(bytes(shutil.disk_usage(self.path).free - leave))


@pytest.fixture
def disk(tmp_path):
    path = tmp_path / "disk"
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", path], check=True)
    yield Disk(path)
    subprocess.run(["umount", "--lazy", path], check=True)


@needs_root
@pytest.mark.parametrize("task", TASKS)
def test_a_disk_that_fills_up_leaves_the_last_checkpoint_whole(tmp_path, disk, task):
    project = new_project(task, tmp_path / "project")
    output = disk.path / "run"
    project("run", "train.steps=8").ok()
    project("train", f"output={output}", "train.steps=4").ok()
    before = contents(output / "checkpoints")
    disk.fill(leave=40_000)
    project("train", f"output={output}", "train.steps=8").refused("step-00000008: ", "No space left on device")
    assert contents(output / "checkpoints") == before
    disk.filler.unlink()
    assert "Resuming after step 4" in project("train", f"output={output}", "train.steps=8").ok().err
    assert column(output, "loss") == column(project.output, "loss")


@needs_root
def test_a_disk_that_fills_up_leaves_the_finished_shards_whole(fresh, disk):
    cache = disk.path / "cache"
    size = "cache.shard_size=4"
    with Job("cache", fresh.arguments(f"cache.dir={cache}", size), ranks=2) as job:
        job.until((cache / "source_embeddings/train-000004.tar").exists)
        subprocess.run(["dd", "if=/dev/zero", f"of={disk.filler}", "bs=1M"], check=False, capture_output=True)
        job.finish().refused(cache, "No space left on device")
    disk.filler.unlink()
    stderr = fresh("cache", f"cache.dir={cache}", size).ok().err
    assert "damaged" not in stderr and stderr.count("Writing 150 ") == 1
    dkd("inspect", cache, "--verify").ok()
