"""Writes the text of an `sbatch` script.

Only a site's `setup` and `container` are run as shell code. Every other value is quoted, and stays text.
"""

import re
import shlex
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from dkd.config.files import PRIVATE_OVERRIDES
from dkd.launch.site import Site

NEW_RAY_TOKEN = "export RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')  # For this job's nodes alone."
"""A line of shell that gives a sweep's job a token for Ray, which is never written to a file."""

_SECONDS_TO_REQUEUE = 15
"""The part of Slurm's warning time that is kept back from saving, so that the script can requeue its job."""
_SECONDS_AFTER_THE_FIRST_EXIT = 30
"""When one rank has exited, the others have this long to say why before Slurm ends them."""
_OPTIONS_THAT_BIND_GPUS = {"gpus-per-task", "gpu-bind", "tres-per-task", "ntasks-per-gpu"}
_EXEC_AS_RANK = 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID exec "$@"'
_REQUIRE_PASSWORDS = f': "${{{PRIVATE_OVERRIDES}:?is set by dkd submit, and holds the URLs that have passwords}}"'


def sbatch_script(name: str, site: Site, nodes: int, arguments: Sequence[str], *, has_passwords: bool) -> str:
    """Returns the script of a job that runs `dkd ARGUMENTS` on each rank, and requeues itself when it is warned.

    With `has_passwords`, the script refuses to run unless `dkd submit` has put them in its environment.
    """
    header = ["#!/bin/bash", *_sbatch_directives(name, site, nodes), "set -e"]
    shell_functions = files(__package__).joinpath("job.sh").read_text().strip()

    environment = [f"cd {shlex.quote(str(Path.cwd()))}", f"export LOCAL_WORLD_SIZE={site.ranks}"]
    if site.interface:
        environment.append(f"export GLOO_SOCKET_IFNAME={shlex.quote(site.interface)}")
        environment.append(f"export NCCL_SOCKET_IFNAME={shlex.quote(site.interface)}")

    paragraphs = ["\n".join(header), shell_functions, "\n".join(environment)]
    if has_passwords:
        paragraphs.append(_REQUIRE_PASSWORDS)
    if site.setup.strip():
        paragraphs.append(site.setup.strip())
    paragraphs.append(_launch_command(site, arguments))
    return "\n\n".join(paragraphs) + "\n"


def _launch_command(site: Site, arguments: Sequence[str]) -> str:
    """Returns the shell command that starts the ranks with `srun`, under `run_or_requeue` from `job.sh`."""
    srun = f"srun --kill-on-bad-exit=0 --wait={_SECONDS_AFTER_THE_FIRST_EXIT}"
    if site.sbatch.keys() & _OPTIONS_THAT_BIND_GPUS:
        # With --gpus-per-task, srun would hide the other ranks' GPUs, which DeepSpeed and NCCL need to see.
        srun += " --gpu-bind=none"

    lines = [
        f"run_or_requeue {site.warning_seconds - _SECONDS_TO_REQUEUE} {site.max_requeues}",
        srun,
        # This shell gives Slurm's variables torch's names, and then runs the rest. "rank" is only its `$0`.
        shlex.join(["bash", "-c", _EXEC_AS_RANK, "rank"]),
        f"{site.container} {shlex.quote(site.interpreter)} -m dkd".lstrip(),
        shlex.join(arguments),
    ]
    return " \\\n  ".join(lines)


def _sbatch_directives(name: str, site: Site, nodes: int) -> list[str]:
    """Returns the `#SBATCH` lines. An option whose value is None is left out, and one with "" is a flag."""
    options = {
        "job-name": f"dkd-{name}",
        "nodes": nodes,
        "ntasks-per-node": site.ranks,
        "gpus-per-node": site.gpus_per_node or None,
        "cpus-per-task": site.cpus_per_rank,
        "mem": site.memory,
        "partition": site.partition,
        "account": site.account,
        "time": site.time,
        "constraint": site.constraint,
        "output": f"{name}-%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{site.warning_seconds}",
        "requeue": "",
        **site.sbatch,
    }
    directives = []
    for option, value in options.items():
        if value == "":
            directives.append(f"#SBATCH --{option}")
        elif value is not None:
            directives.append(f"#SBATCH --{option}={_quote_for_sbatch(str(value))}")
    return directives


def _quote_for_sbatch(value: str) -> str:
    """Quotes a directive's value for `sbatch`, whose rules are not those of a shell."""
    if not re.search(r"""[\s"'#\\]""", value):
        return value
    escaped_value = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped_value}"'
