"""Reads the commands in the manual, as bash expands them."""

import re
import shlex
import subprocess
from pathlib import Path

from dkd.config.files import shipped_names
from dkd.sdk.registry import load_task
from dkd.sweeps.sweep import Sweep

DOCS = Path(__file__).parent.parent / "docs"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
TRAINING_COMMANDS = {"run", "train", "submit", "sweep", "launch/distill.py"}
ECHO_ONLY = 'PATH=/nowhere; source() { :; }; command_not_found_handle() { echo "${@@Q}"; }\n'
"""With this at its top, a script prints each command with its expanded arguments, and runs none."""


def code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    """Returns the words of each command in the text's blocks of shell code."""
    script = ECHO_ONLY + "".join(code_blocks(text, "sh"))
    output = subprocess.check_output(["bash", "-ec", script], text=True)
    return [shlex.split(line) for line in output.splitlines()]


def outputs_and_settings(page):
    """Yields the output folder and the settings of each shipped recipe or sweep that the page trains."""
    shipped = shipped_names("translation", "vqa", "lm", "sweeps")
    for words in commands(page.read_text()):
        name = next((word for word in words if word in shipped), None)
        if name is None or "--stage=teacher" in words or TRAINING_COMMANDS.isdisjoint(words):
            continue

        overrides = [word for word in words if re.match(r"[\w.]+=", word)]
        if name.startswith("sweeps/"):
            sweep = Sweep.load(name, overrides)
            yield sweep.plan.output, sweep.fixed_settings()
        else:
            recipe = load_task(name, overrides).recipe
            yield recipe.output, recipe.learning_settings()


def trained_tasks(page, heading):
    """Yields a list of tasks for each command under the heading that trains: one for a run, and several for a sweep."""
    text_from_heading = (DOCS / page).read_text().split(f"\n## {heading}\n")[1]
    section = text_from_heading.split("\n## ")[0]
    for _, command, name, *arguments in commands(section):
        overrides = [argument for argument in arguments if not argument.startswith("--")]
        if command == "run":
            yield [load_task(name, overrides)]
        elif command == "sweep":
            sweep = Sweep.load(name, overrides)
            yield [sweep.task(point) for point in sweep.space.grid({})]
