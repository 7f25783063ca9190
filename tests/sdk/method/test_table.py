"""The table that ends a run, from the classifier example."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest
import torch
import transformers
from safetensors.torch import load_file

from dkd import api
from dkd.runs.folder import RunFolder
from dkd.runs.verdict import Verdict
from dkd.training import final_scores, teacher_timings
from tests.conftest import contents, dkd, flip_byte, metrics
from tests.sdk.method.test_example import rows

ONE_STEP = "train.steps=1"


@pytest.fixture
def method(fresh):
    return type(fresh.task())


@pytest.fixture
def asked(method, monkeypatch):
    """Returns the list to which each text that the teacher is asked to predict will be added."""
    texts = []
    usual = method.teacher_predictions

    def teacher_predictions(self, teacher, records):
        texts.extend(record["text"] for record in records)
        return usual(self, teacher, records)

    monkeypatch.setattr(method, "teacher_predictions", teacher_predictions)
    return texts


def stock_labels(folder, examples):
    pipeline = transformers.pipeline("text-classification", str(folder))
    names = {"LABEL_0": "negative", "LABEL_1": "positive"}
    return [names.get(item["label"], item["label"]) for item in pipeline([row["text"] for row in examples])]


def count_right(labels, examples):
    return sum(label == row["label"] for label, row in zip(labels, examples, strict=True))


def predictions_column(project):
    (folder,) = project.cache.glob("predictions-*")
    return folder


def test_each_row_has_the_scores_and_size_that_stock_transformers_gives(finished):
    results = RunFolder(finished.output).results()
    verdict = Verdict.of(results)
    examples = rows(finished, "test")
    folders = [finished.data / "teacher", finished.data / "student", finished.output / "model"]
    assert [row.role for row in verdict.rows] == ["teacher", "initial", "student"]
    assert [row.name for row in verdict.rows] == ["teacher", "student", "run"]

    for row, folder in zip(verdict.rows, folders, strict=True):
        right = count_right(stock_labels(folder, examples), examples)
        score = row.scores["accuracy"]
        assert (score.correct, score.value, row.examples) == (right, pytest.approx(2 * right), 50)
        assert score.low < score.high and score.low <= score.value <= score.high
        assert row.parameters == sum(weight.numel() for weight in load_file(folder / "model.safetensors").values())
        assert row.bytes == (folder / "model.safetensors").stat().st_size
        assert row.examples_per_second > 0
        assert (row.runtime, row.note) == ("PyTorch fp32", None)

    for split in ("val", "test"):
        labels = stock_labels(folders[0], rows(finished, split))
        assert json.loads((finished.output / f"predictions/teacher/{split}.json").read_text()) == labels
        right = count_right(labels, rows(finished, split))
        assert results["teacher_scores"][split] == {"accuracy": pytest.approx(2 * right)}
    assert verdict.summary.startswith("accuracy 50 of 50 against the teacher's ")
    assert any("only 50 examples" in caution for caution in verdict.cautions)


def test_a_large_split_is_sampled_and_an_edit_costs_only_its_new_rows(fresh, asked):
    texts = [f"film {number} so {'fine' if number % 2 else 'dull'}" for number in range(300)]
    fresh.write("test.csv", ["text,label", *(f"{text},positive" for text in texts)])
    results = fresh("run", ONE_STEP, "cache.teacher_records=120", "--json").json
    sampled = RunFolder(fresh.output).teacher_rows("test")
    assert len(sampled) == 120 and sampled != list(range(120))
    assert set(asked) & set(texts) == {texts[row] for row in sampled}

    predictions = json.loads((fresh.output / "predictions/test.json").read_text())
    verdict = Verdict.of(results)
    assert len(predictions) == 300
    assert [row.examples for row in verdict.rows] == [120] * 3
    assert verdict.row("student").scores["accuracy"].correct == [predictions[row] for row in sampled].count("positive")
    assert any("120 of the 300 examples" in caution for caution in verdict.cautions)

    asked.clear()
    new_texts = [f"new film {number}" for number in range(10)]
    fresh.write("test.csv", ["text,label", *(f"{text},positive" for text in reversed(texts + new_texts))])
    edited = fresh("run", ONE_STEP, "cache.teacher_records=120", "output=edited", "--json").json
    assert asked and set(asked) <= set(new_texts) and len(asked) == len(set(asked))
    assert Verdict.of(edited).row("teacher").examples_per_second == verdict.row("teacher").examples_per_second


def test_training_never_loads_the_teacher_and_says_how_to_get_its_row(cached, finished, method, monkeypatch):
    shutil.rmtree(predictions_column(cached))
    jobs = dkd("submit", *cached.arguments("output=queued"), "--dry-run", "--json").json["jobs"]
    assert [job["stage"] for job in jobs] == ["cache", "train"]

    with monkeypatch.context() as patch:
        patch.setattr(method, "teacher", lambda _: pytest.fail("The teacher was loaded."))
        cached("train", ONE_STEP).ok()
        results = cached("run", "train.steps=2", "--json").json  # Nor does a run that is resumed.
    assert results["teacher_scores"] is None
    assert "`dkd cache RECIPE` adds them" in Verdict.of(results).row("teacher").note
    assert results["cache_fingerprint"] == RunFolder(finished.output).results()["cache_fingerprint"]

    cached("cache").ok()
    assert contents(cached.cache) == contents(finished.cache)
    evaluation = dkd("evaluate", cached.output, "--json").json
    assert evaluation["teacher_scores"] == RunFolder(finished.output).results()["teacher_scores"]
    assert Verdict.of(evaluation).row("teacher").examples_per_second


def test_a_remote_cache_gives_the_row_on_a_machine_without_the_teacher_or_the_corpus(cached, finished):
    expected = Verdict.of(RunFolder(finished.output).results()).row("teacher")
    url = f"memory://{cached.root.parent.name}/cache"
    fsspec.filesystem("memory").put(str(cached.cache), url, recursive=True)
    shutil.rmtree(cached.data / "teacher")
    for path in cached.data.glob("*.csv"):
        path.unlink()
    results = cached("train", ONE_STEP, f"cache.dir={url}", "cache.stage=stage", "--json").json
    assert Verdict.of(results).row("teacher") == expected


def test_damaged_predictions_cost_a_run_nothing_and_are_repaired(cached, finished):
    flip_byte(predictions_column(cached) / "test-000000.tar", 520)
    results = cached("train", ONE_STEP, "--json").json
    assert "cannot be read" in Verdict.of(results).row("teacher").note
    dkd("inspect", cached.cache, "--verify").refused(predictions_column(cached).name)

    cached("cache").ok()
    assert contents(cached.cache) == contents(finished.cache)
    assert dkd("remove", cached.cache, "--json").json["kept"] == []
    assert not cached.cache.exists()


def test_a_teacher_that_fails_or_has_no_hook_leaves_a_usable_cache(cached, method, monkeypatch):
    shutil.rmtree(predictions_column(cached))
    monkeypatch.setattr(method, "teacher_predictions", lambda *_: ["positive"])
    assert "one prediction for each record" in cached("cache").ok().err
    assert dkd("inspect", cached.cache, "--json").json["caches"][0]["state"] == "finished"

    monkeypatch.setattr(method, "teacher_predictions", api.Method.teacher_predictions)
    teacher = Verdict.of(cached("run", ONE_STEP, "--json").json).row("teacher")
    assert teacher.scores == {} and "has no `teacher_predictions`" in teacher.note


def test_a_student_is_timed_as_its_teacher_was_and_never_against_another_machine(cached, monkeypatch):
    (note,) = cached.cache.glob(".dkd-speed-*")
    stored = teacher_timings.TeacherTimings.read(note)
    stored.timings[0].threads = 2
    stored.write(note)
    monkeypatch.setattr(teacher_timings, "usable_cores", lambda: 2)
    conditions = []
    usual = final_scores.measure_speed

    def measure_speed(predictor, batches, *arguments, **options):
        conditions.append((torch.get_num_threads(), sum(map(len, batches))))
        return usual(predictor, batches, *arguments, **options)

    monkeypatch.setattr(final_scores, "measure_speed", measure_speed)
    verdict = Verdict.of(cached("train", ONE_STEP, "--json").json)
    assert conditions == [(2, len(stored.timings[0].input_digests))] * 2
    assert "2 threads" in verdict.device and torch.get_num_threads() == 1

    stored.timings[0].hardware = "another processor"
    stored.write(note)
    verdict = Verdict.of(dkd("evaluate", cached.output, "--json").json)
    teacher = verdict.row("teacher")
    assert teacher.examples_per_second is None and "not timed on this kind of machine" in teacher.note
    assert teacher.parameters and teacher.scores and "fast" not in verdict.summary


def test_a_run_that_starts_from_another_scores_that_checkpoint_after_a_resume(trained):
    start = [f"train.start_from={trained.output}", "output=second"]
    trained("train", *start, ONE_STEP).ok()
    initial = Verdict.of(trained("train", *start, "train.steps=2", "--json").json).row("initial")
    assert initial.scores == Verdict.of(RunFolder(trained.output).results()).row("student").scores

    shutil.rmtree(trained.output)
    initial = Verdict.of(trained("train", *start, "train.steps=3", "--json").json).row("initial")
    assert initial.scores == {} and "could not be loaded again" in initial.note


def test_with_no_gold_answers_validation_and_the_table_are_against_the_teacher(fresh, method, monkeypatch):
    def with_answer(_, record, prediction):
        return None if record["answer"] else record | {"answer": prediction}

    monkeypatch.setattr(method, "record", lambda _, row: {"text": row["text"], "label": "positive", "answer": None})
    monkeypatch.setattr(method, "with_answer", with_answer)
    monkeypatch.setattr(method, "grade", lambda _, record, prediction: record["answer"] == prediction)
    monkeypatch.setattr(
        method,
        "teacher_predictions",
        lambda _, teacher, records: ["positive" if "so" in record["text"] else "negative" for record in records],
    )
    fresh("run", "cache.teacher_records=0").refused("A scored record has no answer")
    results = fresh("run", "train.steps=5", "--json").json

    agreement = {}
    for split in ("val", "test"):
        student, teacher = (
            json.loads(Path(fresh.output, folder, f"{split}.json").read_text())
            for folder in ("predictions", "predictions/teacher")
        )
        agreement[split] = 2 * sum(ours == theirs for ours, theirs in zip(student, teacher, strict=True))
        assert results["scores"][split]["accuracy"] == pytest.approx(agreement[split])
    assert 0 < metrics(fresh.output)[-1]["val_accuracy"] == pytest.approx(agreement["val"])

    verdict = Verdict.of(results)
    assert (results["scored_against_teacher"], results["teacher_scores"]) == (["val", "test"], None)
    assert (verdict.reference, verdict.row("teacher").scores) == ("teacher", {})
    assert verdict.row("student").scores["accuracy"].value == pytest.approx(agreement["test"])


def test_only_the_scored_row_whose_image_changed_is_predicted_again(fresh, asked):
    (fresh.data / "photos").mkdir()
    fresh.write("val.csv", ["text,label,photo", *(f"text {name},positive,{name}.png" for name in "abc")])
    for name in "abc":
        (fresh.data / f"photos/{name}.png").write_text(name)
    fresh("cache").ok()

    asked.clear()
    (fresh.data / "photos/b.png").write_text("retouched")
    fresh("cache").ok()
    assert asked == ["text b"]


def test_a_validation_on_a_few_examples_logs_its_right_answers_as_a_count(fresh):
    fresh.write("val.csv", fresh.lines("val.csv")[:4])
    log = fresh("run", "train.steps=2", "train.validate_every=1").ok().err
    first, second = (round(row["val_accuracy"] * 3 / 100) for row in metrics(fresh.output))
    assert f"step 1: validation accuracy {first} of 3 (best {first} of 3, at step 1)" in log
    assert f"step 2: validation accuracy {second} of 3 (best {max(first, second)} of 3, " in log
