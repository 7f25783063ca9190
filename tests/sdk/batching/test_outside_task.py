"""Checks that a task outside dkd gets fixed shapes, and a fused output layer, from the public names."""

from pathlib import Path

import pytest

from dkd.config import files
from tests.conftest import column, dkd
from tests.sdk.batching import outside_task

RECIPE = """
task: counting
output: run
cache: {dir: cache}
tracking: {uri: none}
train: {steps: 30, lr: 0.03, log_every: 1, precision: fp32, workers: 0}
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Registers the task by an entry point, as installing its package would, and writes its recipe."""
    metadata = tmp_path / "site/counting-1.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: counting\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[dkd.tasks]\ncounting = {outside_task.__name__}:Counting\n")
    monkeypatch.syspath_prepend(metadata.parent)
    Path("counting.yaml").write_text(RECIPE)

    files.installed_tasks.cache_clear()
    yield
    files.installed_tasks.cache_clear()


def test_an_outside_task_gets_few_shapes_and_the_same_losses_also_at_zero_3(installed, monkeypatch):
    shapes_seen = set()
    forward = outside_task.CountingStudent.forward

    def recording_forward(student, batch):
        if student.training and batch["packing"].sequence_count > 1:
            shapes_seen.add((*batch["packing"].is_token.shape, len(batch["input_ids"])))
        return forward(student, batch)

    monkeypatch.setattr(outside_task.CountingStudent, "forward", recording_forward)
    dkd("run", "counting.yaml", "output=plain", "--ranks=1").ok()
    plain_shape_count = len(shapes_seen)

    shapes_seen.clear()
    dkd("run", "counting.yaml", "output=fixed", "train.fixed_shapes=true", "train.zero_stage=3", "--ranks=1").ok()
    assert 1 <= len(shapes_seen) <= 6 < plain_shape_count
    assert all(size % 8 == 0 for shape in shapes_seen for size in shape)

    losses = column(Path("fixed"), "loss")
    assert losses == pytest.approx(column(Path("plain"), "loss"), rel=1e-4)
    assert losses[-1] < losses[0] / 2
