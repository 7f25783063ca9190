"""Runs a model whose weights are kept elsewhere: in files, or divided among ranks.

A *hollow* model has parameters of the right shapes that take no memory. It is lent their values while it predicts or
exports. If they do not all fit, each is fetched when an operation reads it, wherever in the model's code that is.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from dkd.distributed.devices import free_gpu_memory
from dkd.weights.deferred import later

Fetch = Callable[[str], torch.Tensor]
"""From a parameter's name to its values, in its shape."""

_ROOM_ON_A_CPU = 1 << 26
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


def room_on(device: torch.device) -> int:
    """The bytes of weights that are worth holding at once, by default."""
    return _ROOM_ON_A_CPU if device.type == "cpu" else free_gpu_memory(device) // 2


def size_of(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def hollow_out(model: nn.Module, dtype: torch.dtype | None = None) -> Fetch:
    """Takes its weights away, and returns them. Floats get the `dtype`, if there is one."""
    values, dtypes = {}, {}
    for name, parameter in model.named_parameters():
        dtypes[name] = dtype if dtype and parameter.is_floating_point() else parameter.dtype
        values[name] = later(parameter)
        parameter.data = _placeholder(parameter.shape, dtypes[name], parameter.device)
    return lambda name: values[name]().to(dtypes[name])


def lend(model: nn.Module, fetch: Fetch, device: torch.device, room: float, dtype: torch.dtype | None = None) -> None:
    """It holds at most `room` bytes of matrices, besides those in use. Its buffers go to the device too.

    Give the `dtype` of the floats that are fetched, if that is not the model's own.
    """
    for parameter in model.parameters():
        if dtype and parameter.is_floating_point():
            parameter.data = _placeholder(parameter.shape, dtype, parameter.device)

    cache, fits = _Cache(fetch, device, room), size_of(model) <= room
    for name, parameter in model.named_parameters():
        if fits or parameter.ndim < 2:
            parameter.data = fetch(name).to(device)
        else:
            parameter.data = _placeholder(parameter.shape, parameter.dtype, device)
            parameter.__class__, parameter.__dict__["fetch"] = _OnDemand, partial(cache.get, name)
    move_buffers(model, device)


@contextmanager
def lent(
    model: nn.Module, fetch: Fetch, device: torch.device, room: float, dtype: torch.dtype | None = None
) -> Iterator[None]:
    """The model is hollow again afterwards, and on the CPU."""
    before = [(parameter, type(parameter), parameter.data) for parameter in model.parameters()]
    try:
        lend(model, fetch, device, room, dtype)
        yield
    finally:
        for parameter, kind, placeholder in before:
            parameter.__class__ = kind
            parameter.__dict__.pop("fetch", None)
            parameter.data = placeholder
        move_buffers(model, torch.device("cpu"))


class _OnDemand(nn.Parameter):
    fetch: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if getattr(function, "__name__", "") == "__set__" and _property(function) == "data":
                return _cast(args[0], args[1])
            if _reads_values(function):
                args, kwargs = tree_map_only(cls, lambda parameter: parameter.fetch(), (args, kwargs))
            return function(*args, **kwargs or {})


class _Cache:
    """Of the matrices that were used last, so that a decoder that fits is fetched once for all its tokens."""

    def __init__(self, fetch: Fetch, device: torch.device, room: float) -> None:
        self.fetch, self.device, self.room = fetch, device, room
        self.held: OrderedDict[str, torch.Tensor] = OrderedDict()

    def get(self, name: str) -> torch.Tensor:
        if (values := self.held.pop(name, None)) is None:
            with torch.inference_mode(False), torch.no_grad():  # gloo writes its results in a thread of its own.
                values = self.fetch(name).to(self.device)
            self.room -= values.nbytes
        self.held[name] = values
        while self.room < 0:
            self.room += self.held.popitem(last=False)[1].nbytes
        return values


def _reads_values(function: Any) -> bool:
    if (name := getattr(function, "__name__", "")) == "__get__":
        return _property(function) in _PROPERTIES_WITH_VALUES
    return name not in _METHODS_WITHOUT_VALUES


def _property(accessor: Any) -> str:
    return getattr(accessor.__self__, "__name__", "")


def _cast(parameter: _OnDemand, like: torch.Tensor) -> None:
    """`Module.to` assigns each parameter its converted values. Those would be too many to keep."""
    fetch, dtype, device = parameter.fetch, like.dtype, like.device
    if (dtype, device) != (parameter.dtype, parameter.device):
        parameter.data, parameter.fetch = (
            _placeholder(parameter.shape, dtype, device),
            lambda: fetch().to(device, dtype),
        )


def _placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """NaN, so that code that reads one by mistake cannot give a plausible result."""
    return torch.full((), torch.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, buffer.to(device))
