"""The commands in the manual, as bash expands them."""

import re
import shlex
import subprocess
from pathlib import Path

from dkd.config.files import shipped_names
from dkd.sdk.registry import load_task
from dkd.sweeps.sweep import Sweep

DOCS = Path(__file__).parent.parent / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
DISTILL = "launch/distill.py"
ECHO_ONLY = 'PATH=/nowhere; source() { :; }; command_not_found_handle() { echo "${@@Q}"; }\n'


def commands(text):
    script = "".join([ECHO_ONLY, *re.findall(r"```sh\n(.*?)```", text, re.DOTALL)])
    return [shlex.split(line) for line in subprocess.check_output(["bash", "-ec", script], text=True).splitlines()]


def writers(page):
    """The folder and the settings of each shipped recipe or sweep that the page trains."""
    shipped = shipped_names("translation", "vqa", "lm", "sweeps")
    for words in commands(page.read_text()):
        name = next((word for word in words if word in shipped), None)
        if name and "--stage=teacher" not in words and {"run", "train", "submit", "sweep", DISTILL} & set(words):
            overrides = [word for word in words if re.match(r"[\w.]+=", word)]
            if name.startswith("sweeps/"):
                sweep = Sweep.load(name, overrides)
                yield sweep.plan.output, sweep.method()
            else:
                recipe = load_task(name, overrides).recipe
                yield recipe.output, recipe.method()


def trained(page, section):
    """The tasks of each command there that trains."""
    text = (DOCS / page).read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    for _, command, name, *arguments in commands(text):
        overrides = [one for one in arguments if not one.startswith("--")]
        if command == "run":
            yield [load_task(name, overrides)]
        elif command == "sweep":
            sweep = Sweep.load(name, overrides)
            yield [sweep.task(point) for point in sweep.space.grid({})]
