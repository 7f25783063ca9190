"""A cluster's own settings, which are the same for every recipe."""

import sys
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from dkd.config.files import read_file, validate
from dkd.config.recipe import Count, Section, Whole

USUAL_FILE = Path("~/.config/dkd/site.yaml")
_FLAGS = {"true": "", "false": None}
"""For an `sbatch` option that takes no value. With nothing after its colon it is given too."""


def _one_line(value: str) -> str:
    if not value.isprintable():
        raise ValueError("should be one line")
    return value


def _time(value: str) -> str:
    if not value.replace("-", "", 1).replace(":", "", 2).isdecimal():
        raise ValueError("should be a time as Slurm writes it, such as 4:00:00 or 2-00:00:00")
    return value


def _lines(value: object) -> object:
    return "\n".join(value) if isinstance(value, list) and all(isinstance(line, str) for line in value) else value


Line = Annotated[str, AfterValidator(_one_line)]


class Site(Section):
    partition: Line | None = None
    account: Line | None = None
    time: Annotated[str, AfterValidator(_time)] | None = None
    constraint: Line | None = None
    memory: Line | None = None
    gpus_per_node: Whole = 0
    ranks_per_node: Count | None = None
    cpus_per_rank: Count | None = None
    sbatch: dict[Annotated[str, Field(pattern=r"^[a-z][a-z-]*$")], Line] = Field(default_factory=dict)
    interface: Line | None = None
    setup: Annotated[str, BeforeValidator(_lines)] = ""
    container: Line = ""
    python: Line | None = None
    warning_seconds: Annotated[int, Field(ge=30, le=65535)] = 180
    max_requeues: Whole = 50

    @classmethod
    def read(cls, path: Path | None) -> "Site":
        usual = USUAL_FILE.expanduser()
        if not (path or usual.exists()):
            return cls()
        settings = read_file(path or usual)
        for key, (value, origin) in settings.items():
            if key.startswith("sbatch."):
                settings[key] = (_FLAGS.get(str(value).lower(), value) if value is not None else "", origin)
        return validate(cls, settings, str(path or usual))

    @property
    def ranks(self) -> int:
        """On each node."""
        return self.ranks_per_node or self.gpus_per_node or 1

    def as_one_task_a_node(self) -> "Site":
        """With all the cores and GPUs of a node's ranks."""
        options = dict(self.sbatch)
        if each := options.get("gpus-per-task"):
            kind, colon, count = each.rpartition(":")
            options["gpus-per-task"] = f"{kind}{colon}{int(count) * self.ranks}" if count.isdecimal() else each
        cores = self.ranks * (self.cpus_per_rank or 1)
        return self.model_copy(update={"ranks_per_node": 1, "cpus_per_rank": cores, "sbatch": options})

    @property
    def interpreter(self) -> str:
        return self.python or ("python" if self.container else sys.executable)
