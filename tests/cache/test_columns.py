"""A column is built when a run first needs it, and no teacher repeats its work."""

import json
import re
import shutil
from pathlib import Path

import pytest
import webdataset

from dkd.tasks.translation.teachers.outputs import TextTeacher
from dkd.tasks.vqa.teachers.asking import TeacherPreprocessor
from tests.conftest import column, contents, dkd
from tests.formats.test_later_keys import unpack


def column_names(project):
    return {path.name for path in project.cache.iterdir() if path.is_dir()}


def test_a_side_is_cached_when_a_student_first_reads_it(fresh, finished):
    fresh("run", "loss.nst=0", "train.steps=1", "output=baseline").ok()
    assert column_names(fresh) == {"pairs", "records.val", "records.test"}
    fresh("run", "student.bidirectional=false", "train.steps=1").ok()
    assert column_names(fresh) == {"pairs", "records.val", "records.test", "source_embeddings"}
    fresh("train", "output=both").refused("target_embeddings", "dkd cache")
    assert fresh("cache").ok().err.count("Writing") == 1
    assert contents(fresh.cache) == contents(finished.cache)
    assert "nothing to do" in fresh("run", "student.bidirectional=false", "train.steps=1").ok().err


def test_stock_webdataset_joins_the_columns_by_key_where_pairs_were_left_out(fresh):
    fresh.write("train.en", ["", *fresh.lines("train.en")[1:]])
    fresh("cache").ok()
    shards = (str(fresh.cache / name / "train-000000.tar") for name in ("pairs", "source_embeddings"))
    pairs, outputs = (list(webdataset.WebDataset(shard, shardshuffle=False).decode()) for shard in shards)
    expected_keys = [f"{index:010d}" for index in range(1, 128)]
    assert [sample["__key__"] for sample in pairs] == expected_keys
    assert [sample["__key__"] for sample in outputs] == expected_keys
    for pair, output in zip(pairs, outputs, strict=True):
        aligned = len(pair["json"]["source_ids"]) - len(output["json"]["source_unaligned"])
        assert len(output["source_embeddings.npy"]) == aligned


def test_a_translators_test_set_is_edited_and_another_added(cached, monkeypatch):
    monkeypatch.delattr(TextTeacher, "compute")
    for language in ("en", "de"):
        cached.write(f"news.{language}", cached.lines(f"test.{language}")[:5])
        cached.write(f"test.{language}", cached.lines(f"test.{language}")[:9])
    cached("train").refused("is stale", "the content of test.de has changed", "dkd cache")
    cached("run", "data.test=test,news", "train.steps=1").ok()
    lines = [len((cached.output / f"predictions/{name}.de.txt").read_text().splitlines()) for name in ("test", "news")]
    assert lines == [9, 5]


def test_a_released_cache_takes_another_test_set(monkeypatch):
    unpack("translation")
    monkeypatch.delattr(TextTeacher, "compute")
    dkd("data", "sample", "corpus").ok()
    before = contents(Path("cache"))
    for path in Path("corpus/translation").glob("test.*"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:4]))
    dkd("run", "run/recipe.yaml", "output=new", "--ranks=1").ok()
    assert len(Path("new/predictions/test.de.txt").read_text().splitlines()) == 4
    assert before.items() < contents(Path("cache")).items()
    assert dkd("inspect", "cache", "--verify", "--json").json["parts"].keys() == {"", "records.test"}


@pytest.mark.parametrize("name", ["test", "other"], ids=["edited", "another file"])
@pytest.mark.parametrize("fine_tune", [False, True])
def test_a_vqa_teacher_is_only_scored_on_a_new_test_set(monkeypatch, name, fine_tune):
    dkd("data", "sample", "corpus").ok()
    keys = ["vqa/smoke", "data.root=corpus/vqa", "tracking.uri=none", "train.steps=2", "--ranks=1"]
    keys += [f"teacher.fine_tune={fine_tune}", "teacher.train.steps=3"]
    dkd("run", *keys, "output=first").ok()
    for path in list(Path("corpus/vqa").glob("test.*")):
        lines = path.read_text().splitlines(keepends=True)
        path.with_name(path.name.replace("test", name)).write_text("".join(lines[:8]))

    teacher_inputs = []
    compute = TeacherPreprocessor.compute

    def note_inputs_and_compute(preprocessor, inputs, counts):
        teacher_inputs.extend(inputs)
        return compute(preprocessor, inputs, counts)

    monkeypatch.setattr(TeacherPreprocessor, "compute", note_inputs_and_compute)
    test = [f"data.test={name}.en.jsonl", f"data.test_translations={name}.{{language}}.jsonl"]
    stderr = dkd("run", *keys, *test, "output=second").ok().err
    # The new test set is a part of the first. Only its control, which pairs questions with wrong images, is new.
    assert {teacher_input.has_wrong_image for teacher_input in teacher_inputs} == {True}
    assert (len(re.findall(r"train: \d+ steps", stderr)), "is not trained again" in stderr) == (1, fine_tune)
    assert column(Path("second"), "loss") == column(Path("first"), "loss")
    assert json.loads(Path("second/results.json").read_text())["scores"]["test"]["by_language"]["en"]["questions"] == 8
    shutil.rmtree(min(Path("caches").iterdir(), key=lambda path: path.stat().st_mtime))
    assert "Writing" not in dkd("cache", "second/recipe.yaml", "--ranks=1").ok().err


def test_a_vqa_teacher_runs_again_where_the_new_test_set_takes_training_images(monkeypatch):
    dkd("data", "sample", "corpus").ok()
    keys = [
        "vqa/smoke",
        "data.root=corpus/vqa",
        "data.languages=en",
        "data.zero_shot=[]",
        "tracking.uri=none",
        "--ranks=1",
    ]
    keys += ["teacher.fine_tune=true", "teacher.train.steps=3"]
    dkd("cache", *keys).ok()
    Path("corpus/vqa/test.en.jsonl").write_text(Path("corpus/vqa/train.en.jsonl").read_text().partition("\n")[0])
    assert "train: 3 steps" in dkd("cache", *keys).ok().err
