"""Describes the recipes, sweeps and launcher files that ship with dkd, for `dkd recipes list`.

Each file describes itself in the comments at its top, so that no setting and no fingerprint depends on this. The first
line says what the file is for, and a line `# group: NAME` names one of `GROUPS`.
"""

import re
from dataclasses import dataclass

from dkd.config.files import SHIPPED_FOLDER, shipped_names

GROUPS = {
    "start": "Start from one of these",
    "results": "These reproduce a table of the manual or of a paper",
    "variant": "These adapt a recipe to 8 GPUs, or search its weights",
    "smoke": "These try dkd out in minutes",
    "launcher": "These configure `accelerate launch --config_file`",
}
"""The heading of each group, in the order in which the groups are listed."""

STAND_IN_RECIPE = "translation/smoke"
"""A recipe that needs no download, for a check that wants some recipe and was given none."""


@dataclass(frozen=True)
class ShippedFile:
    name: str
    """The name by which commands take the file, such as `sweeps/smoke`."""
    purpose: str
    """One line that says what the file is for."""
    group: str
    """A key of `GROUPS`."""


def shipped_files() -> list[ShippedFile]:
    """Returns every shipped file, sorted by name."""
    folders = [folder.name for folder in SHIPPED_FOLDER.iterdir()]
    files = []
    for name in shipped_names(*folders):
        text = (SHIPPED_FOLDER / f"{name}.yaml").read_text("utf-8")
        purpose = text.partition("\n")[0].removeprefix("# ")
        declaration = re.search(r"^# group: (\w+)$", text, re.MULTILINE)
        # A file that declares no group is listed as a variant.
        files.append(ShippedFile(name, purpose, declaration[1] if declaration else "variant"))
    return files
