"""The processes of one job: who they are, how they meet, and how they fail together."""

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
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dkd.distributed import network
from dkd.distributed.devices import local_device
from dkd.distributed.watchdog import Watchdog
from dkd.errors import Failure, UserError, first_line
from dkd.reporting.progress import counted, log

T = TypeVar("T")

# The watchdog ends a job that is stuck, and names the rank. So no collective may time out before it.
WAIT_FOR_THE_WATCHDOG = timedelta(days=7)
WAIT_TO_MEET = timedelta(minutes=30)
SECONDS_TO_APPEAR = 90


@dataclass(frozen=True)
class Ranks:
    index: int
    count: int
    device: torch.device
    control: dist.ProcessGroup
    """Carries agreements on the CPU, so that they never wait for a GPU."""
    training: dist.ProcessGroup
    """Carries gradients, weights and loss terms, on the device."""
    background: dist.ProcessGroup
    """Like `control`, for the thread that writes checkpoints."""
    watchdog: Watchdog

    @property
    def is_first_on_node(self) -> bool:
        return os.environ.get("LOCAL_RANK", "0") == "0"

    @property
    def on_this_node(self) -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    @property
    def is_main(self) -> bool:
        return self.index == 0

    def __str__(self) -> str:
        return f"{counted(self.count, 'ranks')} on {self.device.type.upper()}"

    def in_background(self) -> "Ranks":
        return replace(self, control=self.background)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value, group=self.control)
        return values

    def largest(self, value: int) -> int:
        values = torch.tensor([int(value)])
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.control)
        return int(values.item())

    @contextmanager
    def together(self) -> Iterator[None]:
        """A barrier at the end of the block. If the block fails on one rank, it fails on all."""
        failure: Failure | OSError | None = None
        try:
            yield
        except (Failure, OSError) as error:
            failure = error
        if self.largest(failure is not None):
            first = next(error for error in self.gather(failure) if error is not None)
            if isinstance(first, Failure):
                first.is_shared = True
            raise first

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the main rank, and give every rank its result."""
        result: list[Any] = [None]
        with self.together():
            if self.is_main:
                result[0] = work()
        dist.broadcast_object_list(result, group=self.control)
        return result[0]

    def wait_for(self, path: Path) -> None:
        """See on every rank what the main one wrote. A network file system may take a while to show it."""
        deadline = time.monotonic() + SECONDS_TO_APPEAR
        with self.together():
            while not path.exists():
                if time.monotonic() > deadline:
                    raise UserError(
                        f"Rank {self.index}, on {host()}, cannot see {path}. "
                        "Put output and cache.dir on a file system that all nodes share."
                    )
                time.sleep(0.5)


def host() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


@cache
def join() -> Ranks:
    """Join the ranks that a launcher started, or form a job of one where there is no launcher."""
    device = local_device()
    backend = "nccl" if device.type == "cuda" else "gloo"
    if device.type == "cuda":
        from accelerate.utils import check_cuda_p2p_ib_support

        torch.cuda.set_device(device)
        if not check_cuda_p2p_ib_support():  # RTX 4000 cards; `accelerate launch` does the same.
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
    if "WORLD_SIZE" in os.environ:
        threading.Thread(target=_exit_with_launcher, args=[os.getppid()], daemon=True).start()
    elif "MASTER_ADDR" in os.environ and "ACCELERATE_USE_CPU" in os.environ:
        log.warning("accelerate started one process only. Give it --use_deepspeed to start several.")
    try:
        store, index, count = _meet()
        dist.init_process_group(backend, store=store, rank=index, world_size=count, timeout=WAIT_TO_MEET)
        control = dist.new_group(backend="gloo", timeout=WAIT_FOR_THE_WATCHDOG)
        background = dist.new_group(backend="gloo", timeout=WAIT_FOR_THE_WATCHDOG)
        training = dist.new_group(timeout=WAIT_FOR_THE_WATCHDOG)
    except (RuntimeError, OSError) as error:
        raise UserError(
            f"The ranks could not connect ({first_line(error)}). Check the main node's address, and set "
            "GLOO_SOCKET_IFNAME to the network interface that joins the nodes."
        ) from None
    hosts = [""] * count
    dist.all_gather_object(hosts, host(), group=control)
    shared: Any = control.get_group_store()
    watchdog = Watchdog(shared.clone(), index, hosts)  # A connection of its own, which nothing else holds up.
    atexit.register(dist.destroy_process_group)
    atexit.register(watchdog.close)
    return Ranks(index, count, device, control, training, background, watchdog)


def run_on_main_process(work: Callable[[], T]) -> T:
    """Runs `work` in only one of a job's processes, and returns its result or raises its error in all of them.

    Every process makes the same call. Use it in a command to download a model, or to write the command's output.
    """
    return join().on_main(work)


def _meet() -> tuple[dist.Store, int, int]:
    """The job's key-value store, this rank's index and the number of ranks. It also tells gloo its interface."""
    if "WORLD_SIZE" in os.environ:
        store, index, count = next(dist.rendezvous("env://", timeout=WAIT_TO_MEET))
    else:
        store, index, count = dist.HashStore(), 0, 1
    is_one_node = count == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    address = "127.0.0.1" if is_one_node else network.own_address(store, is_last=index == count - 1)
    os.environ.setdefault(network.INTERFACE, network.interface_of(address))
    return dist.PrefixStore("default_pg", store), index, count


def _exit_with_launcher(launcher: int) -> None:
    """Ranks that outlived a killed launcher would keep writing to the folders that its restart needs."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    os._exit(1)
