"""Writes the text of an `sbatch` script. Only a site's `setup` and `container` are shell; the rest stays text."""

import re
import shlex
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

from dkd.config.files import PRIVATE_OVERRIDES
from dkd.launch.site import Site

_SECONDS_TO_REQUEUE = 15
# When one rank has gone the others say why, and Slurm ends those that have not after this long.
_SECONDS_AFTER_THE_FIRST_EXIT = 30
_BINDS_GPUS = {"gpus-per-task", "gpu-bind", "tres-per-task", "ntasks-per-gpu"}
_AS_A_RANK = 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec "$@"'
NEW_RAY_TOKEN = "export RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')  # For this job's nodes alone."


def script(name: str, site: Site, nodes: int, arguments: Sequence[str], *, has_passwords: bool) -> str:
    """A job that runs `dkd ARGUMENTS` on each rank."""
    exports = {"LOCAL_WORLD_SIZE": str(site.ranks)}
    if site.interface:
        exports |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), site.interface)
    # With --gpus-per-task, srun would hide the other ranks' GPUs, which DeepSpeed and NCCL need to see.
    unbound = " --gpu-bind=none" if site.sbatch.keys() & _BINDS_GPUS else ""
    command = [
        f"run_or_requeue {site.warning_seconds - _SECONDS_TO_REQUEUE} {site.max_requeues}",
        f"srun --kill-on-bad-exit=0 --wait={_SECONDS_AFTER_THE_FIRST_EXIT}{unbound}",
        shlex.join(["bash", "-c", _AS_A_RANK, "rank"]),
        f"{site.container} {shlex.quote(site.interpreter)} -m dkd".lstrip(),
        shlex.join(arguments),
    ]
    needs_passwords = f': "${{{PRIVATE_OVERRIDES}:?is set by dkd submit, and holds the URLs that have passwords}}"'
    sections = [
        ["#!/bin/bash", *_directives(name, site, nodes), "set -e"],
        [files(__package__).joinpath("job.sh").read_text().strip()],
        [f"cd {shlex.quote(str(Path.cwd()))}", *(f"export {key}={shlex.quote(text)}" for key, text in exports.items())],
        [needs_passwords] if has_passwords else [],
        [site.setup.strip()],
        [" \\\n  ".join(command)],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if any(lines)) + "\n"


def _directives(name: str, site: Site, nodes: int) -> Iterator[str]:
    options = {
        "job-name": f"dkd-{name}",
        "nodes": nodes,
        "ntasks-per-node": site.ranks,
        "gpus-per-node": site.gpus_per_node or None,
        "cpus-per-task": site.cpus_per_rank,
        "mem": site.memory,
        **site.model_dump(include={"partition", "account", "time", "constraint"}),
        "output": f"{name}-%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{site.warning_seconds}",
        "requeue": "",
    }
    for option, value in (options | site.sbatch).items():
        if value is not None:
            yield f"#SBATCH --{option}" + (f"={_quoted(str(value))}" if value != "" else "")


def _quoted(value: str) -> str:
    """As `sbatch` reads a directive, which is not as a shell would."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"' if re.search(r"""[\s"'#\\]""", value) else value
