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

CLIP = "sentence-transformers/clip-ViT-B-32-multilingual-v1"


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)

    def ok(self):
        assert self.code == 0, self.err
        return self

    def refused(self, *phrases):
        assert self.code == 2, self.err
        assert "Traceback" not in self.err
        assert self.out == ""
        for phrase in phrases:
            assert str(phrase) in self.err
        return self


def dkd(*arguments, stdin=b""):
    out, err = io.StringIO(), io.StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(err),
        mock.patch.dict(os.environ),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        pytest.raises(SystemExit) as exit,
    ):
        main([str(argument) for argument in arguments])
    return Outcome(exit.value.code, out.getvalue(), err.getvalue())


@dataclass
class Project:
    """The smoke recipe, with its corpus, cache and run in a folder of their own."""

    root: Path
    recipe = "translation/smoke"

    def __post_init__(self):
        self.data, self.cache, self.output = (self.root / name for name in ("data", "cache", "run"))

    @property
    def taught(self):
        """The column of the teacher's outputs for the source side."""
        return self.cache / "source_embeddings"

    @property
    def assets(self):
        return {"pairs": self.cache / "pairs/assets"}

    def arguments(self, *overrides):
        paths = [f"data.root={self.data}", f"cache.dir={self.cache}", f"output={self.output}"]
        return [self.recipe, *paths, "tracking.uri=none", *overrides]

    def __call__(self, command, *overrides):
        return dkd(command, *self.arguments(*overrides), *["--ranks=1"] * (command != "fetch"))

    def task(self, *overrides):
        name, *overrides = self.arguments(*overrides)
        return load_task(name, overrides)

    def lines(self, name):
        return (self.data / name).read_text().removesuffix("\n").split("\n")

    def write(self, name, lines):
        (self.data / name).write_text("".join(f"{line}\n" for line in lines))


def run_on(corpus, project):
    """The project, once it has run on a task's generated sample."""
    corpus.write(project.data)
    project("run").ok()
    return project


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def column(run, key):
    return [row[key] for row in metrics(run)]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def saved_weights(run, step=None):
    """Whole, with the frozen ones and the buffers. By default, of the last checkpoint."""
    checkpoints = RunFolder(run).checkpoints
    stored = checkpoints.tensors(step or checkpoints.steps()[-1])
    return {name: stored.whole(name) for name in stored.shapes if not name.startswith("exp_avg")}


def flip_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0xFF
    path.write_bytes(data)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """dkd collects garbage between its stages. That would look through all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))


@pytest.fixture(autouse=True)
def _one_thread():
    """Runs are compared to the bit, and a stock CTranslate2 model in an earlier test changes torch's thread count."""
    torch.set_num_threads(1)


@pytest.fixture
def fresh(tmp_path):
    """A corpus, and nothing else yet."""
    project = Project(tmp_path / "a $project's folder")
    sample.write(project.data)
    return project


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A cache and a finished run, which no test may change."""
    return run_on(sample, Project(tmp_path_factory.mktemp("finished")))


@pytest.fixture(scope="session")
def taught_by_a_student(finished):
    """Overrides with every column and term of a teacher that translates, which is the finished run's export."""
    return [
        *(f"teacher.translator={finished.output}", "teacher.beam=1", "teacher.top_k=3", "teacher.tail_samples=2"),
        *("data.max_pairs=200", "data.monolingual=train", "data.back_translate=train", "data.real_weight=1.5"),
        *("loss.kd=1", "train.real_only=0.25", "decode.beam=1"),
    ]


@pytest.fixture
def cached(fresh, finished):
    shutil.copytree(finished.cache, fresh.cache)
    return fresh


@pytest.fixture
def trained(cached, finished):
    shutil.copytree(finished.output, cached.output)
    return cached


@pytest.fixture(scope="session")
def real_teacher():
    for name in (CLIP, "google-bert/bert-base-multilingual-cased"):
        try:
            hub.locate(name)
        except hub.NotDownloaded:
            pytest.skip(f"{name} is not downloaded: `dkd fetch translation/demo` gets it")
    return CLIP


def downloaded(locate, name):
    try:
        return locate(name)
    except hub.NotDownloaded:
        how = "dkd fetch vqa/smoke data.languages=en,en-fr translate.model=google-t5/t5-small"
        pytest.skip(f"{name} is not downloaded: `{how}` gets it")


@pytest.fixture(scope="session")
def t5():
    return downloaded(hub.locate, "google-t5/t5-small")


def installed_apart(name):
    """The folder of a package that `make venv` keeps off dkd's own path."""
    folder = Path(sys.prefix, "others", name)
    if not folder.is_dir():
        pytest.skip(f"{name} is not in {folder.parent}: `make venv` puts it there")
    return folder
