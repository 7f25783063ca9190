"""Counts the bytes that a language model's elementwise operations move, and models an H100's time from them.

Those are all operations but matrix products and attention: norms, RoPE, SwiGLU, residual sums and copies. The count is
of a layer's forward pass, its recomputation and its backward pass, in bf16.
"""

from typing import Any

import torch
import transformers
from torch._inductor import config as inductor_config

from dkd.sdk.nn.layers import enable_checkpointing
from dkd.sdk.nn.packed_attention import packed_attention_arguments
from dkd.sharding.compiling import compile_by_layer
from dkd.tasks.lm.network import CausalModel
from dkd.torch_internals import TorchDispatchMode, tree_leaves

QWEN3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_LAYERS = 36
_VOCAB_SIZE = 151_936
_TOKENS = 1000
_NOT_ELEMENTWISE = ("aten.mm", "aten.addmm", "aten.bmm", "attention", "empty", "_unsafe_view")

_PEAK_FLOPS = 989e12  # This is from an H100's data sheet.
# The rest are assumptions about what an H100 reaches in practice.
_MATMUL_FLOPS = 700e12
_BYTES_A_SECOND = 2.7e12
_OTHER_SECONDS_A_TOKEN = 14e-6  # Attention takes 8 µs of it, and the loss, communication and padding take 6.


class _Layer:
    """Holds one checkpointed layer as dkd runs it, with its inputs."""

    def __init__(self, shape: dict[str, int]) -> None:
        config = transformers.Qwen3Config(num_hidden_layers=1, vocab_size=16, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self.network = CausalModel(model, "the seeded model", torch.device("cpu")).train()
        enable_checkpointing(self.network)
        self.layer = model.model.layers[0]

        self.hidden_states = torch.randn(1, _TOKENS, config.hidden_size, dtype=torch.bfloat16, requires_grad=True)
        self.gradient = torch.randn_like(self.hidden_states)
        self.options = packed_attention_arguments(
            torch.tensor([0, _TOKENS // 2, _TOKENS], dtype=torch.int32), _TOKENS // 2
        )
        self.options["position_embeddings"] = model.model.rotary_emb(self.hidden_states, torch.arange(_TOKENS)[None])

    def forward_and_backward(self) -> None:
        output = self.layer(self.hidden_states, **self.options)
        torch.autograd.grad(output, [self.hidden_states, *self.layer.parameters()], self.gradient)


class _EagerBytes(TorchDispatchMode):
    """Adds up what each elementwise operation reads and writes."""

    total = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if not operation.is_view and not any(name in str(operation) for name in _NOT_ELEMENTWISE):
            tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
            self.total += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
        return result


def _compiled_bytes(layer: _Layer) -> int:
    """Returns what the kernels that Inductor generates read and write, by its own count after it has fused them."""
    sizes: list[int] = []

    def count(nodes: list[Any]) -> list[Any]:
        sizes.extend(node.get_read_write_buffers_sizes() for node in nodes if not node.is_extern())
        return nodes

    compile_by_layer(layer.network)
    with inductor_config.patch(_post_fusion_custom_pass=count, force_disable_caches=True):
        layer.forward_and_backward()
    if not sizes:
        raise RuntimeError("The layer was not compiled.")
    return sum(sizes)


def bytes_a_token(shape: dict[str, int]) -> dict[str, float]:
    """Returns the bytes that all of the model's layers move for one token, both eager and compiled."""
    layer = _Layer(shape)
    with _EagerBytes() as eager:
        layer.forward_and_backward()
    return {"eager": _LAYERS * eager.total / _TOKENS, "compiled": _LAYERS * _compiled_bytes(layer) / _TOKENS}


def modelled_share(shape: dict[str, int], elementwise_bytes: float) -> float:
    """Returns the share of an H100's bf16 peak that training would reach. It is a model, and no measurement."""
    width = shape["hidden_size"]
    attention_weights = 2 * width * shape["head_dim"] * (shape["num_attention_heads"] + shape["num_key_value_heads"])
    layer_weights = _LAYERS * (attention_weights + 3 * width * shape["intermediate_size"])
    useful_flops = 6 * (layer_weights + _VOCAB_SIZE * width)
    recomputed_flops = 2 * layer_weights

    seconds = (useful_flops + recomputed_flops) / _MATMUL_FLOPS + elementwise_bytes / _BYTES_A_SECOND
    return useful_flops / _PEAK_FLOPS / (seconds + _OTHER_SECONDS_A_TOKEN)
