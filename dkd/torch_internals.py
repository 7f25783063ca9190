"""Wraps every private name of torch that dkd relies on. No other module may use one.

A private name can change in any release, so `pyproject.toml` bounds torch's version. To raise the bound, run
`tests/test_torch_internals.py` with the new release. This module imports only what `import torch` has loaded already.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

# Dispatch modes see every operator that runs in a block. torch documents them, but only under this private path.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# The pytree functions walk nested tuples, lists and dicts, and the classes that transformers registers with them.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "CLONING_OPERATORS",
    "METADATA_OPERATORS",
    "CpuFlashAttention",
    "OneDnnLinear",
    "TorchDispatchMode",
    "apply_to_direct_tensors",
    "configure_compiler",
    "count_gpus_with_nvml",
    "cpu_has_amx",
    "cpu_has_bf16",
    "forward_hook_tables",
    "is_batch_norm",
    "mutated_arguments",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "varlen_efficient_attention",
    "without_dispatch_modes",
    "without_subclass_overrides",
]

# Hardware


def cpu_has_bf16() -> bool:
    """Returns whether the CPU has bf16 instructions. torch's public check is for GPUs only."""
    return torch.cpu._is_avx512_bf16_supported()


def cpu_has_amx() -> bool:
    """Returns whether the CPU has Intel's matrix extensions, which oneDNN then uses for bf16."""
    return torch.cpu._is_amx_tile_supported()


def count_gpus_with_nvml() -> int:
    """Returns how many GPUs NVIDIA's driver sees, or -1 if it cannot tell. Raises `OSError` if there is no driver.

    The public `torch.cuda.device_count` is always 0 in torch's CPU build, so it cannot reveal a wrong installation.
    """
    return torch.cuda._raw_device_count_nvml()


# Modules


def is_batch_norm(module: nn.Module) -> bool:
    """Returns whether the module is any kind of batch norm. The public classes share only a private base class."""
    return isinstance(module, _BatchNorm)


def apply_to_direct_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Converts a module's parameters and buffers in place. Unlike `Module.to`, it leaves the submodules alone."""
    module._apply(convert, recurse=False)


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Returns the dicts that hold a module's forward hooks and pre-hooks. A hook's handle knows only its dict."""
    return [module._forward_pre_hooks, module._forward_hooks]


# The compiler


def configure_compiler(recompile_limit: int) -> None:
    """Sets the options of `torch.compile` that dkd needs, for the whole process. They have no public setters."""
    import torch.fx.experimental._config as shape_config

    dynamo_config = torch._dynamo.config
    dynamo_config.recompile_limit = recompile_limit
    # Dropout rates and similar floats never change, so they can be constants in the graph.
    dynamo_config.specialize_float = True
    # transformers sets and resets a global inside each layer, which would keep a checkpointed layer from compiling.
    dynamo_config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Two sizes that are equal in the first batch need not be equal in the next.
    shape_config.use_duck_shape = False


# Intercepting operators

CLONING_OPERATORS = {torch.ops.aten._to_copy, torch.ops.aten.clone}
"""These operators copy a tensor, perhaps to another dtype or device. A dispatch mode sees `to` as `_to_copy`."""

METADATA_OPERATORS = {
    torch.ops.aten._has_compatible_shallow_copy_type,
    torch.ops.aten.is_set_to,
    torch.ops.aten.is_same_size,
}
"""These operators compare tensors without reading their values. Assigning to `tensor.data` runs the first."""


def mutated_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Returns the arguments that an operator writes to in this call. Only its private schema says which they are."""
    parameters = operator._schema.arguments
    names = [parameter.name for parameter in parameters]
    arguments = dict(zip(names, args, strict=False)) | kwargs

    mutated = []
    for parameter in parameters:
        if parameter.alias_info and parameter.alias_info.is_write:
            mutated.append(arguments.get(parameter.name))
    return mutated


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """Returns a context in which operators run normally, whatever `TorchDispatchMode` is active outside it."""
    return _disable_current_modes()


def without_subclass_overrides() -> AbstractContextManager[Any]:
    """Returns a context that skips a tensor subclass's `__torch_function__`, which would otherwise call itself."""
    return torch._C.DisableTorchFunctionSubclass()


# Matrix kernels


class OneDnnLinear:
    """Exposes the CPU's linear layer with a weight that is reordered beforehand, as `torch.compile` uses it."""

    @staticmethod
    def supports(dtype: torch.dtype) -> bool:
        if not torch.backends.mkldnn.is_available():
            return False
        return dtype == torch.float32 or (dtype == torch.bfloat16 and cpu_has_bf16())

    @staticmethod
    def reorder(weight: torch.Tensor) -> torch.Tensor:
        """Returns an opaque copy of a weight of [outputs, inputs]. Its `to_dense` gives the weight back."""
        return torch.ops.mkldnn._reorder_linear_weight(weight, None)

    @staticmethod
    def forward(inputs: torch.Tensor, reordered_weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, reordered_weight, bias, "none", [], "")


# Attention kernels

_CAUSAL_MASK_TYPE = 1


def varlen_efficient_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, offsets: torch.Tensor, max_length: int
) -> torch.Tensor:
    """Computes causal attention within each of several packed sequences, with the GPU's memory-efficient kernel.

    torch's public `varlen_attn` takes 16-bit types only, and this kernel also takes fp32. It supports autograd. Scores
    are scaled by 1 / sqrt(head size), and there must be as many key heads as query heads.

    `query`, `key`, `value` and the result are [tokens, heads, head size]. `offsets` has the int32 index of each
    sequence's first token, followed by the total. `max_length` is at least the length of the longest sequence.
    """
    # The kernel wants a batch, so the packed sequences go in as a batch of one.
    output, *_ = torch.ops.aten._efficient_attention_forward(
        query[None],
        key[None],
        value[None],
        bias=None,
        cu_seqlens_q=offsets,
        cu_seqlens_k=offsets,
        max_seqlen_q=max_length,
        max_seqlen_k=max_length,
        dropout_p=0.0,
        custom_mask_type=_CAUSAL_MASK_TYPE,
        compute_log_sumexp=True,
    )
    return output[0]


class CpuFlashAttention:
    """Exposes the two passes of torch's fused CPU attention, for a custom operator that calls them in a loop.

    Autograd does not run inside a custom operator, and `scaled_dot_product_attention` hides the log-sum-exp that the
    backward pass needs. Tensors are [batch, heads, tokens, head size], and the keys and values may have fewer heads.
    A `mask` is added to the scores. Without a mask, attention is causal.
    """

    @staticmethod
    def forward(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, scale: float | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the output, and the log-sum-exp of each query's scores as [batch, heads, tokens]."""
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, is_causal=mask is None, attn_mask=mask, scale=scale
        )

    @staticmethod
    def backward(
        grad_output: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        output: torch.Tensor,
        logsumexp: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float | None,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the gradients of the query, the key and the value, given what `forward` returned."""
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad_output,
            query,
            key,
            value,
            output,
            logsumexp,
            dropout_p=0.0,
            is_causal=mask is None,
            attn_mask=mask,
            scale=scale,
        )
