"""A task of one's own needs no code for a large student or teacher."""

import pytest
import torch
from safetensors.torch import load_file

from tests.cache.test_large_teachers import assert_same_cache_from_a_disk
from tests.conftest import column, contents


def test_its_teacher_can_be_read_from_a_disk(fresh):
    assert_same_cache_from_a_disk(fresh)


def test_its_pretrained_student_gives_the_same_run_when_it_is_never_whole(fresh):
    fresh("run", "train.steps=6").ok()
    large = ["train.zero_stage=3", "train.max_gathered=0", "train.activation_checkpointing=true"]
    fresh("train", "train.steps=6", *large, "train.export_precision=bf16", f"output={fresh.root / 'large'}").ok()
    assert column(fresh.root / "large", "loss") == pytest.approx(column(fresh.output, "loss"), abs=1e-4)
    assert contents(fresh.root / "large/samples") == contents(fresh.output / "samples")
    assert {one.dtype for one in load_file(fresh.root / "large/model/model.safetensors").values()} == {torch.bfloat16}
