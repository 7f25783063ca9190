"""Packs a tiny cache and run of each task, as this version writes them: python -m tests.formats.write FOLDER

Write a new folder for each new format version. An earlier one never changes.
"""

import json
import shutil
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.conftest import column, dkd

STEPS, MORE = 4, "train.steps=6"
TINY = {
    "translation": ["student.width=8", "student.feed_forward=8", "cache.store=matrices", "data.max_tokens=24"],
    "vqa": ["teacher.seeded.width=8", "teacher.seeded.feed_forward=8"],
}


def anonymous(member):
    return member.replace(mtime=0, uname="", gname="", uid=0, gid=0, deep=False)


def write(task, archive):
    """`expected.json` has the losses of a resume."""
    dkd("data", "sample", "corpus").ok()
    places = [f"data.root=corpus/{task}", "cache.dir=cache", "output=run", "tracking.uri=none"]
    dkd("run", f"{task}/smoke", *places, *TINY[task], f"train.steps={STEPS}", "--ranks=1").ok()
    shutil.copytree("run", "resumed")
    dkd("train", "run/recipe.yaml", "output=resumed", MORE, "--ranks=1").ok()
    Path("expected.json").write_text(json.dumps(column(Path("resumed"), "loss")))
    for path in (Path("run/recipe.yaml"), Path("run/train.log")):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "x:xz") as tar:
        for name in ("cache", "run", "expected.json"):
            tar.add(name, filter=anonymous)


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir()
    for task in TINY:
        with TemporaryDirectory() as scratch, chdir(scratch):
            write(task, folder / f"{task}.tar.xz")
