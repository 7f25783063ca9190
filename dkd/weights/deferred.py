"""Builds a model that is larger than memory, with its ordinary code and the values that this would give.

Inside `deferring()`, a large tensor takes no memory. It has the list of operations that would fill it, with the state
of the random generator for each. `later(tensor)` gives a function that runs them. The meta device would not do,
because code that builds a student reads pretrained weights and computes with them.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from accelerate.utils import patch_environment
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from dkd.distributed import heap
from dkd.reporting.progress import Progress

SMALLEST_BYTES = 1 << 18
_MOST_OPERATIONS = 16
"""A tensor that would take more to compute again is kept in memory."""

_aten = torch.ops.aten
_ALLOCATING = {_aten.empty, _aten.empty_strided, _aten.empty_like, _aten.new_empty, _aten.new_empty_strided}
_READING_NO_VALUES = {_aten._has_compatible_shallow_copy_type, _aten.is_set_to, _aten.is_same_size}
_OVERWRITING = {_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_}
_READING_MEMORY = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "__reduce_ex__"}
"""Methods of a tensor that bypass PyTorch's operators."""


class _View(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_View":
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def into(self, storage: torch.UntypedStorage) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)


class _Context(NamedTuple):
    """What an operation depends on besides its arguments."""

    default_dtype: torch.dtype
    generator: torch.Generator
    state: torch.Tensor | None
    """None for an operation that draws nothing."""

    @classmethod
    def before(cls, function: Any, kwargs: dict[str, Any]) -> "_Context":
        generator = kwargs.get("generator") or torch.default_generator
        state = generator.get_state() if torch.Tag.nondeterministic_seeded in function.tags else None
        return cls(torch.get_default_dtype(), generator, state)

    @contextmanager
    def restored(self) -> Iterator[None]:
        now, dtype = self.generator.get_state(), torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        self.generator.set_state(now if self.state is None else self.state)
        try:
            yield
        finally:
            self.generator.set_state(now)
            torch.set_default_dtype(dtype)


@dataclass(eq=False)
class _Input:
    """An operation's tensor argument, as it was at the time."""

    get: Callable[[], torch.Tensor]
    cost: int = 0
    mapped: torch.Tensor | None = None
    """Where it is a part of a memory-mapped file."""


@dataclass(frozen=True)
class _Operation:
    function: Any
    target: _View
    is_in_place: bool
    arguments: tuple[Any, Any]
    """Positional and named, with an `_Input` for each tensor. One that works in place is also given its target."""
    context: _Context
    cost: int

    def run(self, storage: torch.UntypedStorage) -> None:
        args, kwargs = tree_map_only(_Input, lambda one: one.get(), self.arguments)
        with self.context.restored():
            if self.is_in_place:
                self.function(self.target.into(storage), *args, **kwargs)
            else:
                self.target.into(storage).copy_(self.function(*args, **kwargs))


_pending: WeakKeyDictionary[torch.UntypedStorage, tuple[_Operation, ...]] = WeakKeyDictionary()
_mapped_inputs: WeakSet[_Input] = WeakSet()


@contextmanager
def deferring(smallest_bytes: int = SMALLEST_BYTES) -> Iterator[None]:
    """A tensor that is still in use when the block ends gets its values then."""
    # transformers would convert the weights that it loads in other threads, where a mode does not apply.
    with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"), _Deferring(smallest_bytes), _FillingForReads():
        yield
    if _pending:
        gc.collect()
    for storage in list(_pending):
        _fill(storage)


def later(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """A function that gives its values. For a deferred tensor, it holds no memory between calls."""
    if not _is_deferred(tensor):
        values = tensor.detach()
        return lambda: values
    storage = tensor.untyped_storage()
    operations, size, view = _pending[storage], storage.nbytes(), _View.of(tensor)

    def compute() -> torch.Tensor:
        with _disable_current_modes():
            return view.into(_run(operations, torch.UntypedStorage(size)))

    return compute


class _Deferring(TorchDispatchMode):
    def __init__(self, smallest_bytes: int) -> None:
        super().__init__()
        self.smallest_bytes = max(1, smallest_bytes)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, function.overloadpacket
        if function.is_view or torch.Tag.inplace_view in function.tags or kind in _READING_NO_VALUES:
            return function(*args, **kwargs)
        if kind in _ALLOCATING:
            if self._is_large(allocated := function(*args, **kwargs)):
                _defer(allocated, ())
            return allocated
        named = dict(zip((one.name for one in function._schema.arguments), args, strict=False)) | kwargs
        names = [one.name for one in function._schema.arguments if one.alias_info and one.alias_info.is_write]
        if not (written := _tensors([named.get(name) for name in names])):
            return self._make(function, args, kwargs)
        if len(written) == 1 and args and written[0] is args[0] and self._defer_in_place(function, args, kwargs):
            return args[0]
        for tensor in written:
            _prepare_for_writing(tensor)
        return _call(function, args, kwargs)

    def _make(self, function: Any, args: Any, kwargs: Any) -> Any:
        """It runs now, which gives its result's shape and moves the generator on. A large result is then dropped."""
        context = _Context.before(function, kwargs)
        is_conversion = function.overloadpacket in (_aten._to_copy, _aten.clone) and "non_blocking" not in kwargs
        if is_conversion and self._can_be_kept([args, kwargs]) and self._is_large(args[0]):
            result = torch.empty_like(args[0], **kwargs)  # This one need not run yet.
            if not self._defer_result(result, function, args, kwargs, context):
                result.copy_(later(args[0])())
            return result
        self._defer_result(result := _call(function, args, kwargs), function, args, kwargs, context)
        return result

    def _defer_result(self, result: Any, function: Any, args: Any, kwargs: Any, context: _Context) -> bool:
        if not (self._is_large(result) and result.is_contiguous() and self._can_be_kept([args, kwargs])):
            return False
        if any(one.is_cpu and one.untyped_storage() is result.untyped_storage() for one in _tensors([args, kwargs])):
            return False
        inputs, cost = _inputs(args, kwargs)
        if is_deferred := cost < _MOST_OPERATIONS:
            _defer(result, (_Operation(function, _View.of(result), False, inputs, context, 1 + cost),))
        return is_deferred

    def _defer_in_place(self, function: Any, args: Any, kwargs: Any) -> bool:
        target, *others = args
        if not (_is_deferred(target) and self._can_be_kept([others, kwargs])):
            return False
        storage, (inputs, cost) = target.untyped_storage(), _inputs(others, kwargs)
        is_whole = target.is_contiguous() and target.nbytes == storage.nbytes()
        earlier = () if is_whole and function.overloadpacket in _OVERWRITING else _pending[storage]
        if cost + _cost(earlier) >= _MOST_OPERATIONS:
            return False
        context = _Context.before(function, kwargs)
        if context.state is not None:  # Later draws must be those that an ordinary run would get.
            _call(function, [_View.of(target).into(torch.UntypedStorage(storage.nbytes())), *others], kwargs)
        _pending[storage] = (*earlier, _Operation(function, _View.of(target), True, inputs, context, 1 + cost))
        return True

    def _is_large(self, value: Any) -> bool:
        return _is_plain(value) and value.nbytes >= self.smallest_bytes

    def _can_be_kept(self, arguments: Any) -> bool:
        """Whether remembering them takes little memory."""
        return all(
            _is_plain(one) and (_is_deferred(one) or one.nbytes < SMALLEST_BYTES or _is_mapped(one))
            for one in _tensors(arguments)
        )


class _FillingForReads(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _READING_MEMORY and _is_deferred(args[0]):
            _fill(args[0].untyped_storage())
        return function(*args, **kwargs or {})


def _inputs(args: Any, kwargs: Any) -> tuple[Any, int]:
    """With what it costs to compute them."""

    def remember(tensor: torch.Tensor) -> _Input:
        if _is_deferred(tensor):
            return _Input(later(tensor), _cost(_pending[tensor.untyped_storage()]))
        if tensor.nbytes < SMALLEST_BYTES:
            return _Input(later(tensor.clone()))
        _mapped_inputs.add(found := _Input(later(tensor), mapped=tensor.detach()))
        return found

    inputs = tree_map_only(torch.Tensor, remember, (args, kwargs))
    return inputs, sum(one.cost for one in tree_leaves(inputs) if isinstance(one, _Input))


def _prepare_for_writing(tensor: torch.Tensor) -> None:
    if _is_deferred(tensor):
        _fill(tensor.untyped_storage())
    elif _is_plain(tensor):
        start, end = _addresses(tensor)
        for one in list(_mapped_inputs):
            if one.mapped is not None and start < _addresses(one.mapped)[1] and _addresses(one.mapped)[0] < end:
                one.get, one.mapped = later(one.mapped.clone()), None


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, lambda one: later(one)() if _is_deferred(one) else one, (args, kwargs))
    Progress.moved()
    return function(*args, **kwargs)


def _defer(tensor: torch.Tensor, operations: tuple[_Operation, ...]) -> None:
    _pending[storage := tensor.untyped_storage()] = operations
    heap.discard_pages(storage.data_ptr(), storage.nbytes())
    heap.return_freed_memory()  # That of the temporary tensors so far, which lie between the deferred ones.


def _fill(storage: torch.UntypedStorage) -> None:
    with _disable_current_modes():
        _run(_pending.pop(storage), storage)


@torch.no_grad()
def _run(operations: tuple[_Operation, ...], storage: torch.UntypedStorage) -> torch.UntypedStorage:
    for operation in operations:
        operation.run(storage)
        Progress.moved()
    return storage


def _cost(operations: tuple[_Operation, ...]) -> int:
    return sum(operation.cost for operation in operations)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided


def _is_deferred(value: Any) -> bool:
    return bool(_pending) and _is_plain(value) and value.untyped_storage() in _pending


def _addresses(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.element_size()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + span * tensor.element_size()


def _is_mapped(tensor: torch.Tensor) -> bool:
    """Whether it is a part of a file, as pretrained weights are. The kernel can drop such pages at any time."""
    address, _ = _addresses(tensor)
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, _, _, _, inode, *_ = line.split()
        start, end = (int(one, 16) for one in span.split("-"))
        if start <= address < end:
            return inode != "0"
    return False
