"""Helpers for the tests that run a VQA student on a batch, or that train one on several ranks."""

import pytest

from dkd.cache.joined import JoinedReader, check_cache
from tests.conftest import column
from tests.launching import launch_cases


def training_samples(project, rows, *overrides):
    """Reads these rows of the project's cached training split, with the fields that its student trains on."""
    task = project.task(*overrides)
    cache = check_cache(task)
    fields = task.student_spec.training_fields(cache.stored_fields("train"))
    return JoinedReader(cache, "train", fields).read(rows)


def assert_zero_3_equals_one_rank(project, *overrides):
    """Trains on one rank, and on two at ZeRO-3, and asserts that the losses against the teacher's answers agree."""
    project("train", *overrides).ok()

    sharded_run = project.root / "sharded"
    arguments = project.arguments(*overrides, "train.zero_stage=3", f"output={sharded_run}")
    assert launch_cases(2, {"sharded": ["train", *arguments]}, project.root) == {"sharded": [None, None]}
    assert column(sharded_run, "pred") == pytest.approx(column(project.output, "pred"), abs=1e-4)
