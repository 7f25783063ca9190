"""The commands in the manual, as bash expands them."""

import re
import shlex
import subprocess
from pathlib import Path

from dkd.cluster.sweeps.sweep import Sweep
from dkd.recipe_files import load_task

DOCS = Path(__file__).parent.parent / "docs"


def trained(page, section):
    """The tasks of each command there that trains."""
    text = (DOCS / page).read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    script = "".join(['dkd() { echo "${@@Q}"; }; python() { :; }\n', *re.findall(r"```sh\n(.*?)```", text, re.DOTALL)])
    for line in subprocess.check_output(["bash", "-ec", script], text=True).splitlines():
        command, name, *arguments = shlex.split(line)
        overrides = [one for one in arguments if not one.startswith("--")]
        if command == "run":
            yield [load_task(name, overrides)]
        elif command == "sweep":
            sweep = Sweep.load(name, overrides)
            yield [sweep.task(point) for point in sweep.space.grid({})]
