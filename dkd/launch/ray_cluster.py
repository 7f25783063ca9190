"""Starts Ray, on this machine or on the nodes of a Slurm job, or joins a cluster that is already running.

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
from dkd.distributed.signals import handlers_restored, set_stop_handler, shielded_children
from dkd.errors import Failure, UserError, first_line
from dkd.io.storage import can_hold_sockets

_USERS_HOME_VARIABLE = "DKD_USERS_HOME"
_MULTI_NODE_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_HEAD_ADDRESS_KEY = "dkd/ray head"
_SECONDS_TO_START = 300
_OBJECT_STORE_BYTES = 100 << 20
"""Ray's object store can be small, because only scores pass through it."""
_SOCKET_SUFFIX_BYTES = 78
"""The most that Ray adds to the path of its temporary folder to name a socket."""


@contextmanager
def connect(address: str | None, scratch: Path, actor_env: Mapping[str, str]) -> Iterator[None]:
    """Connects this process to a Ray cluster for the length of the block.

    Args:
        address: The cluster's `HOST:PORT`, or "auto". None starts a new cluster on this machine.
        scratch: A folder for a new cluster's files.
        actor_env: Environment variables that the cluster's actors get.
    """
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    startup_env: dict[str, str] = {}
    if address:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        options["address"] = address
        options["runtime_env"] = {"env_vars": dict(actor_env)}
        if address != "auto":
            node_ip = _local_ip_towards(address)
            _keep_loopback_address(node_ip)
            options["_node_ip_address"] = node_ip
    else:
        _configure_private_cluster()
        _keep_loopback_address("127.0.0.1")
        options |= {
            "address": "local",
            "include_dashboard": False,
            "_node_ip_address": "127.0.0.1",
            "resources": {"TPU": 0},
            "object_store_memory": _OBJECT_STORE_BYTES,
            "num_cpus": _allowed_cores(),
        }
        startup_env = _ray_process_environment(scratch / "home") | dict(actor_env)

    import ray

    # A new cluster's processes are children of this one. They must outlive a stop signal, so that trials can save.
    shield = nullcontext() if address else shielded_children()
    try:
        # Ray takes TERM for itself. A signal that the shield held back must find this process's own handler.
        with _changed_environment(startup_env), shield, handlers_restored():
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


def wait_for_nodes(num_nodes: int) -> None:
    """Waits until `num_nodes` nodes have joined the cluster that this process is connected to."""
    import ray

    deadline = time.monotonic() + _SECONDS_TO_START
    while True:
        num_alive = sum(node["Alive"] for node in ray.nodes())
        if num_alive >= num_nodes:
            return
        _sleep_or_give_up(deadline, f"Only {num_alive} of {num_nodes} nodes joined Ray")


@contextmanager
def run_on_slurm_node() -> Iterator[str | None]:
    """Runs Ray on this node of a Slurm job. Every node of the job must call this.

    On the first node, it yields the cluster's address, and Ray runs for the length of the block. On the other nodes,
    it yields None, and only once the cluster has ended.
    """
    node_id = int(os.environ["SLURM_NODEID"])
    num_nodes = int(os.environ["SLURM_NNODES"])
    is_head = node_id == 0
    deadline = time.monotonic() + _SECONDS_TO_START

    # The nodes agree on the head's address through this store. It has to stay open until the function ends.
    try:
        store = dist.TCPStore(
            os.environ["MASTER_ADDR"],
            int(os.environ["MASTER_PORT"]),
            world_size=num_nodes,
            is_master=is_head,
            timeout=timedelta(seconds=_SECONDS_TO_START),
        )
        node_ip = network.node_address(store, is_last=node_id == num_nodes - 1)
        if is_head:
            # Binding port 0 makes the kernel pick a free port, which Ray's head then takes.
            with socket.create_server((node_ip, 0)) as port_probe:
                store.set(_HEAD_ADDRESS_KEY, f"{node_ip}:{port_probe.getsockname()[1]}")
        head_address = store.get(_HEAD_ADDRESS_KEY).decode()
    except RuntimeError as error:
        raise Failure(f"The nodes could not meet ({first_line(error)}). Try `dkd submit --check`.") from None

    if not is_head:
        while not _is_reachable(head_address):
            _sleep_or_give_up(deadline, f"Ray's head did not start at {head_address}")

    with _ray_node(node_ip, head_address, is_head=is_head) as ray_process:
        if is_head:
            while not _is_reachable(head_address):
                if ray_process.poll() is not None:
                    deadline = 0  # Ray has exited, so there is nothing to wait for.
                _sleep_or_give_up(deadline, "Ray's head did not start")
            yield head_address
        else:
            set_stop_handler(signal.SIG_IGN)  # This node's trials need its Ray until they have saved.
            # The head is asked twice, so that one lost connection does not end this node.
            while ray_process.poll() is None and (_is_reachable(head_address) or _is_reachable(head_address)):
                time.sleep(1)
            yield None


@contextmanager
def _ray_node(node_ip: str, head_address: str, *, is_head: bool) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs `ray start` for the length of the block."""
    _configure_private_cluster()
    os.environ.pop(_MULTI_NODE_SWITCH, None)
    if is_head:
        _keep_loopback_address(node_ip)

    with tempfile.TemporaryDirectory(prefix="ray", dir=temporary_folder(), ignore_cleanup_errors=True) as scratch:
        options = [
            f"--node-ip-address={node_ip}",
            f"--object-store-memory={_OBJECT_STORE_BYTES}",
            f"--num-cpus={_allowed_cores()}",
            '--resources={"TPU": 0}',
            "--disable-usage-stats",
            "--block",
            # Ray may take any free ports, since other jobs may share the node.
            "--dashboard-agent-listen-port=0",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        if is_head:
            port = head_address.rpartition(":")[2]
            options += ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        else:
            options.append(f"--address={head_address}")

        command = [sys.executable, "-m", "ray.scripts.scripts", "start", *options]
        env = os.environ | _ray_process_environment(Path(scratch, "home"))
        with shielded_children():
            process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        try:
            yield process
        finally:
            process.kill()  # The kernel ends its children with it.
            process.wait()


def _configure_private_cluster() -> None:
    """Turns Ray's usage reports off, and makes a cluster that dkd starts ask for a token."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def _keep_loopback_address(ip: str) -> None:
    """Stops Ray from swapping `ip` for the machine's public address, if `ip` is a loopback address.

    It does so by turning off Ray's switch for several nodes. A node that joins a head refuses that switch.
    """
    if ipaddress.ip_address(ip).is_loopback:
        os.environ[_MULTI_NODE_SWITCH] = "0"


def _ray_process_environment(home: Path) -> dict[str, str]:
    """Makes a home folder for Ray's processes, and returns the variables that they need.

    Ray asks no metadata address if a file in its home says how the cluster was made.
    """
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        "HOME": str(home),
        _USERS_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": temporary_folder(),
    }


def environment_with_users_home() -> dict[str, str]:
    """Returns the environment for a job that an actor starts: the actor's environment, with the user's real home."""
    env = dict(os.environ)
    if _USERS_HOME_VARIABLE in env:
        env["HOME"] = env[_USERS_HOME_VARIABLE]
    return env


def temporary_folder() -> str:
    """Returns the folder for Ray's sockets and logs. Its path must be short, because a socket's path has a limit."""
    users_choice = os.environ.get("RAY_TMPDIR")
    folder = users_choice or tempfile.gettempdir()
    if can_hold_sockets(folder, _SOCKET_SUFFIX_BYTES):
        Path(folder).mkdir(parents=True, exist_ok=True)
        return folder
    if users_choice:
        raise UserError(
            f"RAY_TMPDIR is {users_choice}, which is too long for Ray's sockets. "
            "Give a path of under 30 bytes, or unset it."
        )
    return "/tmp"


@contextmanager
def _changed_environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for the length of the block. Any others that the block sets stay set."""
    previous_env = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in changes:
            if name in previous_env:
                os.environ[name] = previous_env[name]
            else:
                del os.environ[name]


def _allowed_cores() -> int | None:
    """Returns how many cores this job may use, or None to let Ray count.

    Ray would count the whole machine's, even inside a job that has only some of them.
    """
    cores = len(os.sched_getaffinity(0))
    if "SLURM_CPUS_ON_NODE" in os.environ:
        return min(cores, int(os.environ["SLURM_CPUS_ON_NODE"]))
    return cores if cores < (os.cpu_count() or 0) else None


def _local_ip_towards(head_address: str) -> str:
    """Returns the IP address from which this machine reaches Ray's head."""
    host, _, port = head_address.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), timeout=10) as connection:
            return connection.getsockname()[0]
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Ray cluster answers at {head_address} ({error}). Give --address HOST:PORT, or auto."
        ) from None


def _is_reachable(head_address: str) -> bool:
    try:
        _local_ip_towards(head_address)
    except UserError:
        return False
    return True


def _sleep_or_give_up(deadline: float, problem: str) -> None:
    """Sleeps between two polls or, past the deadline, raises a `Failure` whose first sentence is `problem`."""
    if time.monotonic() > deadline:
        raise Failure(f"{problem}. See the lines above, and try `dkd submit --check`.")
    time.sleep(0.5)
