"""The site file, which holds the settings of a Slurm cluster that are the same for every recipe."""

import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from dkd.config.files import Entry, read_file, validate
from dkd.config.recipe import Count, Section, Whole

_DEFAULT_SITE_FILE = Path("~/.config/dkd/site.yaml")


def _check_single_line(value: str) -> str:
    if not value.isprintable():
        raise ValueError("should be one line")
    return value


def _check_slurm_time(value: str) -> str:
    # The longest form is `days-hours:minutes:seconds`, with one dash and two colons.
    digits = value.replace("-", "", 1).replace(":", "", 2)
    if not digits.isdecimal():
        raise ValueError("should be a time as Slurm writes it, such as 4:00:00 or 2-00:00:00")
    return value


def _join_lines(value: object) -> object:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    return value


SingleLine = Annotated[str, AfterValidator(_check_single_line)]
SlurmTime = Annotated[str, AfterValidator(_check_slurm_time)]
SbatchOption = Annotated[str, Field(pattern=r"^[a-z][a-z-]*$")]


class Site(Section):
    """The settings of a cluster. A key that is unset leaves the choice to Slurm, unless it says otherwise."""

    partition: SingleLine | None = None
    """The partition that jobs are submitted to."""
    account: SingleLine | None = None
    """The account that jobs are charged to."""
    time: SlurmTime | None = None
    """The time limit of each job, such as `4:00:00`. A job that nears it saves its work and requeues itself."""
    constraint: SingleLine | None = None
    """The features that the nodes must have, as for `sbatch --constraint`."""
    memory: SingleLine | None = None
    """The memory to ask for on each node, such as `200G`."""
    gpus_per_node: Whole = 0
    """The number of GPUs to ask for on each node."""
    ranks_per_node: Count | None = None
    """The number of ranks on each node. If unset, there is one for each GPU, or one on a node without GPUs."""
    cpus_per_rank: Count | None = None
    """The number of cores for each rank, which is also its number of threads."""
    sbatch: dict[SbatchOption, SingleLine] = Field(default_factory=dict)
    """Any other options of `sbatch`, as `{qos: high, exclusive: true}`. `true` or no value makes one a flag."""
    interface: SingleLine | None = None
    """The network interface for gloo, NCCL and Ray. If unset, each finds its own way to the first node."""
    setup: Annotated[str, BeforeValidator(_join_lines)] = ""
    """Lines of shell that run before the ranks start, such as `module load cuda`."""
    container: SingleLine = ""
    """The command that precedes `python`, such as `apptainer exec --nv dkd.sif`. It must pass the environment on."""
    python: SingleLine | None = None
    """The interpreter on the nodes. If unset, it is the one that submits, or `python` in a container."""
    warning_seconds: Annotated[int, Field(ge=30, le=65535)] = 180
    """How long before its time limit a job is told to stop. Allow for a step, a validation and a checkpoint."""
    max_requeues: Whole = 50
    """The number of restarts after which a job no longer requeues itself."""

    @classmethod
    def read(cls, path: Path | None) -> "Site":
        """Reads a site file. Without a `path`, it reads the user's default file, or uses defaults if there is none."""
        if path is None:
            path = _DEFAULT_SITE_FILE.expanduser()
            if not path.exists():
                return cls()

        settings = read_file(path)
        for key, entry in settings.items():
            if key.startswith("sbatch."):
                settings[key] = Entry(_sbatch_value(entry.value), entry.origin)
        return validate(cls, settings, str(path))

    @property
    def ranks(self) -> int:
        """The number of ranks on each node."""
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def interpreter(self) -> str:
        """The Python that jobs run."""
        if self.python:
            return self.python
        return "python" if self.container else sys.executable

    def with_one_task_per_node(self) -> "Site":
        """Returns the site with a single Slurm task on each node, which has the cores and GPUs of all its ranks."""
        options = dict(self.sbatch)
        # The option is `COUNT` or `TYPE:COUNT`.
        gpu_type, colon, gpu_count = options.get("gpus-per-task", "").rpartition(":")
        if gpu_count.isdecimal():
            options["gpus-per-task"] = f"{gpu_type}{colon}{int(gpu_count) * self.ranks}"

        cores = self.ranks * (self.cpus_per_rank or 1)
        return self.model_copy(update={"ranks_per_node": 1, "cpus_per_rank": cores, "sbatch": options})


def _sbatch_value(value: Any) -> Any:
    """Reads the value of an `sbatch` option. It is "" for a flag that is given, and None for one that is left out."""
    if value is None or str(value).lower() == "true":
        return ""
    if str(value).lower() == "false":
        return None
    return value
