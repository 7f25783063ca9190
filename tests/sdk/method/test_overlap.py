"""A method's training examples are left out if a scored split has them too."""

import json
from pathlib import Path

import pytest

from dkd.cache.joined import check_cache
from dkd.runs.folder import RunFolder
from dkd.sdk.method.recipe import Data
from dkd.training.leakage import overlapping_rows
from tests.conftest import column, contents, dkd
from tests.formats.test_later_keys import unpack
from tests.formats.write import MORE, PLUGIN

AS_BY_DEFAULT = f"data.exclude_overlap={Data().exclude_overlap}"
"""The example's smoke recipe turns the key off."""


def scored_lines(project):
    return {*project.lines("val.csv")[1:], *project.lines("test.csv")[1:]}


def test_by_default_copies_of_scored_records_are_left_out_and_counted_with_no_new_cache(fresh):
    scored = scored_lines(fresh)
    copies = [index for index, line in enumerate(fresh.lines("train.csv")[1:]) if line in scored]
    assert copies
    fresh("cache").ok()
    cache = contents(fresh.cache)

    outcome = fresh("run", AS_BY_DEFAULT, "train.steps=1", "--json")
    assert outcome.json["overlapping_examples_left_out"] == len(copies)
    assert f"Left out {len(copies)} training examples" in outcome.err
    task = fresh.task(AS_BY_DEFAULT)
    assert overlapping_rows(task, check_cache(task)).tolist() == copies
    assert contents(fresh.cache) == cache

    assert fresh("run", AS_BY_DEFAULT, "train.steps=2", "--json").json["overlapping_examples_left_out"] == len(copies)
    fresh("run", "data.exclude_overlap=false", "train.steps=3").refused("data.exclude_overlap was True")


def test_a_method_declares_what_identifies_an_example(fresh, monkeypatch):
    def example_key(_, record):
        return None if record["label"] == "positive" else ["any negative text"]

    monkeypatch.setattr(type(fresh.task()), "example_key", example_key)
    fresh("cache").ok()
    task = fresh.task(AS_BY_DEFAULT)
    negatives = [index for index, line in enumerate(fresh.lines("train.csv")[1:]) if line.endswith("negative")]
    assert overlapping_rows(task, check_cache(task)).tolist() == negatives


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_run_of_an_earlier_release_resumes_on_the_batches_that_it_had(format_version):
    unpack("plugin")
    identity = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps(identity | {"format_version": format_version}))

    dkd("run", *PLUGIN, AS_BY_DEFAULT, MORE, "--ranks=1").ok()
    assert column(Path("run"), "loss") == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-5)
    assert not RunFolder(Path("run")).leaves_out_overlap()
