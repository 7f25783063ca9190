"""Measures an all-reduce over a job's ranks, and says which transport carried it."""

import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch
import torch.distributed as dist

from dkd.config.recipe import Timeouts
from dkd.distributed import network
from dkd.distributed.ranks import Ranks, host
from dkd.errors import Failure, first_line
from dkd.reporting.progress import Progress

_TIMEOUT_SECONDS = 120
_REPEATS = 5
# These sizes are large enough to leave the path that small messages take.
_NUMEL_ON_CPU = 1 << 23
_NUMEL_ON_GPU = 1 << 26

_NCCL_LOG_VARIABLE = "NCCL_DEBUG_FILE"
_MAX_WARNING_CHARACTERS = 1000
_INFINIBAND_DEVICES = Path("/sys/class/infiniband")
_TRANSPORT_NAMES = {"NET/IB": "InfiniBand or RoCE", "NET/Socket": "TCP", "P2P": "NVLink or PCIe", "SHM": "host memory"}


@contextmanager
def capture_nccl_log() -> Iterator[None]:
    """Sends NCCL's log, which alone tells its choice of transport, to a temporary file.

    Enter this before the ranks first meet, because that is when NCCL reads its variables.
    """
    with NamedTemporaryFile(prefix="nccl") as file:
        os.environ["NCCL_DEBUG"] = "INFO"
        os.environ["NCCL_DEBUG_SUBSYS"] = "INIT,NET,P2P,SHM"
        os.environ[_NCCL_LOG_VARIABLE] = file.name
        yield


def measure_all_reduce(ranks: Ranks) -> str:
    """Times an all-reduce, and describes its bandwidth and transport. Every rank must call this.

    The bandwidth is that of one rank's link, which nccl-tests calls `busbw`.
    """
    numel = _NUMEL_ON_CPU if ranks.device.type == "cpu" else _NUMEL_ON_GPU
    tensor = torch.ones(numel, device=ranks.device)

    with ranks.watchdog.within(Timeouts(stall=_TIMEOUT_SECONDS)), Progress.expected():
        try:
            seconds = min(_time_all_reduce(tensor.fill_(1), ranks) for _ in range(_REPEATS))
        except RuntimeError as error:
            seconds = math.inf
            failure = f"{first_line(error)}.{_nccl_warnings()} Check the site's `interface`."
            # This is printed at once: other ranks may be stuck in the all-reduce, and then the watchdog ends the job.
            print(f"error: The all-reduce failed on {host()}: {failure}", file=sys.stderr, flush=True)
        else:
            # Every rank gave ones, so each element of the sum is the number of ranks.
            failure = "" if (tensor == ranks.count).all() else "The sum is wrong."
        slowest_seconds = max(ranks.gather(seconds))
        transports_by_rank = ranks.gather(_transports_in_use(ranks))

    if failure:
        raise Failure(failure)
    if ranks.count == 1:
        return "one rank has no link to measure"

    # In a ring, a rank sends all chunks but one twice: once to reduce them, and once to gather the sums.
    bytes_per_link = 2 * (ranks.count - 1) / ranks.count * tensor.nbytes
    gigabytes_per_second = bytes_per_link / slowest_seconds / 1e9
    transports = sorted(set().union(*transports_by_rank))
    text = f"{gigabytes_per_second:.2f} GB/s over {', '.join(transports) or 'a transport that NCCL did not name'}"
    if "TCP" in transports and any(_INFINIBAND_DEVICES.glob("*")):
        text += ". The node has InfiniBand devices that NCCL does not use: install libibverbs and its providers"
    return text


def _time_all_reduce(tensor: torch.Tensor, ranks: Ranks) -> float:
    device_module = torch.get_device_module(ranks.device)
    device_module.synchronize()
    start_time = time.perf_counter()
    dist.all_reduce(tensor, group=ranks.training)
    device_module.synchronize()
    return time.perf_counter() - start_time


def _transports_in_use(ranks: Ranks) -> set[str]:
    if ranks.device.type == "cpu":
        interface = os.environ.get(network.INTERFACE_VARIABLE, "the default interface")
        return {f"gloo's TCP on {interface}"}
    return nccl_transports(_read_nccl_log())


def nccl_transports(log: str) -> set[str]:
    """Returns the transports of the channels in NCCL's log. A plugin's transport keeps NCCL's name for it.

    A channel's line looks like `Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA`.
    """
    nccl_names = re.findall(r" -> .* via (NET/[^/\s]+|\w+)", log)
    return {_TRANSPORT_NAMES.get(name, name) for name in nccl_names}


def _nccl_warnings() -> str:
    """Returns the first warnings in NCCL's log, each after a space."""
    warnings = [line.strip() for line in _read_nccl_log().splitlines() if " WARN " in line]
    return "".join(f" {warning}" for warning in warnings)[:_MAX_WARNING_CHARACTERS]


def _read_nccl_log() -> str:
    if _NCCL_LOG_VARIABLE not in os.environ:
        return ""
    return Path(os.environ[_NCCL_LOG_VARIABLE]).read_text(errors="replace")
