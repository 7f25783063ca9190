"""Starts Ray, on this machine or on the nodes of a Slurm job, or joins a cluster that is there.

Left to itself, Ray reports its use, asks three clouds' metadata addresses where it is, and finds its own address by
way of a public one. It reads the switches for that on import, so this module imports it only after setting them.
"""

import ipaddress
import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from dkd.distributed import network
from dkd.distributed.signals import handlers_restored, listen, shielded_children
from dkd.errors import Failure, UserError, first_line
from dkd.io.storage import holds_sockets

_USERS_HOME = "DKD_USERS_HOME"
_SEVERAL_NODES = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_STORE_BYTES = 100 << 20  # Only scores pass through Ray.
_SECONDS_TO_START = 300
_SOCKET_DEPTH = 78  # What Ray adds to the path of its temporary folder, at most.
_HEAD = "dkd/ray head"


def users_environment() -> dict[str, str]:
    """For a trial: its actor's, with the user's own home."""
    return os.environ | ({"HOME": os.environ[_USERS_HOME]} if _USERS_HOME in os.environ else {})


def _own_cluster() -> None:
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="token")
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def _keep_loopback(address: str) -> None:
    """Or Ray swaps it for the machine's public address. A node that joins a head refuses this switch."""
    if ipaddress.ip_address(address).is_loopback:
        os.environ[_SEVERAL_NODES] = "0"


def _private_home(folder: Path) -> dict[str, str]:
    """Ray asks no metadata address if its home says how the cluster was made."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(folder), _USERS_HOME: str(Path.home()), "PYTHONUSERBASE": site.getuserbase()}


def temporary_folder() -> str:
    """Where Ray keeps its sockets and logs."""
    chosen = os.environ.get("RAY_TMPDIR")
    if holds_sockets(folder := chosen or tempfile.gettempdir(), _SOCKET_DEPTH):
        Path(folder).mkdir(parents=True, exist_ok=True)
        return folder
    if chosen:
        raise UserError(
            f"RAY_TMPDIR is {chosen}, which is too long for Ray's sockets. Give a path of under 30 bytes, or unset it."
        )
    return "/tmp"


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            os.environ.update({name: before[name]}) if name in before else os.environ.pop(name)


@contextmanager
def connected(address: str | None, scratch: Path, env: Mapping[str, str]) -> Iterator[None]:
    """To the cluster at `address`, or to a new one on this machine. Its actors get `env`."""
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    home: dict[str, str] = {}
    if address:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        options |= {"address": address, "runtime_env": {"env_vars": dict(env)}}
        if address != "auto":
            options["_node_ip_address"] = _own_address(address)
            _keep_loopback(options["_node_ip_address"])
    else:
        _own_cluster()
        _keep_loopback("127.0.0.1")
        options |= {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        options |= {"resources": {"TPU": 0}, "object_store_memory": _STORE_BYTES, "num_cpus": _cores()}
        home = _private_home(scratch / "home") | {"RAY_TMPDIR": temporary_folder()} | dict(env)
    import ray

    try:
        # Ray takes TERM for itself. A signal that the shield held back must find this process's own handler.
        with _environment(home), nullcontext() if address else shielded_children(), handlers_restored():
            ray.init(**options)
    except (ConnectionError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Could not use the Ray cluster {address or 'on this machine'} ({first_line(error)}). "
            "Check --address, and the cluster's RAY_AUTH_MODE and RAY_AUTH_TOKEN."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _cores() -> int | None:
    """Ray counts the whole machine's, even inside a job that has some of them."""
    allowed = len(os.sched_getaffinity(0))
    if "SLURM_CPUS_ON_NODE" in os.environ:
        return min(allowed, int(os.environ["SLURM_CPUS_ON_NODE"]))
    return allowed if allowed < (os.cpu_count() or 0) else None


def _own_address(head: str) -> str:
    """The one from which this machine reaches the head."""
    host, _, port = head.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), timeout=10) as connection:
            return connection.getsockname()[0]
    except (OSError, ValueError) as error:
        raise UserError(f"No Ray cluster answers at {head} ({error}). Give --address HOST:PORT, or auto.") from None


def _answers(head: str) -> bool:
    try:
        return bool(_own_address(head))
    except UserError:
        return False


@contextmanager
def on_this_node() -> Iterator[str | None]:
    """For each node of a Slurm job. The first is given the cluster's address, and the others wait for its end."""
    node_id, nodes = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_NNODES"])
    is_head, deadline = node_id == 0, time.monotonic() + _SECONDS_TO_START
    try:  # The store stays open for as long as this block.
        main = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(*main, nodes, is_head, timedelta(seconds=_SECONDS_TO_START))
        address = network.own_address(store, is_last=node_id == nodes - 1)
        if is_head:
            with socket.create_server((address, 0)) as free:
                store.set(_HEAD, f"{address}:{free.getsockname()[1]}")
        head = store.get(_HEAD).decode()
    except RuntimeError as error:
        raise Failure(f"The nodes could not meet ({first_line(error)}). Try `dkd submit --check`.") from None
    while not (is_head or _answers(head)):
        _pause(deadline, f"Ray's head did not start at {head}")
    _own_cluster()
    os.environ.pop(_SEVERAL_NODES, None)
    if is_head:
        _keep_loopback(address)
    with tempfile.TemporaryDirectory(prefix="ray", dir=temporary_folder(), ignore_cleanup_errors=True) as scratch:
        options = [f"--node-ip-address={address}", f"--object-store-memory={_STORE_BYTES}", f"--num-cpus={_cores()}"]
        options += ['--resources={"TPU": 0}', "--disable-usage-stats", "--block"]
        # Any free ports, since other jobs may share the node.
        options += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        role = ["--head", f"--port={head.rpartition(':')[2]}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", *options]
        env = os.environ | _private_home(Path(scratch, "home")) | {"RAY_TMPDIR": temporary_folder()}
        command += role if is_head else [f"--address={head}"]
        with shielded_children():
            node = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        try:
            if is_head:
                while not _answers(head):
                    _pause(deadline if node.poll() is None else 0, "Ray's head did not start")
            else:
                listen(signal.SIG_IGN)  # This node's trials need its Ray until they have saved.
                while node.poll() is None and (_answers(head) or _answers(head)):
                    time.sleep(1)
            yield head if is_head else None
        finally:
            node.kill()  # The kernel ends its children with it.
            node.wait()


def wait_for_nodes(count: int) -> None:
    import ray

    deadline = time.monotonic() + _SECONDS_TO_START
    while (joined := sum(node["Alive"] for node in ray.nodes())) < count:
        _pause(deadline, f"Only {joined} of {count} nodes joined Ray")


def _pause(deadline: float, fault: str) -> None:
    if time.monotonic() > deadline:
        raise Failure(f"{fault}. See the lines above, and try `dkd submit --check`.")
    time.sleep(0.5)
