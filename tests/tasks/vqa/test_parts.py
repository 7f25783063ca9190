"""The cache's parts: what each depends on, and what is counted."""

import shutil
import unicodedata

import pytest
import webdataset

from dkd.cache.format import read_manifest
from dkd.cache.layout import cache_folder
from dkd.sdk.registry import load_task
from tests.conftest import column, contents, dkd, flip_byte, metrics
from tests.tasks.vqa.projects import PLAIN


def counts(project, column_name, split="train"):
    """Returns what the cache job counted in one split of a column."""
    return read_manifest(project.cache / column_name).splits[split].counts


def modification_times(folder):
    """Returns the time at which each file in the folder was last written, apart from its hidden locks and notes."""
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".")]
    return {path: path.stat().st_mtime_ns for path in files}


def test_adding_a_language_rewrites_nothing_and_leaves_a_run_alone(trained, finished):
    before = modification_times(trained.cache)
    trained.write_rows("train.fr.jsonl", [{"id": 80, "question": "De quelle couleur ?"}])
    trained("cache", "data.languages=en,de,fr").ok()
    after = modification_times(trained.cache)
    assert before.items() <= after.items()
    assert {path.relative_to(trained.cache).parts[0] for path in after.keys() - before.keys()} == {"text.fr"}
    trained("train", "train.steps=61").ok()
    assert column(trained.output, "loss")[:60] == column(finished.output, "loss")


def test_losses_and_students_share_one_cache(cached):
    before = modification_times(cached.cache)
    changes = ["seed=2", "loss.cls_layers=1", "loss.object=0", "student.text_layers=1", "data.zero_shot=[]"]
    cached("run", *changes, "train.steps=2").ok()
    assert modification_times(cached.cache) == before
    assert "object" not in metrics(cached.output)[0]


def test_a_run_is_bound_only_to_the_parts_that_it_reads(cached):
    shutil.rmtree(next(cached.cache.glob("teacher-*")))
    cached.write_rows("train.de.jsonl", cached.rows("train.de.jsonl")[1:])
    cached("train").refused("is stale", "the questions in de")
    cached("train", "data.languages=en").refused("There is no cache in", "teacher-")
    cached("train", "data.languages=en", *PLAIN, "train.steps=2").ok()


@pytest.mark.parametrize("change", ["answer", "photograph"])
def test_a_changed_source_makes_the_cache_stale(cached, change):
    if change == "answer":
        first, *rest = cached.rows("train.en.jsonl")
        cached.write_rows("train.en.jsonl", [first | {"answer": "pink"}, *rest])
    else:
        shutil.copy(cached.data / "images/1.png", cached.data / "images/9.png")
    cached("train").refused("is stale", {"answer": "data.train", "photograph": "data.images"}[change])


def test_training_goes_by_the_manifests_where_the_corpus_is_absent(cached, finished):
    shutil.rmtree(cached.data)
    assert "Going by the cache's manifest" in cached("train", "train.steps=3").ok().err
    assert column(cached.output, "loss") == column(finished.output, "loss")[:3]


def test_a_damaged_part_is_found_and_repaired_alone(cached):
    whole = contents(cached.cache)
    flip_byte(cached.cache / "text.de/train-000001.tar", 600)
    dkd("inspect", cached.cache, "--verify").refused("text.de/train-000001.tar")
    cached("cache").ok()
    assert contents(cached.cache) == whole
    assert len(dkd("inspect", cached.cache, "--verify", "--json").json["parts"]) == 7


def test_stock_webdataset_joins_the_parts_by_key(finished):
    parts = (finished.cache / "regions", finished.cache / "questions", next(finished.cache.glob("teacher-*")))
    streams = (webdataset.WebDataset(str(part / "train-000001.tar"), shardshuffle=False).decode() for part in parts)
    joined = list(zip(*streams, strict=True))
    assert len(joined) == 8
    for regions, questions, teacher in joined:
        assert regions["__key__"] == questions["__key__"] == teacher["__key__"]
        assert regions["json"]["image"] == questions["json"]["image"]
        assert (regions["features.npy"].shape, teacher["scores.npy"].shape) == ((36, 32), (4, 2, 2, 36))


def test_no_image_is_in_two_splits_even_where_the_training_file_has_the_test_set(fresh):
    fresh.write_rows("train.en.jsonl", fresh.rows("test.en.jsonl") + fresh.rows("train.en.jsonl"))
    fresh.write_rows("some.jsonl", [{"id": 10 * image, "question": "Wo?"} for image in (1, 9, 10, 11)])
    overrides = ["data.holdout_from=some.jsonl", "data.holdout=0.6", fresh.with_tsv()]
    fresh("cache", *overrides).ok()
    train, val, test = ({int(r["image"]) for r in fresh.records(s, *overrides)} for s in ("train", "val", "test"))
    assert (test, len(val), train) == (set(range(1, 8)), 2, set(range(8, 33)) - val)
    assert val < {9, 10, 11}
    assert counts(fresh, "questions")["questions left out for their test image"] == 28


def test_what_is_cut_empty_or_outside_the_list_is_counted(fresh):
    words = unicodedata.normalize("NFD", " ".join(["größe"] * 25))
    fresh.write_rows("test.de.jsonl", [{"id": 10, "question": words}, {"id": 11, "question": " "}])
    fresh.write("answers.txt", ["yes", "no"])
    overrides = ["data.answers=answers.txt", fresh.with_tsv()]
    assert "over-long questions cut: 1" in fresh("cache", *overrides).ok().err
    assert counts(fresh, "text.de", "test") == {
        "empty questions left out": 1,
        "over-long questions cut": 1,
        "questions": 1,
    }
    assert fresh.records("test", *overrides)[0]["text.de"] == [" ".join(["größe"] * 20), None, None, None]
    assert counts(fresh, "questions", "test")["answers outside the list"] == 21


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("train.de.jsonl", {"id": 7777, "question": "Wo?"}, "train.de.jsonl, line 73: English has no id 7777"),
        ("train.de.jsonl", {"id": 90, "question": "Wo?"}, "train.de.jsonl, line 73: the id 90 is repeated"),
        ("train.de.jsonl", {"id": 80, "image": 9, "question": "Wo?"}, "line 73 is about the image 9"),
        ("train.en.jsonl", {"id": 10, "image": 9, "question": "Why?", "answer": "a"}, "the id 10 is repeated"),
    ],
)
def test_questions_that_do_not_join_are_refused(fresh, name, row, message):
    fresh.write_rows(name, [*fresh.rows(name), row])
    fresh("cache", fresh.with_tsv()).refused(message)


def test_a_language_needs_questions_to_train_and_validate_on(cached):
    cached("run", "data.languages=en,fr").refused("train.fr.jsonl does not exist", "data.zero_shot")
    cached("run", "data.zero_shot=fr").refused("test.fr.jsonl does not exist", "data.test_translations")
    trained, held_out = (cached.records(split)[0]["questions"][0]["id"] for split in ("train", "val"))
    for language, key in (("fr", trained), ("es", held_out)):
        cached.write_rows(f"train.{language}.jsonl", [{"id": key, "question": "Où ?"}])
    cached("run", "data.languages=fr", "teacher.fine_tune=true").refused(
        "No held-out image has a question in fr", "data.holdout_from"
    )
    cached("run", "data.languages=es").refused("No training question is in es")
    assert not list(cached.cache.glob("*.run"))


def test_recipes_with_other_translations_do_not_share_a_folder():
    paper, mcvqa, baseline = (cache_folder(load_task(f"vqa/{name}")) for name in ("paper", "mcvqa", "joint-lxmert"))
    assert mcvqa != paper == baseline
    human, completed, eval_model = (
        cache_folder(load_task(f"vqa/xgqa{end}")) for end in ("", "-translated", "-no-teacher")
    )
    assert human != completed == eval_model
