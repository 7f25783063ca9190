"""Checks that a model whose linear layers are frozen computes what it did before, and has the same size."""

import pytest
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from dkd.api import ModelInfo, freeze_linear_layers
from dkd.sdk.nn.frozen_linear import FrozenLinear
from dkd.tasks.lm.decoding.drafts import Request
from dkd.tasks.lm.generation import ReplyWriter
from dkd.tasks.lm.network import CausalModel
from dkd.weights import on_demand

CPU = torch.device("cpu")
VOCAB_SIZE = 300


def wide_llama(is_tied):
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=256,
        intermediate_size=320,
        num_hidden_layers=2,
        num_attention_heads=4,
        attention_bias=True,
        tie_word_embeddings=is_tied,
        initializer_range=0.1,
        eos_token_id=None,
    )
    model = LlamaForCausalLM(config).eval()
    nn.init.normal_(model.model.layers[0].self_attn.q_proj.bias)
    return model


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_a_frozen_model_has_the_same_logits_weights_and_size(is_tied, dtype, tolerance):
    model = wide_llama(is_tied).to(dtype)
    input_ids = torch.randint(VOCAB_SIZE, (3, 7))
    expected = model(input_ids).logits.float()
    info = ModelInfo.of(model)
    weight = model.model.layers[1].mlp.down_proj.weight.clone()

    freeze_linear_layers(model, model.lm_head)

    assert (model(input_ids).logits - expected).norm() <= tolerance * expected.norm()
    assert ModelInfo.of(model) == info
    assert torch.equal(model.model.layers[1].mlp.down_proj.weight, weight)


def test_a_frozen_model_writes_the_replies_of_stock_generate():
    model = wide_llama(is_tied=False)
    prompts = [[3, 4, 5], [6], [7, 8, 9, 10, 11]]
    expected = [model.generate(torch.tensor([prompt]), max_new_tokens=8)[0, -8:].tolist() for prompt in prompts]

    CausalModel.frozen(model, "llama", CPU)
    replies = ReplyWriter(model, "llama", [], VOCAB_SIZE, 512, CPU).generate([Request(ids, 8) for ids in prompts])

    assert not any(isinstance(module, nn.Linear) for module in model.modules())
    assert [reply.token_ids for reply in replies] == expected


def test_a_layer_that_is_small_or_computes_something_else_is_left_alone():
    class Doubled(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    offloaded = nn.Linear(256, 256)
    offloaded.forward = lambda inputs: inputs
    model = nn.Sequential(nn.Linear(256, 256), Doubled(256, 256), offloaded, nn.Linear(256, 8))

    freeze_linear_layers(model)

    assert [type(layer) for layer in model] == [FrozenLinear, Doubled, nn.Linear, nn.Linear]


def test_weights_that_are_loaded_on_demand_stay_so():
    model = nn.Sequential(nn.Linear(256, 256))
    on_demand.materialize(model, on_demand.extract_weights(model), CPU, memory_budget=0)
    freeze_linear_layers(model)
    assert type(model[0]) is nn.Linear
