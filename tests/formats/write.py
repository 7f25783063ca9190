"""Packs tiny caches, runs and a sweep, as this version writes them: python -m tests.formats.write FOLDER [NAME]...

Write a new folder for each new format version. An archive that exists never changes. `plugin` needs
examples/classify to be installed.
"""

import json
import shutil
import sys
import tarfile
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from dkd.tasks.translation.data import picture_sample
from tests.conftest import column, dkd
from tests.launching import DKD, ROOT, launch

STEPS, MORE = 4, "train.steps=6"
COMMON = ["tracking.uri=none", f"train.steps={STEPS}"]
TINY = {
    "translation": ["student.width=8", "student.feed_forward=8", "cache.store=matrices", "data.max_tokens=24"],
    "vqa": ["teacher.seeded.width=8", "teacher.seeded.feed_forward=8"],
    "lm": ["teacher.model=./corpus/lm/teacher", "student.layers=0", "data.max_examples=32", "data.max_scored=4"],
    "retrieval": ["student.width=8", "student.feed_forward=8", "data.max_tokens=24", "train.log_every=1"],
}
# These three leave cache.dir unset, so that the names of their folders are pinned too.
PLUGIN = [ROOT / "examples/classify/smoke.yaml", *COMMON, "output=run"]
TEACHER = ["vqa/smoke", *COMMON, *TINY["vqa"], "output=run", "teacher.fine_tune=true", "teacher.train.steps=3"]
SWEEP = ["sweeps/smoke", *COMMON, *TINY["translation"], "output=sweep", "trials=2", "asha.after=null"]


def anonymous(member):
    return member.replace(mtime=0, uname="", gname="", uid=0, gid=0, deep=False)


def run_and_resume(*arguments):
    """`expected.json` has the losses of the resume."""
    dkd("run", *arguments, "--ranks=1").ok()
    shutil.copytree("run", "resumed")
    dkd("train", "run/recipe.yaml", "output=resumed", MORE, "--ranks=1").ok()
    Path("expected.json").write_text(json.dumps(column(Path("resumed"), "loss")))
    return ["run", "expected.json"]


def write_task(task):
    dkd("data", "sample", "corpus").ok()
    places = [f"data.root=corpus/{task}", "cache.dir=cache", "output=run"]
    start = ["corpus/lm/teacher"] if task == "lm" else []  # The student is made from it.
    return ["cache", *start, *run_and_resume(f"{task}/smoke", *places, *COMMON, *TINY[task])]


def write_retrieval():
    with mock.patch.object(picture_sample, "SIZES", {"train": 12, "val": 3, "test": 3}):
        picture_sample.write(Path("corpus"))
    places = ["data.root=corpus", "cache.dir=cache", "output=run"]
    return ["cache", *run_and_resume("translation/retrieval-smoke", *places, *COMMON, *TINY["retrieval"])]


def write_plugin():
    launch([sys.executable, ROOT / "examples/classify/make_smoke.py"]).ok()
    return ["data", "caches", *run_and_resume(*PLUGIN)]


def write_teacher():
    return ["caches", *run_and_resume(*TEACHER)]


def write_sweep():
    launch([*DKD, "sweep", *SWEEP]).ok()
    shutil.rmtree("sweep/analysis")
    return ["caches", "sweep"]


WRITERS = {task: partial(write_task, task) for task in TINY}
WRITERS |= {"retrieval": write_retrieval, "plugin": write_plugin, "teacher": write_teacher, "sweep": write_sweep}


def pack(names, archive):
    """Paths become relative, so that the archive can be unpacked anywhere."""
    for path in Path().rglob("*"):
        if path.suffix in (".yaml", ".log", ".md") or path.name in ("results.json", "run.json"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "x:xz") as tar:
        for name in names:
            tar.add(name, filter=anonymous)


if __name__ == "__main__":
    (folder := Path(sys.argv[1]).resolve()).mkdir(exist_ok=True)
    for name in sys.argv[2:] or WRITERS:
        with TemporaryDirectory() as scratch, chdir(scratch):
            pack(WRITERS[name](), folder / f"{name}.tar.xz")
