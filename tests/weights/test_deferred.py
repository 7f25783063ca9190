"""A deferred model has exactly the weights of an ordinary one, and takes no memory for them."""

import copy
from contextlib import nullcontext

import numpy as np
import psutil
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dkd.distributed import heap
from dkd.sdk.models.loading import load_model
from dkd.weights.deferred import deferred_init
from dkd.weights.on_demand import extract_weights, materialized

CPU = torch.device("cpu")
EDITS = [
    lambda a, b: a.normal_(),
    lambda a, b: a[3].zero_(),
    lambda a, b: a[:, 2:5].uniform_(),
    lambda a, b: a.mul_(b),
    lambda a, b: a.add_(a.T.clone()),
    lambda a, b: a.copy_(b.T),
    lambda a, b: a.copy_(b.bfloat16()),
    lambda a, b: a.sub_(b.mean(0)),
    lambda a, b: a.index_put_((b[:, 0] > 0,), torch.tensor(0.5)),
    lambda a, b: a.copy_(torch.where(b > 0, torch.randn(16, 16), a)),
    lambda a, b: torch.add(b, 1, out=a),
    lambda a, b: nn.init.trunc_normal_(a),
    lambda a, b: a.copy_(copy.deepcopy(b)),
    lambda a, b: a.add_(float(b.numpy().max())),
    lambda a, b: a.add_(b[0].tolist()[0]),
    lambda a, b: a.normal_(generator=torch.Generator().manual_seed(3)),
    lambda a, b: torch._foreach_mul_([a, b], 0.5),
]


def weights_after(build, *, is_deferred):
    """Returns the weights and buffers of the model that `build` makes, and the random draw that comes after."""
    torch.manual_seed(0)
    with deferred_init(smallest_bytes=0) if is_deferred else nullcontext():
        model = build()
        load_weight = extract_weights(model)

    # The order of loading must not matter, so they are loaded backwards.
    names = [name for name, _ in model.named_parameters()]
    weights = {name: load_weight(name) for name in reversed(names)}
    return weights | dict(model.named_buffers()) | {"the next draw": torch.rand(3)}


def assert_same_as_ordinary(build):
    deferred = weights_after(build, is_deferred=True)
    ordinary = weights_after(build, is_deferred=False)
    torch.testing.assert_close(deferred, ordinary, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from(range(len(EDITS))), st.permutations(range(3))), max_size=25))
def test_any_sequence_of_edits_gives_the_same_weights(edits):
    def build():
        model = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        model.register_buffer("table", model[0].weight.data * 2)
        for edit, (target, source, _) in edits:
            EDITS[edit](model[target].weight.data, model[source].weight.data)
        return model

    assert_same_as_ordinary(build)


def test_an_array_that_is_filled_again_for_each_layer():
    def build():
        model = nn.ModuleList(nn.Linear(300, 300) for _ in range(2))
        array = np.empty((300, 300), np.float32)
        for index, layer in enumerate(model):
            array.fill(index)
            layer.weight.data.copy_(torch.from_numpy(array))
        return model

    assert_same_as_ordinary(build)


def bert(width, layers):
    """Returns a BERT of this size with random weights."""
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return transformers.BertModel(transformers.BertConfig(vocab_size=1000, num_attention_heads=2, **sizes))


def test_a_pretrained_weight_that_is_copied_and_then_changed(tmp_path):
    model = bert(256, 1)
    model.save_pretrained(tmp_path)

    def build():
        pretrained = load_model(transformers.BertModel, tmp_path, config=model.config, new="pooler")
        both = nn.ModuleList([pretrained, copy.deepcopy(pretrained)])
        pretrained.get_input_embeddings().weight.data[5:].normal_()
        return both

    assert_same_as_ordinary(build)


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_a_large_model_takes_little_memory(tmp_path, is_pretrained):
    """The memory is measured when all of the layers have been made."""
    model = bert(512, 12)
    model.bfloat16().save_pretrained(tmp_path)
    config = model.config
    size = 4 * model.num_parameters()

    def private_bytes():
        heap.return_freed_memory()  # Or freed blocks would count, in the holes that earlier tests left in the heap.
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    del model
    before = private_bytes()
    with deferred_init():
        model = (
            load_model(transformers.BertModel, tmp_path, config=config, new="pooler")
            if is_pretrained
            else bert(512, 12)
        )
        assert private_bytes() - before < size / 4
        load_weight = extract_weights(model)
    assert private_bytes() - before < size / 4
    assert load_weight("encoder.layer.11.output.dense.weight").std() == pytest.approx(0.02, rel=0.01)


class Odd(nn.Module):
    """Reads its weights outside their modules, and in several ways."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)
        self.recurrent = nn.GRU(4, 4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, input_ids):
        hidden_states, _ = self.recurrent(self.table.weight[input_ids])
        hidden_states = self.norm(hidden_states).to(self.table.weight.dtype)
        logits = hidden_states @ self.table.weight.T
        return logits + torch.cat([self.table.weight, self.table.weight.data]).mean()


@pytest.mark.parametrize(("memory_budget", "loads"), [(0, 4), (4 * 9 * 4 + 2 * 4 * 12 * 4, 1), (10**6, 1)])
def test_a_materialized_model_predicts_as_a_whole_one_and_keeps_what_fits(memory_budget, loads):
    model = Odd().eval()
    input_ids = torch.tensor([1, 5, 2])
    expected = model(input_ids)
    load_weight = extract_weights(model)
    loaded_names = []

    def recording_load(name):
        loaded_names.append(name)
        return load_weight(name)

    with materialized(model, recording_load, CPU, memory_budget), torch.inference_mode():
        assert torch.equal(model(input_ids), expected)
    assert loaded_names.count("table.weight") == loads
    assert type(model.table.weight) is nn.Parameter and model(input_ids).isnan().all()


def test_a_materialized_model_can_be_cast():
    model = nn.Linear(4, 4)
    weights = extract_weights(model)
    with materialized(model, weights, CPU, memory_budget=0):
        assert model.bfloat16()(torch.ones(4, dtype=torch.bfloat16)).isfinite().all()
    assert model.weight.dtype == torch.float32


def test_a_model_that_is_built_under_another_default_type():
    def build():
        torch.set_default_dtype(torch.bfloat16)
        try:
            return nn.ParameterList([torch.rand(20, 20)])
        finally:
            torch.set_default_dtype(torch.float32)

    assert_same_as_ordinary(build)
