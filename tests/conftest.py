"""Most tests run dkd's command line inside this process. `tests/launching.py` has the real launches."""

import gc
import io
import json
import os
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

from dkd.cli.app import main
from dkd.runs.folder import RunFolder
from dkd.sdk.models import hub
from dkd.sdk.registry import load_task
from dkd.tasks.translation.data import sample

torch.set_num_threads(1)  # Tests run side by side, and then more threads only wait for each other.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["DKD_VERBOSE"] = "1"  # The log's details say which shards a command wrote, and many tests go by them.

CLIP = "sentence-transformers/clip-ViT-B-32-multilingual-v1"


@dataclass
class Outcome:
    """The exit code and the output of a command."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        """The result of a command that had `--json`, and that must have succeeded."""
        assert self.code == 0, self.err
        return json.loads(self.out)

    def ok(self):
        """Checks that the command succeeded."""
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases):
        """Checks that the command ended in a user's error with all of these phrases, and printed no result."""
        assert self.code == 2, self.err
        assert "Traceback" not in self.err
        assert self.out == ""
        for phrase in phrases:
            assert str(phrase) in self.err
        return self


def dkd(*arguments, stdin=b""):
    """Runs a command of dkd's in this process, and undoes its changes to the environment."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    with (
        redirect_stdout(stdout),
        redirect_stderr(stderr),
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        pytest.raises(SystemExit) as exit_info,
    ):
        main([str(argument) for argument in arguments])
    return Outcome(exit_info.value.code, stdout.getvalue(), stderr.getvalue())


@dataclass
class Project:
    """The smoke recipe, with its corpus, cache and run in a folder of their own."""

    root: Path
    recipe = "translation/smoke"

    def __post_init__(self):
        self.data = self.root / "data"
        self.cache = self.root / "cache"
        self.output = self.root / "run"

    @property
    def teacher_column(self):
        """The folder of the column that has the teacher's outputs for the source side."""
        return self.cache / "source_embeddings"

    @property
    def assets(self):
        """The folders that a student is built from, by column."""
        return {"pairs": self.cache / "pairs/assets"}

    def arguments(self, *overrides):
        """Returns the recipe's name, the overrides that keep it in this project's folder, and those given."""
        paths = [f"data.root={self.data}", f"cache.dir={self.cache}", f"output={self.output}"]
        return [self.recipe, *paths, "tracking.uri=none", *overrides]

    def __call__(self, command, *overrides):
        """Runs `dkd COMMAND` on the project's recipe, on one rank."""
        options = [] if command == "fetch" else ["--ranks=1"]
        return dkd(command, *self.arguments(*overrides), *options)

    def task(self, *overrides):
        """Loads the project's task."""
        recipe, *all_overrides = self.arguments(*overrides)
        return load_task(recipe, all_overrides)

    def lines(self, name):
        """Returns the lines of a file of the corpus. Only a line feed ends one."""
        return (self.data / name).read_text().removesuffix("\n").split("\n")

    def write(self, name, lines):
        """Writes a file into the corpus."""
        (self.data / name).write_text("".join(f"{line}\n" for line in lines))


def run_on(corpus, project):
    """Writes a task's sample corpus into the project, runs its recipe, and returns the project."""
    corpus.write(project.data)
    project("run").ok()
    return project


def metrics(run):
    """Returns the rows of a run's `metrics.jsonl`."""
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def column(run, key):
    """Returns one metric's value in each row of a run's `metrics.jsonl`."""
    return [row[key] for row in metrics(run)]


def contents(folder):
    """Returns the bytes of each file in the folder but its locks and notes, by relative path.

    If the folder is an export, its model card is left out too, since that has measured speeds.
    """
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith((".lock", ".dkd-"))]
    if (folder / "dkd.json").exists():
        files = [path for path in files if path != folder / "README.md"]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def untimed_results(run):
    """Returns a run's `results.json` without its name, its speeds, and the sentences that follow from those."""
    results = json.loads((run / "results.json").read_text())
    results["verdict"] |= {"summary": None, "cautions": None}
    for row in results["verdict"]["rows"]:
        row |= {"name": None, "examples_per_second": None}
    return results


def saved_weights(run, step=None):
    """Returns a checkpoint's whole weights, with the frozen ones and the buffers. By default it reads the last."""
    checkpoints = RunFolder(run).checkpoints
    tensors = checkpoints.tensors(step or checkpoints.steps()[-1])
    return {name: tensors.whole(name) for name in tensors.shapes if not name.startswith("exp_avg")}


def flip_byte(path, offset):
    """Damages a file by inverting the byte at this offset."""
    data = bytearray(path.read_bytes())
    data[offset] ^= 0xFF
    path.write_bytes(data)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Freezes the heap, or dkd's collections between stages would go through all that earlier tests imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """Gives each test a working directory and a user's cache folder of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))


@pytest.fixture(autouse=True)
def _one_thread():
    """Resets torch's thread count, which a stock CTranslate2 model changes, since runs are compared to the bit."""
    torch.set_num_threads(1)


@pytest.fixture
def fresh(tmp_path):
    """Returns a project that has the sample corpus, and nothing else yet. Its path needs quoting in a shell."""
    project = Project(tmp_path / "a $project's folder")
    sample.write(project.data)
    return project


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """Returns a project with a cache and a finished run, which no test may change."""
    return run_on(sample, Project(tmp_path_factory.mktemp("finished")))


@pytest.fixture(scope="session")
def student_as_teacher_overrides(finished):
    """Returns overrides that make the finished run's export a translating teacher, with all its columns and terms."""
    return [
        f"teacher.translator={finished.output}",
        "teacher.beam=1",
        "teacher.top_k=3",
        "teacher.tail_samples=2",
        "data.max_pairs=200",
        "data.monolingual=train",
        "data.back_translate=train",
        "data.real_weight=1.5",
        "loss.kd=1",
        "train.real_only=0.25",
        "decode.beam=1",
    ]


@pytest.fixture
def cached(fresh, finished):
    """Returns a project that has a copy of the finished cache, and no run."""
    shutil.copytree(finished.cache, fresh.cache)
    return fresh


@pytest.fixture
def trained(cached, finished):
    """Returns a project that has copies of the finished cache and the finished run."""
    shutil.copytree(finished.output, cached.output)
    return cached


@pytest.fixture(scope="session")
def real_teacher():
    """Returns the name of the paper's teacher, and skips the test unless that is downloaded."""
    for name in (CLIP, "google-bert/bert-base-multilingual-cased"):
        try:
            hub.locate(name)
        except hub.NotDownloaded:
            pytest.skip(f"{name} is not downloaded: `dkd fetch translation/demo` gets it")
    return CLIP


def downloaded(locate, name):
    """Returns `locate(name)`, and skips the test if that model is not downloaded."""
    try:
        return locate(name)
    except hub.NotDownloaded:
        command = "dkd fetch vqa/smoke data.languages=en,en-fr translate.model=google-t5/t5-small"
        pytest.skip(f"{name} is not downloaded: `{command}` gets it")


@pytest.fixture(scope="session")
def t5():
    """Returns the folder of T5-small, which translates into German, French and Romanian."""
    return downloaded(hub.locate, "google-t5/t5-small")


def installed_apart(name):
    """Returns the folder of a package that `make venv` keeps off dkd's path, and skips the test if it is missing."""
    folder = Path(sys.prefix, "others", name)
    if not folder.is_dir():
        pytest.skip(f"{name} is not in {folder.parent}: `make venv` puts it there")
    return folder
