"""Holds a pruned model of each family to the whole one with the same parts zeroed, and to stock `transformers`."""

import copy

import pytest
import torch

from dkd.api import UserError, candidate_shapes, cut_model, measure_importance, most_important, save_model
from dkd.tasks.lm.layer_stack import find_layer_stack
from dkd.tasks.lm.loading import load_causal_model
from dkd.tasks.lm.pruning.families import VOCABULARY, fixed_shape, free_axes, prunable_of
from dkd.tasks.lm.pruning.keys import Prune
from tests.tasks.lm.families import SETTINGS, tiny_model

INPUT_IDS = torch.tensor([[5, 9, 2, 77, 31, 8, 8, 120, 64, 3, 15, 200]])
SHAPE = {"neurons": 11, "heads": 1, "width": 20, "layers": 2}
UNCUTTABLE = ("gemma3n_text", "gemma4_text")
FAMILIES = [family for family in SETTINGS if family not in UNCUTTABLE]


@torch.no_grad()
def model_of(family, **settings):
    """Returns a model with two groups of heads, whose gains and biases would show if they went to the wrong place."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64}
    model = tiny_model(family, **(sizes | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    return model


@torch.no_grad()
def logits_of(model, input_ids=INPUT_IDS):
    return model(input_ids, use_cache=False).logits


def importance_of(prunable, model):
    return measure_importance(prunable, model, lambda: logits_of(model))


def others(kept, size):
    return [unit for unit in range(size) if unit not in kept]


@torch.no_grad()
def zeroed(model, selection):
    """Silences what a selection leaves out, by hooks that know nothing of where the weights are."""
    model = copy.deepcopy(model)
    config = model.config.get_text_config()

    def silence(values, kept, size):
        values = values.clone()
        values.unflatten(-1, (size, -1))[..., others(kept, size), :] = 0
        return values

    for site, kept in selection.items():
        if site == "layers":
            for index in others(kept, config.num_hidden_layers):
                find_layer_stack(model)[index].register_forward_hook(lambda module, inputs, output: inputs[0])
        elif site == "width":
            writers = [module for name, module in model.named_modules() if name.endswith(("embed_tokens", "mlp"))]
            writers += [module for name, module in model.named_modules() if name.endswith("o_proj")]
            for module in writers:
                module.register_forward_hook(lambda _, inputs, output, kept=kept: silence(output, kept, 64))
        else:
            size = config.num_key_value_heads if site.endswith("o_proj") else config.intermediate_size
            model.get_submodule(site).register_forward_pre_hook(
                lambda _, inputs, kept=kept, size=size: silence(inputs[0], kept, size)
            )
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pruned_model_is_the_whole_one_with_those_parts_zeroed_and_loads_as_a_stock_one(family, tmp_path):
    model = model_of(family)
    prunable = prunable_of(model.config)
    importance = importance_of(prunable, model)
    whole_shape = {name: size for name, size in prunable.sizes.items() if name != VOCABULARY}
    uncut = cut_model(prunable, model, most_important(prunable, importance, whole_shape))
    assert torch.equal(logits_of(uncut), logits_of(model))

    shape = {name: SHAPE[name] for name in free_axes(prunable, fixed={})}
    selection = most_important(prunable, importance, shape)
    kept_ids = torch.tensor(sorted({0, 1, 263, *INPUT_IDS[0].tolist()}))
    pruned = cut_model(prunable, model, selection | {VOCABULARY: kept_ids})
    assert pruned.num_parameters() == prunable.parameter_count(shape | {VOCABULARY: len(kept_ids)})

    save_model(pruned, tmp_path)
    expected = logits_of(zeroed(model, selection))[..., kept_ids]
    assert (expected - logits_of(model)[..., kept_ids]).abs().max() > 0.1
    for loaded in (pruned, load_causal_model(tmp_path)):
        actual = logits_of(loaded, torch.searchsorted(kept_ids, INPUT_IDS))
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


def test_a_tied_embedding_stays_tied():
    model = model_of("llama", tie_word_embeddings=True)
    pruned = cut_model(prunable_of(model.config), model, {"width": torch.arange(32), VOCABULARY: torch.arange(100)})
    assert pruned.lm_head.weight is pruned.model.embed_tokens.weight
    assert pruned.lm_head.weight.shape == (100, 32)


@torch.no_grad()
def test_the_parts_that_do_nothing_are_the_ones_to_go():
    model = model_of("llama")
    for index, layer in enumerate(model.model.layers):
        layer.mlp.up_proj.weight[index : index + 4] = 0  # These neurons are never active,
        layer.mlp.down_proj.weight[:, 20:24] = 0  # and nothing reads these.
        layer.self_attn.v_proj.weight.unflatten(0, (2, -1))[index % 2] = 0
        for writer in (layer.mlp.down_proj, layer.self_attn.o_proj):
            writer.weight[8:24] = 0
            writer.weight *= index != 1
    model.model.embed_tokens.weight[:, 8:24] = 0

    prunable = prunable_of(model.config)
    shape = {"neurons": 24, "heads": 1, "width": 48, "layers": 2}
    pruned = cut_model(prunable, model, most_important(prunable, importance_of(prunable, model), shape))
    torch.testing.assert_close(logits_of(pruned), logits_of(model), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("share", [0.7, 0.3, 0.1])
def test_the_shapes_of_a_size_differ_and_nearly_fill_it(share):
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    with torch.device("meta"):
        config = tiny_model("llama", head_dim=64, num_hidden_layers=6, **sizes).config
    prunable = prunable_of(config)
    budget = share * prunable.parameter_count({})

    shapes = candidate_shapes(prunable, budget, {}, free_axes(prunable, {}))
    assert len(shapes) >= 2
    for shape in shapes:
        assert 0.85 * budget < prunable.parameter_count(shape) <= budget
        assert shape["neurons"] % 32 == shape["width"] % 32 == shape["width"] % (3 * shape["heads"]) == 0


@pytest.mark.parametrize(
    ("family", "keys", "phrase"),
    [
        ("gemma4_text", {"vocabulary": True}, "cannot cut the vocabulary"),
        ("gemma3n_text", {"neurons": 8}, "cannot cut the neurons"),
        ("mixtral", {"neurons": 8}, "It can cut its heads, width, vocabulary, layers"),
        ("gemma3_text", {"width": 32}, "cannot cut the width"),
        ("llama", {"heads": 3}, "groups of 2"),
        ("llama", {"layers": 4}, "has only 3"),
        ("llama", {"width": 30}, "would not load"),
    ],
)
def test_a_cut_that_a_model_does_not_allow_is_refused(family, keys, phrase):
    with pytest.raises(UserError, match=phrase):
        fixed_shape(Prune(**keys), prunable_of(model_of(family).config), "the model")
