"""A launcher's DeepSpeed file may add to the recipe, and may not contradict it."""

import json

import pytest
import torch

from dkd.config.recipe import Train
from dkd.sharding.zero_config import deepspeed_config


@pytest.fixture
def deepspeed_file(tmp_path, monkeypatch):
    """Names a file as `accelerate launch --deepspeed_config_file` does, and gives a function that writes it."""
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(tmp_path / "ds.json"))
    return lambda content: (tmp_path / "ds.json").write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("content", "in_file", "in_recipe"),
    [
        ({"zero_optimization": {"stage": 3}}, "zero_optimization.stage to 3", "train.zero_stage=2"),
        ({"bf16": {"enabled": True}}, "bf16.enabled to true", "train.precision=fp32"),
        ({"gradient_clipping": 5}, "gradient_clipping to 5", "train.clip_norm=1.0"),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps to 4", "train.accumulation=1"),
        ({"optimizer": {"params": {"lr": 0.1}}}, "optimizer.params.lr to 0.1", "train.lr=0.005"),
        ({"train_batch_size": 8}, "train_batch_size to 8", "train.batch_tokens=384"),
    ],
)
def test_a_file_that_contradicts_the_recipe_is_refused_with_both_values(
    cached, deepspeed_file, content, in_file, in_recipe
):
    deepspeed_file(content)
    cached("train").refused("ds.json", in_file, in_recipe)
    assert not cached.output.exists()


def test_a_file_that_agrees_adds_its_settings(deepspeed_file):
    deepspeed_file({"zero_optimization": {"stage": 2, "reduce_bucket_size": 77}, "bf16": {"enabled": "auto"}})
    config = deepspeed_config(Train(steps=1), "bf16", torch.nn.Linear(2, 2), torch.device("cpu"))
    assert config["zero_optimization"]["reduce_bucket_size"] == 77
    assert config["bf16"] == {"enabled": True, "check_grad_overflow": False}
