"""Simulates a GPU, to show on a CPU what the code for a device would do.

Its tensors hold CPU tensors, so the numbers are real. As on CUDA, an operation that mixes devices raises. It counts
the operations that would be kernel launches, and records each place where the host would wait for the device.
It does not cover DeepSpeed, streams, pinned memory or real kernels.

Using it changes torch for good, so it needs a process of its own.
"""

import traceback
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import dkd
from speed.simulated_kernels import KERNELS

_NAME = "simulated"
_aten = torch.ops.aten
_ATEN = torch.library.Library("aten", "IMPL")
_EVERY_OPERATION = torch.library.Library("_", "IMPL")
_COPIES = (_aten._to_copy.default, _aten.copy_.default)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@cache
def _register() -> torch.device:
    """Adds the simulated device to torch, once, and returns it."""
    _setup_privateuseone_for_python_backend(_NAME)
    getattr(torch, _NAME).get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    torch.__future__.set_swap_module_params_on_conversion(True)  # So that tied weights stay tied on the way over.
    torch.autograd.set_multithreading_enabled(False)  # The mode is the main thread's.
    _device_constructors()  # `with torch.device(...)` remembers these functions, and must know the stock ones.
    # These two would copy to the device where no mode can see it.
    torch.tensor = _by_way_of_the_host(torch.tensor)
    torch.as_tensor = _by_way_of_the_host(torch.as_tensor)
    # Under autocast, matrix multiplications take the lower precision, and all else passes through.
    _EVERY_OPERATION.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "scaled_dot_product_attention"):
        _ATEN.impl(name, partial(_autocast, getattr(_aten, name)), "AutocastPrivateUse1")
    for name, kernel in KERNELS.items():
        _ATEN.impl(name, kernel, "CPU")
    return torch.device(_NAME, 0)


def _by_way_of_the_host(constructor: Any) -> Any:
    """Returns a version of a tensor constructor that builds on the CPU, and then copies to the simulated device."""

    def construct(data: Any, *, device: Any = None, **options: Any) -> torch.Tensor:
        if device is None:
            return constructor(data, **options)
        if torch.device(device).type == _NAME:
            return constructor(data, **options).to(device)
        return constructor(data, device=device, **options)

    return construct


def _autocast(operation: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Runs an operation with its floating-point arguments in autocast's type."""
    dtype = torch.get_autocast_dtype(_NAME)

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    with torch.autocast(_NAME, enabled=False):
        return operation(*tree_map_only(torch.Tensor, cast, args), **kwargs)


class _OnDevice(torch.Tensor):
    """Is a tensor that claims to be on the simulated device, and keeps its values in a CPU tensor."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    contents: torch.Tensor

    @staticmethod
    def __new__(cls: Any, contents: torch.Tensor) -> "_OnDevice":
        layout = {"strides": contents.stride(), "storage_offset": contents.storage_offset(), "dtype": contents.dtype}
        tensor = cls._make_wrapper_subclass(cls, contents.shape, device=_register(), **layout)
        tensor.contents = contents
        return tensor

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def new_tensor(self, data: Any, **options: Any) -> torch.Tensor:  # type: ignore[override]
        return self.contents.new_tensor(data, **options).to(self.device)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"{self.contents!r} on {self.device}"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return SimulatedDevice.latest.__torch_dispatch__(operation, types, args, kwargs)


class SimulatedDevice(TorchDispatchMode):
    """Runs the operations of its `with` block, in which tensors and modules can be moved to `device`."""

    latest: ClassVar["SimulatedDevice"]

    def __init__(self) -> None:
        super().__init__()
        self.device = _register()
        self.reset()
        SimulatedDevice.latest = self

    def reset(self) -> None:
        """Forgets the kernel launches in `operations`, and the host's `waits`."""
        self.operations = 0
        self.waits: list[str] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # Then autograd has not split composite operations into kernels.
            with self:
                result = operation.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result

        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target_device = kwargs.get("device")
        reads_device = any(isinstance(tensor, _OnDevice) for tensor in tensors)
        writes_device = reads_device if target_device is None else torch.device(target_device).type == _NAME
        if not (reads_device or writes_device):
            return operation(*args, **kwargs)

        if _host_would_wait(operation, args, kwargs, tensors, writes_device):
            self.waits.append(f"{operation} at {_caller()}")
        if _launches_kernel(operation):
            self.operations += 1

        host_args, host_kwargs = tree_map_only(_OnDevice, lambda tensor: tensor.contents, (args, dict(kwargs)))
        if target_device is not None:
            host_kwargs["device"] = "cpu"
        result = operation(*host_args, **host_kwargs)
        if operation is _aten.copy_.default:
            return args[0]
        if not writes_device:
            return result

        # A view is an inference tensor only if its base is one.
        with torch.inference_mode(args[0].is_inference()) if operation.is_view else torch.no_grad():
            result = tree_map_only(torch.Tensor, _OnDevice, result)
        return return_and_correct_aliasing(operation, args, kwargs, result)


def _launches_kernel(operation: Any) -> bool:
    """Returns whether the operation computes anything. Views and allocations do not."""
    is_view = operation.is_view or operation is _aten._unsafe_view.default
    return not is_view and "empty" not in str(operation)


def _host_would_wait(operation: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor], writes_device: bool) -> bool:
    """Returns whether CUDA would make the host wait for this operation. It raises where CUDA would."""
    host_tensors = [tensor for tensor in tensors if not isinstance(tensor, _OnDevice)]
    if operation in _COPIES:
        crosses_devices = bool(host_tensors) or not writes_device
        is_non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
        return crosses_devices and not is_non_blocking

    has_host_array = any(tensor.ndim > 0 for tensor in host_tensors)  # CUDA takes a scalar from the host.
    if operation.overloadpacket in _INDEXING and isinstance(args[0], _OnDevice):
        has_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return has_host_array or has_mask
    if has_host_array and len(host_tensors) < len(tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device: {operation} at {_caller()}")
    return bool(_READS_VALUES.intersection(operation.tags))


def _caller() -> str:
    """Returns the innermost file and line of dkd's that is on the stack."""
    package = Path(dkd.__file__).parent
    for frame in reversed(traceback.extract_stack()):
        path = Path(frame.filename)
        if path.is_relative_to(package):
            return f"{path.relative_to(package)}:{frame.lineno}"
    return "no line of dkd's"
