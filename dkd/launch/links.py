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

_SECONDS_TO_ALL_REDUCE = 120
_VALUES_ON_A_CPU, _VALUES_ON_A_GPU = 1 << 23, 1 << 26  # Enough to leave the path that small messages take.
_REPEATS = 5
_NCCL_LOG = "NCCL_DEBUG_FILE"
_INFINIBAND = Path("/sys/class/infiniband")
_TRANSPORTS = {"NET/IB": "InfiniBand or RoCE", "NET/Socket": "TCP", "P2P": "NVLink or PCIe", "SHM": "host memory"}


@contextmanager
def nccl_log() -> Iterator[None]:
    """NCCL tells only its log which transport it chose. It reads these variables when the ranks first meet."""
    with NamedTemporaryFile(prefix="nccl") as file:
        os.environ.update({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET,P2P,SHM", _NCCL_LOG: file.name})
        yield


def measure_all_reduce(ranks: Ranks) -> str:
    """Collective. The bandwidth is that of a rank's link, as nccl-tests' `busbw`."""
    ones = torch.ones(_VALUES_ON_A_CPU if ranks.device.type == "cpu" else _VALUES_ON_A_GPU, device=ranks.device)
    with ranks.watchdog.within(Timeouts(stall=_SECONDS_TO_ALL_REDUCE)), Progress.expected():
        try:
            seconds = min(_timed(ones.fill_(1), ranks) for _ in range(_REPEATS))
        except RuntimeError as error:
            warned = "".join(f" {line.strip()}" for line in _read_nccl_log().splitlines() if " WARN " in line)
            fault = f"{first_line(error)}.{warned[:1000]} Check the site's `interface`."
            # Said at once: other ranks may be stuck in the all-reduce, and then the watchdog ends the job.
            print(f"error: The all-reduce failed on {host()}: {fault}", file=sys.stderr, flush=True)
            seconds = math.inf
        else:
            fault = "" if (ones == ranks.count).all() else "The sum is wrong."
        each = ranks.gather((seconds, _transports(ranks)))
    if fault:
        raise Failure(fault)
    if ranks.count == 1:
        return "one rank has no link to measure"
    rate = 2 * (ranks.count - 1) / ranks.count * ones.nbytes / max(seconds for seconds, _ in each)
    used = sorted({name for _, names in each for name in names})
    found = f"{rate / 1e9:.2f} GB/s over {', '.join(used) or 'a transport that NCCL did not name'}"
    if "TCP" in used and any(_INFINIBAND.glob("*")):
        found += ". The node has InfiniBand devices that NCCL does not use: install libibverbs and its providers"
    return found


def _timed(values: torch.Tensor, ranks: Ranks) -> float:
    device = torch.get_device_module(ranks.device)
    device.synchronize()
    started = time.perf_counter()
    dist.all_reduce(values, group=ranks.training)
    device.synchronize()
    return time.perf_counter() - started


def _transports(ranks: Ranks) -> set[str]:
    if ranks.device.type == "cpu":
        return {f"gloo's TCP on {os.environ.get(network.INTERFACE, 'the default interface')}"}
    return nccl_transports(_read_nccl_log())


def _read_nccl_log() -> str:
    return Path(os.environ[_NCCL_LOG]).read_text(errors="replace") if _NCCL_LOG in os.environ else ""


def nccl_transports(log: str) -> set[str]:
    """From lines such as `Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA`. A plugin keeps its own name."""
    return {_TRANSPORTS.get(name, name) for name in re.findall(r" -> .* via (NET/[^/\s]+|\w+)", log)}
