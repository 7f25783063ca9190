"""Builds a model that is larger than memory, with its ordinary code and the same values that this code would give.

Inside `deferred_init()`, a large CPU tensor is *deferred*: it keeps its address, but its pages are given back to the
kernel. In their place we record the operations that would fill its storage, with the random generator's state for each.
`lazy_values(tensor)` returns a function that replays them. The meta device would not do, because code that builds a
student reads pretrained weights and computes with them.

Recording is only an optimization. Whenever an operation cannot be recorded cheaply, it simply runs on real values.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary, WeakSet

import torch
from accelerate.utils import patch_environment
from torch.overrides import TorchFunctionMode

from dkd.distributed import heap
from dkd.reporting.progress import Progress
from dkd.torch_internals import (
    CLONING_OPERATORS,
    METADATA_OPERATORS,
    TorchDispatchMode,
    mutated_arguments,
    tree_leaves,
    tree_map_only,
    without_dispatch_modes,
)

SMALL_TENSOR_BYTES = 1 << 18
"""A tensor below this size is cheap to keep or copy, and by default is not deferred."""
_MAX_REPLAY_COST = 16
"""A tensor stays in memory if computing it again would take more operations than this."""

_aten = torch.ops.aten
_ALLOCATING_OPERATORS = {_aten.empty, _aten.empty_strided, _aten.empty_like, _aten.new_empty, _aten.new_empty_strided}
_OVERWRITING_OPERATORS = {_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_}
_DIRECT_READ_METHODS = {"numpy", "tolist", "data_ptr", "__array__", "__dlpack__", "__reduce_ex__"}
"""These methods reach a tensor's memory without any operator, so a dispatch mode does not see them."""


class _View(NamedTuple):
    """Describes where a tensor lies in its storage, without keeping that storage alive."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Self:
        return cls(tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def tensor_in(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """Returns a tensor in `storage` with the original tensor's dtype, offset, shape and strides."""
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, self.offset, self.shape, self.strides)


class _GlobalState(NamedTuple):
    """Holds what an operation's result depends on besides its arguments."""

    default_dtype: torch.dtype
    generator: torch.Generator
    rng_state: torch.Tensor | None
    """The generator's state before the operation, or None if the operation draws no random numbers."""

    @classmethod
    def capture(cls, operator: Any, kwargs: dict[str, Any]) -> Self:
        generator = kwargs.get("generator") or torch.default_generator
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        return cls(torch.get_default_dtype(), generator, generator.get_state() if is_random else None)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Brings the captured state back for the length of the block."""
        current_rng_state = self.generator.get_state()
        current_dtype = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        if self.rng_state is not None:
            self.generator.set_state(self.rng_state)
        try:
            yield
        finally:
            self.generator.set_state(current_rng_state)
            torch.set_default_dtype(current_dtype)


@dataclass(eq=False)
class _Snapshot:
    """Stands for a tensor argument of a recorded operation, with the values that it had at the time."""

    load: Callable[[], torch.Tensor]
    cost: int = 0
    """The number of operations that `load` replays."""
    mapped_tensor: torch.Tensor | None = None
    """The tensor itself, if it lies in a memory-mapped file. It is copied only when something is about to change it."""


@dataclass(frozen=True)
class _Arguments:
    """Holds the arguments of a recorded operation, with a `_Snapshot` in place of each tensor."""

    args: Any
    kwargs: dict[str, Any]

    @classmethod
    def capture(cls, args: Any, kwargs: dict[str, Any]) -> Self:
        return cls(*tree_map_only(torch.Tensor, _take_snapshot, (args, kwargs)))

    @property
    def cost(self) -> int:
        """The number of operations that `load` replays."""
        leaves = tree_leaves((self.args, self.kwargs))
        return sum(leaf.cost for leaf in leaves if isinstance(leaf, _Snapshot))

    def load(self) -> tuple[Any, dict[str, Any]]:
        """Returns the positional and keyword arguments, with real tensors."""
        return tree_map_only(_Snapshot, lambda snapshot: snapshot.load(), (self.args, self.kwargs))


@dataclass(frozen=True)
class _Operation:
    """Records one operation that writes to a deferred storage."""

    operator: Any
    target: _View
    arguments: _Arguments
    global_state: _GlobalState
    is_in_place: bool
    """If true, the target is the operator's first argument, and is not in `arguments`. Otherwise it is the result."""

    @property
    def cost(self) -> int:
        """The number of operations that `replay` runs, including those that compute the arguments."""
        return 1 + self.arguments.cost

    def replay(self, storage: torch.UntypedStorage) -> None:
        args, kwargs = self.arguments.load()
        with self.global_state.restored():
            target = self.target.tensor_in(storage)
            if self.is_in_place:
                self.operator(target, *args, **kwargs)
            else:
                target.copy_(self.operator(*args, **kwargs))


_History = tuple[_Operation, ...]

_histories: WeakKeyDictionary[torch.UntypedStorage, _History] = WeakKeyDictionary()
"""Maps each deferred storage to the operations that would fill it."""
_mapped_snapshots: WeakSet[_Snapshot] = WeakSet()
"""Holds the snapshots that refer to a memory-mapped tensor instead of copying it."""


@contextmanager
def deferred_init(smallest_bytes: int = SMALL_TENSOR_BYTES) -> Iterator[None]:
    """Defers every tensor of at least this size that is made in the block.

    A deferred tensor that is still alive when the block ends gets its values then. So to save memory, take
    `lazy_values` of it and drop it inside the block, as `on_demand.extract_weights` does.
    """
    # transformers would otherwise convert the weights that it loads in other threads, where a mode does not apply.
    with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"), _RecordingMode(smallest_bytes), _DirectReadMode():
        yield

    if _histories:
        gc.collect()
    for storage in list(_histories):
        _materialize(storage)


def lazy_values(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Returns a function that gives the tensor's values. For a deferred tensor, it holds no memory between calls."""
    if not _is_deferred(tensor):
        values = tensor.detach()
        return lambda: values

    history = _histories[tensor.untyped_storage()]
    storage_bytes = tensor.untyped_storage().nbytes()
    view = _View.from_tensor(tensor)

    def compute() -> torch.Tensor:
        with without_dispatch_modes():
            storage = torch.UntypedStorage(storage_bytes)
            _replay(history, storage)
            return view.tensor_in(storage)

    return compute


class _RecordingMode(TorchDispatchMode):
    """Sees every operator that runs, and records those that write to large tensors."""

    def __init__(self, smallest_bytes: int) -> None:
        super().__init__()
        self.smallest_bytes = max(1, smallest_bytes)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        # These operators read no values, so they can run on a deferred tensor as it is.
        if is_view or operator.overloadpacket in METADATA_OPERATORS:
            return operator(*args, **kwargs)

        if operator.overloadpacket in _ALLOCATING_OPERATORS:
            tensor = operator(*args, **kwargs)
            if self._is_large(tensor):
                _defer(tensor, history=())
            return tensor

        mutated = _tensors_in(mutated_arguments(operator, args, kwargs))
        if not mutated:
            return self._run_out_of_place(operator, args, kwargs)

        # Only a write to the first argument can be recorded. Any other write needs real values, and runs now.
        mutates_only_first_argument = len(mutated) == 1 and args and mutated[0] is args[0]
        if mutates_only_first_argument and self._try_to_defer_in_place(operator, args, kwargs):
            return args[0]
        for tensor in mutated:
            _prepare_for_writing(tensor)
        return _run_on_real_values(operator, args, kwargs)

    def _run_out_of_place(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator that returns new tensors, and defers its result if that is large."""
        global_state = _GlobalState.capture(operator, kwargs)

        is_copy = operator.overloadpacket in CLONING_OPERATORS and "non_blocking" not in kwargs
        if is_copy and _are_cheap_to_snapshot([args, kwargs]) and self._is_large(args[0]):
            # A copy's shape is known and it draws no random numbers, so it need not run yet.
            result = torch.empty_like(args[0], **kwargs)
            if not self._try_to_defer_result(result, operator, args, kwargs, global_state):
                result.copy_(lazy_values(args[0])())
            return result

        # Any other operator runs now, which gives its result's shape and moves the random generator on.
        result = _run_on_real_values(operator, args, kwargs)
        self._try_to_defer_result(result, operator, args, kwargs, global_state)
        return result

    def _try_to_defer_result(
        self, result: Any, operator: Any, args: Any, kwargs: Any, global_state: _GlobalState
    ) -> bool:
        """Drops the values of an operator's result and records how to compute them. Returns whether it did."""
        if not (self._is_large(result) and result.is_contiguous() and _are_cheap_to_snapshot([args, kwargs])):
            return False
        for tensor in _tensors_in([args, kwargs]):
            # A result that shares an argument's storage is not deferred, since that would wipe the argument too.
            if tensor.is_cpu and tensor.untyped_storage() is result.untyped_storage():
                return False

        arguments = _Arguments.capture(args, kwargs)
        if arguments.cost >= _MAX_REPLAY_COST:
            return False
        operation = _Operation(operator, _View.from_tensor(result), arguments, global_state, is_in_place=False)
        _defer(result, history=(operation,))
        return True

    def _try_to_defer_in_place(self, operator: Any, args: Any, kwargs: Any) -> bool:
        """Adds an in-place operation to the history of its deferred target. Returns whether it did."""
        target, *other_args = args
        if not (_is_deferred(target) and _are_cheap_to_snapshot([other_args, kwargs])):
            return False

        storage = target.untyped_storage()
        arguments = _Arguments.capture(other_args, kwargs)
        covers_storage = target.is_contiguous() and target.nbytes == storage.nbytes()
        overwrites_everything = covers_storage and operator.overloadpacket in _OVERWRITING_OPERATORS
        # An operation that overwrites the whole storage makes the earlier ones needless.
        history = () if overwrites_everything else _histories[storage]
        if arguments.cost + _replay_cost(history) >= _MAX_REPLAY_COST:
            return False

        view = _View.from_tensor(target)
        global_state = _GlobalState.capture(operator, kwargs)
        if global_state.rng_state is not None:
            # Later draws must be those that an ordinary run would get, so make this one now, into scratch memory.
            scratch = view.tensor_in(torch.UntypedStorage(storage.nbytes()))
            _run_on_real_values(operator, [scratch, *other_args], kwargs)
        _histories[storage] = (*history, _Operation(operator, view, arguments, global_state, is_in_place=True))
        return True

    def _is_large(self, value: Any) -> bool:
        return _is_plain_cpu_tensor(value) and value.nbytes >= self.smallest_bytes


class _DirectReadMode(TorchFunctionMode):
    """Gives a deferred tensor its values before a method reads its memory directly."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _DIRECT_READ_METHODS and _is_deferred(args[0]):
            _materialize(args[0].untyped_storage())
        return function(*args, **(kwargs or {}))


def _are_cheap_to_snapshot(arguments: Any) -> bool:
    """Returns whether every tensor among these nested arguments can be remembered in little memory."""
    for tensor in _tensors_in(arguments):
        if not _is_plain_cpu_tensor(tensor):
            return False
        if not (_is_deferred(tensor) or tensor.nbytes < SMALL_TENSOR_BYTES or _is_memory_mapped(tensor)):
            return False
    return True


def _take_snapshot(tensor: torch.Tensor) -> _Snapshot:
    """Remembers the present values of a tensor that is deferred, small or memory-mapped."""
    if _is_deferred(tensor):
        return _Snapshot(lazy_values(tensor), cost=_replay_cost(_histories[tensor.untyped_storage()]))
    if tensor.nbytes < SMALL_TENSOR_BYTES:
        return _Snapshot(lazy_values(tensor.clone()))

    snapshot = _Snapshot(lazy_values(tensor), mapped_tensor=tensor.detach())
    _mapped_snapshots.add(snapshot)
    return snapshot


def _prepare_for_writing(tensor: torch.Tensor) -> None:
    """Readies a tensor for a write that is not recorded, so that neither it nor any snapshot goes wrong."""
    if _is_deferred(tensor):
        _materialize(tensor.untyped_storage())
        return
    if not _is_plain_cpu_tensor(tensor):
        return

    # A snapshot that only refers to this memory would see the write, so it takes its own copy first.
    addresses = _address_range(tensor)
    for snapshot in list(_mapped_snapshots):
        if snapshot.mapped_tensor is None:
            continue
        mapped_addresses = _address_range(snapshot.mapped_tensor)
        if addresses.start < mapped_addresses.stop and mapped_addresses.start < addresses.stop:
            snapshot.load = lazy_values(snapshot.mapped_tensor.clone())
            snapshot.mapped_tensor = None


def _run_on_real_values(operator: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator with a temporary, filled copy in place of each deferred argument."""

    def with_values(tensor: torch.Tensor) -> torch.Tensor:
        return lazy_values(tensor)() if _is_deferred(tensor) else tensor

    args, kwargs = tree_map_only(torch.Tensor, with_values, (args, kwargs))
    Progress.moved()
    return operator(*args, **kwargs)


def _defer(tensor: torch.Tensor, history: _History) -> None:
    """Gives the tensor's memory back to the kernel, and notes the operations that would fill it again."""
    storage = tensor.untyped_storage()
    _histories[storage] = history
    heap.discard_pages(storage.data_ptr(), storage.nbytes())
    heap.return_freed_memory()  # Temporary tensors have left holes in the heap, between the deferred ones.


def _materialize(storage: torch.UntypedStorage) -> None:
    """Fills a deferred storage, which is an ordinary one from then on."""
    with without_dispatch_modes():
        _replay(_histories.pop(storage), storage)


@torch.no_grad()
def _replay(history: _History, storage: torch.UntypedStorage) -> None:
    for operation in history:
        operation.replay(storage)
        Progress.moved()


def _replay_cost(history: _History) -> int:
    return sum(operation.cost for operation in history)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_plain_cpu_tensor(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu and value.layout == torch.strided


def _is_deferred(value: Any) -> bool:
    return bool(_histories) and _is_plain_cpu_tensor(value) and value.untyped_storage() in _histories


def _address_range(tensor: torch.Tensor) -> range:
    """Returns the memory addresses from the tensor's first element to the end of its last."""
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.element_size()
    last_element = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last_element + 1) * tensor.element_size())


def _is_memory_mapped(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor lies in a file, as pretrained weights do. The kernel can drop such pages at will."""
    address = _address_range(tensor).start
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        addresses, _permissions, _offset, _device, inode, *_ = line.split()
        start, end = addresses.split("-")
        if int(start, 16) <= address < int(end, 16):
            return inode != "0"  # Memory that no file backs has the inode 0.
    return False
