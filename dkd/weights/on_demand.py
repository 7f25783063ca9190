"""Runs a model whose weights are kept elsewhere: in files, or sharded across ranks.

`extract_weights` leaves a model *weightless*: its parameters become placeholders, which have the right shapes and take
no memory. Unlike a model on the meta device, it keeps real buffers and can be given weights again in place.
`materialized` gives it weights while it predicts or exports. If they do not all fit, each is loaded when an operation
reads it, wherever in the model's code that is.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from dkd.distributed.devices import free_gpu_memory
from dkd.torch_internals import tree_map_only, without_subclass_overrides
from dkd.weights.deferred import lazy_values

WeightLoader = Callable[[str], torch.Tensor]
"""A weight loader takes a parameter's name, and returns its values in its full shape."""

CPU_MEMORY_BUDGET = 1 << 26
"""A model on a CPU holds this many bytes of weights at once, unless the recipe says otherwise."""

_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real"}
_METHODS_WITHOUT_VALUES = {
    "size",
    "dim",
    "numel",
    "element_size",
    "is_floating_point",
    "__len__",
    "__hash__",
    "__set__",
}


def default_memory_budget(device: torch.device) -> int:
    """Returns how many bytes of weights are worth holding on the device at once."""
    return CPU_MEMORY_BUDGET if device.type == "cpu" else free_gpu_memory(device) // 2


def parameter_bytes(model: nn.Module) -> int:
    """Returns the size of the model's parameters, counting a placeholder as the weight that it stands for."""
    return sum(parameter.nbytes for parameter in model.parameters())


def cast_if_float(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a floating-point tensor in this dtype, and any other tensor as it is."""
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """Moves the model's buffers to the device, and leaves its parameters where they are."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))


def extract_weights(model: nn.Module, dtype: torch.dtype | None = None) -> WeightLoader:
    """Makes the model weightless, and returns a loader of the weights that it had. Floats get the `dtype`, if given."""
    loaders = {}
    dtypes = {}
    for name, parameter in model.named_parameters():
        dtypes[name] = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        loaders[name] = lazy_values(parameter)
        parameter.data = _placeholder(parameter.shape, dtypes[name], parameter.device)

    def load_weight(name: str) -> torch.Tensor:
        return loaders[name]().to(dtypes[name])

    return load_weight


def materialize(
    model: nn.Module,
    load_weight: WeightLoader,
    device: torch.device,
    memory_budget: float,
    dtype: torch.dtype | None = None,
) -> None:
    """Gives a weightless model its weights on the device, and moves its buffers there.

    If the weights take more than `memory_budget` bytes, only the vectors are loaded now. Each matrix is loaded when it
    is read, and at most `memory_budget` bytes of them are kept besides those in use. Give `dtype` if the loader's
    floats are not of the model's own type.
    """
    # The placeholders get the new dtype first, so that the weights' size is measured in it.
    for parameter in model.parameters():
        if dtype and parameter.is_floating_point():
            parameter.data = _placeholder(parameter.shape, dtype, parameter.device)

    fits_in_budget = parameter_bytes(model) <= memory_budget
    cache = _WeightCache(load_weight, device, memory_budget)
    for name, parameter in model.named_parameters():
        if fits_in_budget or parameter.ndim < 2:
            parameter.data = load_weight(name).to(device)
        else:
            # The parameter changes its class but stays the same object, so weights that were tied stay tied.
            parameter.data = _placeholder(parameter.shape, parameter.dtype, device)
            parameter.__class__ = _OnDemandParameter
            parameter.__dict__["load_values"] = partial(cache.get, name)
    move_buffers(model, device)


@contextmanager
def materialized(
    model: nn.Module,
    load_weight: WeightLoader,
    device: torch.device,
    memory_budget: float,
    dtype: torch.dtype | None = None,
) -> Iterator[None]:
    """Does `materialize` for the length of the block. Afterwards the model is weightless again, and on the CPU."""
    parameters = list(model.parameters())
    classes = [type(parameter) for parameter in parameters]
    placeholders = [parameter.data for parameter in parameters]
    try:
        materialize(model, load_weight, device, memory_budget, dtype)
        yield
    finally:
        for parameter, parameter_class, placeholder in zip(parameters, classes, placeholders, strict=True):
            parameter.__class__ = parameter_class
            parameter.__dict__.pop("load_values", None)
            parameter.data = placeholder
        move_buffers(model, torch.device("cpu"))


def _placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns one element, expanded to the shape. It is NaN, so that reading it by mistake gives nothing plausible."""
    value = torch.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=device).expand(shape)


class _OnDemandParameter(nn.Parameter):
    """Stands for a weight, and hands the weight's real values to any torch function that reads them."""

    load_values: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_overrides():
            # This is an assignment to `parameter.data`, of which only the new dtype and device are kept.
            if getattr(function, "__name__", "") == "__set__" and _property_name(function) == "data":
                parameter, new_data = args
                return _convert_lazily(parameter, new_data.dtype, new_data.device)
            if _reads_values(function):
                args, kwargs = tree_map_only(cls, lambda parameter: parameter.load_values(), (args, kwargs))
            return function(*args, **(kwargs or {}))


def _reads_values(function: Any) -> bool:
    """Returns whether a torch function needs a tensor's values, and not only its shape, type or device."""
    name = getattr(function, "__name__", "")
    if name == "__get__":  # Reading a property, such as `tensor.shape`, arrives as its `__get__`.
        return _property_name(function) in _PROPERTIES_WITH_VALUES
    return name not in _METHODS_WITHOUT_VALUES


def _property_name(accessor: Any) -> str:
    """Returns the name of the tensor property that a `__get__` or `__set__` belongs to."""
    return getattr(accessor.__self__, "__name__", "")


def _convert_lazily(parameter: _OnDemandParameter, dtype: torch.dtype, device: torch.device) -> None:
    """Makes the parameter convert its values each time that they are loaded.

    This stands in for an assignment to `parameter.data`. `Module.to` assigns every parameter its converted values, and
    those would be too many to keep.
    """
    if dtype == parameter.dtype and device == parameter.device:
        return
    load_values = parameter.load_values
    parameter.data = _placeholder(parameter.shape, dtype, device)
    parameter.load_values = lambda: load_values().to(device, dtype)


class _WeightCache:
    """Keeps the most recently used matrices, so that a decoder that fits is loaded once for all of its tokens."""

    def __init__(self, load_weight: WeightLoader, device: torch.device, memory_budget: float) -> None:
        self.load_weight = load_weight
        self.device = device
        self.free_bytes = memory_budget
        self.weights: OrderedDict[str, torch.Tensor] = OrderedDict()

    def get(self, name: str) -> torch.Tensor:
        # The weight is taken out and put back at the end, so that the least recently used one is always first.
        weight = self.weights.pop(name, None)
        if weight is None:
            # gloo writes its result in a thread of its own, which may not write to a tensor made in inference mode.
            with torch.inference_mode(False), torch.no_grad():
                weight = self.load_weight(name).to(self.device)
            self.free_bytes -= weight.nbytes
        self.weights[name] = weight

        while self.free_bytes < 0:
            oldest_name = next(iter(self.weights))
            self.free_bytes += self.weights.pop(oldest_name).nbytes
        return weight
