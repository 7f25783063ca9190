"""Joins the processes of one job, and lets them share results and fail together."""

import atexit
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from dkd.distributed import network
from dkd.distributed.devices import local_device
from dkd.distributed.watchdog import Watchdog
from dkd.errors import Failure, UserError, first_line
from dkd.reporting.progress import format_count, log

T = TypeVar("T")

_COLLECTIVE_TIMEOUT = timedelta(days=7)
"""The watchdog ends a job that is stuck, and names the rank. So no collective may time out before it does."""
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
SECONDS_TO_APPEAR = 90
"""A network file system has this long to show every node a file that the main rank wrote."""
_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Ranks:
    """Holds this process's view of its job. `join` returns it, and a job with no launcher has one rank.

    `gather`, `max_over_ranks`, `together`, `on_main` and `wait_for` are collectives: every rank must call them,
    in the same order.
    """

    index: int
    """This process's rank."""
    count: int
    """The number of ranks on all nodes, which torch calls the world size."""
    device: torch.device
    control: dist.ProcessGroup
    """This group carries agreements on the CPU, so that they never wait for a GPU."""
    training: dist.ProcessGroup
    """This group carries gradients, weights and loss terms, on the device."""
    background: dist.ProcessGroup
    """This group takes the place of `control` in the thread that writes checkpoints."""
    watchdog: Watchdog

    @property
    def is_main(self) -> bool:
        return self.index == 0

    @property
    def is_first_on_node(self) -> bool:
        return os.environ.get("LOCAL_RANK", "0") == "0"

    @property
    def count_on_node(self) -> int:
        """The number of the job's ranks that share this machine."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def __str__(self) -> str:
        return f"{format_count(self.count, 'ranks')} on {self.device.type.upper()}"

    def in_background(self) -> "Ranks":
        """Returns a view for a background thread, whose collectives cannot get mixed up with the main thread's."""
        return replace(self, control=self.background)

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self.control)
        return values

    def max_over_ranks(self, value: int) -> int:
        """Returns the largest of the ranks' values. Given booleans, it tells whether any rank's is true."""
        maximum = torch.tensor([int(value)])
        dist.all_reduce(maximum, dist.ReduceOp.MAX, group=self.control)
        return int(maximum.item())

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends the block with a barrier. If it raises a `Failure` or an `OSError` on any rank, every rank raises.

        If several ranks failed, all raise the failure of the lowest of them.
        """
        local_failure: Failure | OSError | None = None
        try:
            yield
        except (Failure, OSError) as error:
            local_failure = error

        has_any_failed = self.max_over_ranks(local_failure is not None)
        if has_any_failed:
            first_failure = next(failure for failure in self.gather(local_failure) if failure is not None)
            if isinstance(first_failure, Failure):
                first_failure.is_shared = True
            raise first_failure

    def on_main(self, work: Callable[[], T]) -> T:
        """Calls `work` on the main rank alone, and gives every rank its result or its failure."""
        result: list[Any] = [None]  # The broadcast fills a list in place, so the result is its only item.
        with self.together():
            if self.is_main:
                result[0] = work()
        dist.broadcast_object_list(result, group=self.control)
        return result[0]

    def wait_for(self, path: Path) -> None:
        """Waits until every rank sees a path that the main rank made. A network file system may be slow to show it."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        with self.together():
            while not path.exists():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"Rank {self.index}, on {host()}, cannot see {path}. "
                        "Put output and cache.dir on a file system that all nodes share."
                    )
                time.sleep(_POLL_SECONDS)


def host() -> str:
    """Returns this machine's name, as Slurm knows it if this is a Slurm job."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


@cache
def join() -> Ranks:
    """Joins the ranks that a launcher started, or forms a job of one rank. Later calls return the same object."""
    device = local_device()
    if device.type == "cuda":
        _prepare_gpu(device)

    if "WORLD_SIZE" in os.environ:
        threading.Thread(target=_exit_with_launcher, args=[os.getppid()], daemon=True).start()
    elif "MASTER_ADDR" in os.environ and "ACCELERATE_USE_CPU" in os.environ:
        log.warning("accelerate started one process only. Give it --use_deepspeed to start several.")

    backend = "nccl" if device.type == "cuda" else "gloo"
    try:
        store, rank, world_size = _rendezvous()
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_RENDEZVOUS_TIMEOUT)
        control = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
        background = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT)
        training = dist.new_group(timeout=_COLLECTIVE_TIMEOUT)
    except (RuntimeError, OSError) as error:
        raise UserError(
            f"The ranks could not connect ({first_line(error)}). Check the main node's address, and set "
            "GLOO_SOCKET_IFNAME to the network interface that joins the nodes."
        ) from None

    hosts = [""] * world_size
    dist.all_gather_object(hosts, host(), group=control)
    control_store: Any = control.get_group_store()
    # A clone has its own connection to the store, which nothing else holds up.
    watchdog = Watchdog(control_store.clone(), rank, hosts)

    atexit.register(dist.destroy_process_group)
    atexit.register(watchdog.close)
    return Ranks(rank, world_size, device, control, training, background, watchdog)


def run_on_main_process(work: Callable[[], T]) -> T:
    """Runs `work` in only one of a job's processes, and returns its result or raises its error in all of them.

    Every process makes the same call. Use it in a command to download a model, or to write the command's output.
    """
    return join().on_main(work)


def _prepare_gpu(device: torch.device) -> None:
    from accelerate.utils import check_cuda_p2p_ib_support

    torch.cuda.set_device(device)
    if not check_cuda_p2p_ib_support():  # RTX 4000 cards lack P2P and InfiniBand. `accelerate launch` does the same.
        os.environ.setdefault("NCCL_P2P_DISABLE", "1")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


class _Rendezvous(NamedTuple):
    store: dist.Store
    rank: int
    world_size: int


def _rendezvous() -> _Rendezvous:
    """Meets the other ranks at the job's key-value store, and tells gloo which network interface reaches them."""
    if "WORLD_SIZE" in os.environ:
        store, rank, world_size = next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))
    else:
        store = dist.HashStore()
        rank = 0
        world_size = 1

    is_single_node = world_size == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    address = "127.0.0.1" if is_single_node else network.node_address(store, is_last=rank == world_size - 1)
    os.environ.setdefault(network.INTERFACE_VARIABLE, network.interface_of(address))
    # torch gives the store this prefix when `init_process_group` makes the rendezvous itself.
    return _Rendezvous(dist.PrefixStore("default_pg", store), rank, world_size)


def _exit_with_launcher(launcher_pid: int) -> None:
    """Exits when the launcher has died. A rank that outlived it would keep writing to folders that a restart needs."""
    while os.getppid() == launcher_pid:
        time.sleep(_POLL_SECONDS)
    os._exit(1)
