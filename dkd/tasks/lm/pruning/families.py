"""Says along which axes each family of causal models can be cut, and refuses a cut that a model does not allow."""

from typing import Any

import torch

from dkd.api import ModelShape, Prunable, PrunableLayers, PruningAxis, UserError
from dkd.tasks.lm.layer_stack import find_layer_stack, keep_model_layers
from dkd.tasks.lm.loading import auto_class
from dkd.tasks.lm.pruning.keys import Prune

VOCABULARY = "vocabulary"

_EVERY_AXIS = ("neurons", "heads", "width", VOCABULARY)
_AXES_BY_FAMILY = {
    **dict.fromkeys(("llama", "mistral", "qwen3", "smollm3"), _EVERY_AXIS),
    # Gemma scales its embedding by its width, and its norms by 1 + their weight.
    **dict.fromkeys(("gemma2", "gemma3_text"), ("neurons", "heads", VOCABULARY)),
    # In these, a head's size follows from the width, or one weight or norm spans all the heads.
    **dict.fromkeys(("qwen2", "qwen2_5_vl_text", "phi", "phi3", "gpt_neox", "olmo2"), ("neurons", VOCABULARY)),
    # The neurons of experts are not cut.
    **dict.fromkeys(("mixtral", "qwen3_moe"), ("heads", "width", VOCABULARY)),
    **dict.fromkeys(("gpt_oss", "llama4_text"), ("heads", VOCABULARY)),
}
"""The axes of each `model_type`, besides its layers."""

_NEURON_READERS = ("down_proj", "fc2", "dense_4h_to_h")
_STEP = 32
"""llama.cpp quantizes rows in blocks of this many weights."""


def prunable_of(config: Any) -> Prunable:
    """Describes the causal model that has this configuration."""
    text_config = config.get_text_config()
    names = set(_AXES_BY_FAMILY.get(text_config.model_type, ()))
    if text_config is not config:  # An image encoder writes into the hidden states too.
        names.discard("width")

    axes = []
    if "neurons" in names:
        size = text_config.intermediate_size
        axes.append(PruningAxis("neurons", size, _set_neurons, _NEURON_READERS, _step_for(size), is_tiled=True))
    if "heads" in names:
        axes.append(PruningAxis("heads", text_config.num_key_value_heads, _set_head_groups, readers=("o_proj",)))
    if "width" in names:
        size = text_config.hidden_size
        axes.append(PruningAxis("width", size, _set_width, step=_step_for(size), is_residual=True))
    if VOCABULARY in names:
        axes.append(PruningAxis(VOCABULARY, text_config.vocab_size, _set_vocabulary))

    with torch.device("meta"):
        skeleton = auto_class(config).from_config(config)
    stack = find_layer_stack(skeleton)
    path = next(name for name, module in skeleton.named_modules() if module is stack)
    return Prunable(config, auto_class(config), axes, PrunableLayers(path, len(stack), _keep_pruned_layers))


def _step_for(size: int) -> int:
    return _STEP if size >= 4 * _STEP else 1


def _keep_pruned_layers(model: Any, indices: list[int]) -> None:
    keep_model_layers(model, indices, key="student.prune.layers")


def _set_neurons(config: Any, count: int) -> None:
    config.get_text_config().intermediate_size = count


def _set_head_groups(config: Any, count: int) -> None:
    text_config = config.get_text_config()
    _pin_head_size(text_config)
    text_config.num_attention_heads = count * heads_per_group(config)
    text_config.num_key_value_heads = count


def _set_width(config: Any, width: int) -> None:
    _pin_head_size(config)
    config.rms_norm_eps *= config.hidden_size / width  # The mean square that it is added to grows by as much.
    config.hidden_size = width


def _set_vocabulary(config: Any, size: int) -> None:
    text_config = config.get_text_config()
    text_config.vocab_size = size
    if (text_config.pad_token_id or 0) >= size:  # The embedding checks this id, which is renumbered later.
        text_config.pad_token_id = None


def _pin_head_size(config: Any) -> None:
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def heads_per_group(config: Any) -> int:
    """Returns how many attention heads share one head of keys and values."""
    text_config = config.get_text_config()
    return text_config.num_attention_heads // text_config.num_key_value_heads


def fixed_shape(prune: Prune, prunable: Prunable, name: str) -> dict[str, int]:
    """Returns the sizes that the recipe gives, in units, or refuses them. `name` is what messages call the model."""
    sizes = prunable.sizes
    for axis in [*prune.fixed_sizes, *([VOCABULARY] if prune.vocabulary else [])]:
        if axis not in sizes:
            raise UserError(
                f"dkd cannot cut the {axis} of {name}, which is a {prunable.config.model_type}. It can cut its "
                f"{', '.join(sizes)}. Unset student.prune.{axis}."
            )

    shape = {}
    for axis, size in prune.fixed_sizes.items():
        unit = heads_per_group(prunable.config) if axis == "heads" else 1
        if size > sizes[axis] * unit:
            raise UserError(f"student.prune.{axis} is {size}, and {name} has only {sizes[axis] * unit}.")
        if size % unit:
            raise UserError(f"The heads of {name} go in groups of {unit}. Give student.prune.heads a multiple of that.")
        shape[axis] = size // unit

    objection = prunable.objection_to(shape)
    if objection and not prune.size:  # A search may find sizes of the other axes that go with these.
        raise UserError(f"`transformers` would not load {name} in the shape of student.prune: {objection}")
    return shape


def free_axes(prunable: Prunable, fixed: ModelShape) -> list[str]:
    """Returns the axes that a search for a shape may cut."""
    names = [axis.name for axis in prunable.axes if axis.name != VOCABULARY]
    # Layers of several kinds must keep their pattern, which their importance knows nothing of.
    layer_types = getattr(prunable.config.get_text_config(), "layer_types", None) or ()
    if "neurons" in names and len(set(layer_types)) <= 1:
        names.append("layers")
    return [name for name in names if name not in fixed]


def describe(prunable: Prunable, shape: ModelShape) -> str:
    """Returns a shape in the recipe's terms, as in "256 neurons, 9 heads, a width of 576, 30 layers"."""
    sizes = prunable.sizes | dict(shape)
    if "heads" in sizes:
        sizes["heads"] *= heads_per_group(prunable.config)
    wordings = {"width": "a width of {size:,}", VOCABULARY: "{size:,} tokens"}
    return ", ".join(wordings.get(name, "{size:,} {name}").format(size=size, name=name) for name, size in sizes.items())
