"""What each format version wrote still opens, with no corpus beside it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.conftest import column, contents, dkd
from tests.formats.write import MORE, RUNS

ARCHIVES = {
    f"{path.parent.name}-{path.name.removesuffix('.tar.xz')}": path
    for path in sorted(Path(__file__).parent.glob("*/*.tar.xz"))
    if path.name.removesuffix(".tar.xz") in RUNS
}
"""The archives that hold a cache and a run, under names such as `1-translation`."""


@pytest.fixture(autouse=True, params=ARCHIVES)
def _unpacked(request, tmp_path):
    shutil.unpack_archive(ARCHIVES[request.param], tmp_path, filter="data")


def without_reply(prediction):
    return {key: value for key, value in prediction.items() if key not in ("prompt", "reply", "ended", "reference")}


def test_the_cache_is_whole():
    assert dkd("inspect", "cache", "--verify", "--json").json["verified"]


def test_the_export_repeats_its_predictions_and_the_run_is_compared():
    scores = json.loads(Path("run/results.json").read_text())["scores"]
    assert dkd("evaluate", "run", "--out=again", "--json").json["scores"].keys() == scores.keys()
    # A released run kept no predictions of its teacher's, although its cache may have them.
    shutil.rmtree("again/predictions/teacher", ignore_errors=True)
    predictions = contents(Path("again/predictions"))
    expected = contents(Path("run/predictions"))
    if "perplexity" in scores["test"]:
        # A language model's predictions are sums of floats, whose last digit depends on the kernels.
        # The released ones had no replies.
        predictions = {name: [without_reply(row) for row in json.loads(text)] for name, text in predictions.items()}
        expected = {
            name: [pytest.approx(row, rel=2e-6, abs=5e-5) for row in json.loads(text)]
            for name, text in expected.items()
        }
    assert predictions == expected
    assert dkd("compare", "run", "--json").json["systems"][0]["scores"]["test"]


def test_the_checkpoint_resumes_as_it_did():
    dkd("train", "run/recipe.yaml", MORE, "--ranks=1").ok()
    assert column(Path("run"), "loss") == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-5)


@pytest.mark.parametrize(
    ("pattern", "command"),
    [
        ("cache/**/manifest.json", ["train", "run/recipe.yaml", MORE, "--ranks=1"]),
        ("run/run.json", ["train", "run/recipe.yaml", MORE, "--ranks=1"]),
        ("run/checkpoints/*/state.json", ["train", "run/recipe.yaml", MORE, "--ranks=1"]),
        ("run/model/dkd.json", ["evaluate", "run"]),
    ],
    ids=["cache", "run", "checkpoint", "export"],
)
def test_a_newer_version_is_refused_and_left_alone(pattern, command):
    for path in Path().glob(pattern):
        path.write_text('{"format_version": 99}')
    before = contents(Path("run"))
    dkd(*command).refused("has format version 99", "Upgrade dkd")
    assert contents(Path("run")) == before
