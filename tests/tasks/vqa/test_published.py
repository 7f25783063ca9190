"""VQA data sets as they are published: in many files, with their images in the table, and several at once."""

import io
import json
import random
import shutil
import tracemalloc
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dkd.cache.joined import JoinedReader, check_cache
from dkd.io.digests import user_cache_folder
from dkd.tasks.vqa.data.questions.reader import read_questions, read_split_questions
from dkd.training.curriculum import TrainingPlan
from tests.conftest import contents, dkd, flip_byte
from tests.sdk.corpus.published import NAME, serving_hub
from tests.tasks.vqa.projects import PLAIN, BlipProject
from tests.tasks.vqa.published import (
    ENGLISH_ONLY,
    take_rows,
    without,
    write_hub_layout,
    write_image_folders,
    write_parquet,
    write_saved_layout,
)
from tests.tasks.vqa.test_reuse import given as given_to_models  # noqa: F401

SHORT = ["train.steps=2", "train.warmup_steps=0"]


def splits_of(project, *overrides):
    """Returns each split's questions by image, without anything that depends on the order or the names of files."""
    splits = project.task(*ENGLISH_ONLY, *overrides).data_spec.corpus.splits
    return {
        split: {image: sorted((q.key, q.text, repr(q.gold)) for q in questions) for image, questions in images.items()}
        for split, images in splits.items()
    }


def sizes_of(project, *overrides):
    return project.task(*ENGLISH_ONLY, *overrides).data_spec.sizes()


@pytest.fixture
def rows(fresh):
    """Returns the sample's rows as VQA-RAD has them on the Hub: with embedded images, and no ids."""
    return {split: without(rows, "id", "image_id") for split, rows in take_rows(fresh).items()}


def test_a_glob_of_shards_gives_the_splits_of_one_file(fresh):
    expected = splits_of(fresh)
    (fresh.data / "parts").mkdir()
    train_rows = fresh.rows("train.en.jsonl")
    for index in range(3):
        fresh.write_rows(f"parts/{index}.jsonl", train_rows[index::3])

    assert splits_of(fresh, "data.train=parts/*.jsonl") == expected
    assert splits_of(fresh, "data.train=parts") == expected
    assert splits_of(fresh, "data.train=parts/0.jsonl,parts/*.jsonl") == expected
    fresh("cache", "data.train=pieces/*.jsonl").refused("pieces/*.jsonl does not exist")


def test_every_layout_gives_the_same_splits_and_the_same_regions(fresh, rows):
    results = []
    for write in (write_hub_layout, write_saved_layout, write_image_folders):
        shutil.rmtree(fresh.data)
        fresh.data.mkdir()
        write(fresh.data, rows)
        overrides = [*ENGLISH_ONLY, *PLAIN, f"cache.dir={fresh.root / write.__name__}", "cache.reuse=false"]
        fresh("cache", *overrides).ok()
        features = {record["image"]: record["features"].tobytes() for record in fresh.records("train", *overrides)}
        results.append((splits_of(fresh), features))

    assert results[0] == results[1] == results[2]
    splits, features = results[0]
    assert len(set(features.values())) == len(features) == len(splits["train"])
    assert len(splits["test"]) == len({row["image"]["bytes"] for row in rows["test"]})


def test_blip_distils_from_embedded_images_and_its_predictions_are_scored_from_the_table(fresh, rows):
    write_hub_layout(fresh.data, rows, shards=1)
    before = contents(fresh.data)
    project = BlipProject(fresh.root)
    project("cache", *ENGLISH_ONLY).ok()
    shutil.rmtree(user_cache_folder() / "images")
    project("train", *ENGLISH_ONLY, *SHORT).ok()
    assert not (user_cache_folder() / "images").exists()
    assert contents(fresh.data) == before

    table = fresh.data / "data/test-00000-of-00001.parquet"
    accuracy = json.loads((project.output / "results.json").read_text())["scores"]["test"]["accuracy"]
    scores = dkd("score", "vqa", project.output / "predictions/test.en.json", table, "--json").json
    assert scores["accuracy"] == pytest.approx(accuracy)

    predictions = json.loads((project.output / "predictions/test.en.json").read_text())
    answers = dkd("answer", project.output, "--questions", table, "--json").json
    assert {(row["question_id"], row["answer"]) for row in answers} == {tuple(row.values()) for row in predictions}


@pytest.mark.parametrize("write", [write_hub_layout, write_image_folders])
def test_a_hub_data_set_is_fetched_by_name_and_then_needs_no_server(fresh, rows, write):
    first_image = rows["train"][0]["image"]
    validation = [row for row in rows["train"] if row["image"] == first_image]
    write(fresh.data, rows | {"validation": validation, "unused": validation})
    from_hub = [*ENGLISH_ONLY, *PLAIN, "data.root=null", f"data.hub={NAME}"]

    with serving_hub() as hub:
        hub.publish(fresh.data)
        fresh("fetch", *from_hub).ok()
        assert not any("unused" in name for name in hub.downloads)

        hub.requests.clear()
        fresh("run", *from_hub, *SHORT).ok()
        assert hub.requests == []
        assert splits_of(fresh, *from_hub) == splits_of(fresh)
        assert len(splits_of(fresh, *from_hub)["val"]) == 1


def test_a_data_sets_own_validation_split_is_used_unless_it_is_trained_on(fresh, rows):
    by_image = sorted(rows["train"], key=lambda row: row["image"]["bytes"])
    first_image = by_image[0]["image"]
    validation = [row for row in by_image if row["image"] == first_image]
    train = [row for row in by_image if row["image"] != first_image]
    write_hub_layout(fresh.data, {"train": train, "validation": validation, "test": rows["test"]})

    assert len(splits_of(fresh)["val"]) == 1
    assert sizes_of(fresh)["val"] == len(validation)
    assert len(splits_of(fresh, "data.train=train,validation", "data.test=test")["val"]) > 1
    assert len(splits_of(fresh, "data.train=data/train-*", "data.test=test")["val"]) > 1


def test_equal_bytes_in_two_splits_are_one_image_and_are_not_trained_on(fresh, rows):
    write_hub_layout(fresh.data, rows)
    expected = splits_of(fresh)

    leaked = rows["test"][0] | {"question": "Is this new?"}
    leaked["image"] = leaked["image"] | {"path": "another name.png"}
    write_hub_layout(fresh.data, rows | {"train": [*rows["train"], leaked]})
    assert splits_of(fresh) == expected


def test_a_table_with_ids_and_images_goes_by_its_ids_only_where_there_is_a_place_to_look_them_up(fresh, tmp_path):
    expected = splits_of(fresh)
    images = shutil.copytree(fresh.data / "images", tmp_path / "images")
    write_hub_layout(fresh.data, take_rows(fresh))

    assert all(image.startswith("sha256-") for image in splits_of(fresh)["train"])
    assert splits_of(fresh, f"data.images={images}") == expected
    assert splits_of(fresh, fresh.with_tsv()) == expected
    fresh("cache", *ENGLISH_ONLY, fresh.with_tsv(), "data.columns.image=image").refused("has its own images")


def test_a_shuffle_changes_no_id_no_holdout_and_no_answer_list(fresh, rows):
    repeated = rows["train"][0]
    rows["train"] += [repeated | {"answer": "two"}, repeated | {"answer": "2"}]

    results = []
    for seed in range(4):
        random.Random(seed).shuffle(rows["train"])
        write_hub_layout(fresh.data, rows)
        corpus = fresh.task(*ENGLISH_ONLY, "data.holdout=0.01").data_spec.corpus
        results.append((splits_of(fresh), corpus.answers(from_teacher=["Two"] * 99)))
    assert all(result == results[0] for result in results)


def test_after_an_edit_of_embedded_rows_blip_is_given_only_what_is_new(fresh, rows, given_to_models):  # noqa: F811
    project = BlipProject(fresh.root)
    write_hub_layout(fresh.data, rows)
    project("cache", *ENGLISH_ONLY).ok()

    random.Random(0).shuffle(rows["train"])
    shutil.rmtree(fresh.data / "data")
    write_image_folders(fresh.data, rows)
    given_to_models.clear()
    project("cache", *ENGLISH_ONLY).ok()
    assert given_to_models.photographs == given_to_models.pairs == []

    new_image = io.BytesIO()
    Image.new("RGB", (48, 48), "purple").save(new_image, "PNG")
    new_row = rows["train"][0] | {"image": new_image.getvalue(), "question": "What is new?"}
    write_parquet(fresh.data / "extra.parquet", [new_row])
    project("cache", *ENGLISH_ONLY, "data.corpora.extra=2").ok()
    assert len(given_to_models.photographs) == 1
    assert [text for _, text in given_to_models.pairs] == ["What is new?"]


def test_a_growing_corpus_keeps_its_held_out_images(fresh):
    train_rows = fresh.rows("train.en.jsonl")
    held_out = splits_of(fresh)["val"].keys()
    fresh.write_rows("train.en.jsonl", [row for row in train_rows if str(row["image"]) in held_out or row["image"] % 2])
    assert splits_of(fresh)["val"].keys() <= held_out


@settings(max_examples=25)
@given(st.lists(st.tuples(st.binary(min_size=1, max_size=1), st.sampled_from("ab"), st.sampled_from("xy")), min_size=2))
def test_every_row_keeps_an_id_of_its_own_in_any_order_and_in_any_shards(tmp_path_factory, cells):
    folder = tmp_path_factory.mktemp("rows")
    rows = [{"image": image, "question": text, "answer": answer} for image, text, answer in cells]
    write_parquet(folder / "whole.parquet", rows)
    write_parquet(folder / "last.parquet", rows[:0:-1])
    write_parquet(folder / "first.parquet", rows[:1])

    def read(*names):
        questions = read_split_questions(folder / f"{name}.parquet" for name in names)
        return {key: (question.image, question.text, question.gold) for key, question in questions.items()}

    whole = read("whole")
    assert whole == read("last", "first")
    assert len(whole) == len(rows)
    assert len({image for image, _, _ in whole.values()}) == len({image for image, _, _ in cells})


def test_reading_a_table_holds_few_of_its_images(tmp_path):
    images = (random.Random(index).randbytes(40_000) for index in range(1000))
    rows = [{"image": {"bytes": image, "path": None}, "question": "What?", "answer": "it"} for image in images]
    write_parquet(tmp_path / "large.parquet", rows)

    tracemalloc.start()
    questions = read_questions(tmp_path / "large.parquet")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len({question.image for question in questions}) == 1000
    assert peak_bytes < (tmp_path / "large.parquet").stat().st_size / 4


def test_a_damaged_unpacked_image_is_unpacked_again(fresh, rows):
    write_hub_layout(fresh.data, rows)
    sizes_of(fresh)
    unpacked = contents(user_cache_folder() / "images")
    assert set(unpacked.values()) == {row["image"]["bytes"] for split_rows in rows.values() for row in split_rows}

    flip_byte(user_cache_folder() / "images" / next(iter(unpacked)), 100)
    sizes_of(fresh)
    assert contents(user_cache_folder() / "images") == unpacked


@pytest.mark.parametrize(
    ("image", "phrase"), [({"bytes": b"text", "path": None}, "is not a photograph"), (None, "has no image")]
)
def test_a_row_with_a_broken_image_is_named(fresh, rows, image, phrase):
    rows["train"][4]["image"] = image
    write_hub_layout(fresh.data, rows, shards=1)
    fresh("cache", *ENGLISH_ONLY).refused("train-00000-of-00001.parquet, row 5", phrase)


def test_an_image_folders_missing_file_is_named_and_its_edited_file_changes_the_fingerprint(fresh, rows):
    write_image_folders(fresh.data, rows)

    def train_source():
        return fresh.task(*ENGLISH_ONLY).data_spec.corpus.english_sources(required=True)["data.train"]

    before = train_source()
    shutil.copy(fresh.data / "train/9.png", fresh.data / "train/2.png")
    assert train_source() != before

    (fresh.data / "train/2.png").unlink()
    fresh("cache", *ENGLISH_ONLY).refused("metadata.jsonl, line 3", "2.png does not exist")


def test_a_table_with_its_own_images_trains_beside_one_that_names_its_photographs(fresh):
    (path,) = (fresh.data / "images").glob("1.*")
    image = {"bytes": path.read_bytes() + b"\0", "path": None}
    write_parquet(fresh.data / "extra.parquet", [{"image": image, "question": "What is it?", "answer": "new"}])
    num_images = len(splits_of(fresh)["train"])

    overrides = [*ENGLISH_ONLY, *PLAIN, "data.corpora.extra=1"]
    fresh("cache", *overrides).ok()
    assert len(fresh.records("train", *overrides)) == num_images + 1


def examples_in_epochs(project, epochs, *overrides):
    """Counts how often each question is trained on in the first epochs, by its id."""
    task = project.task(*overrides)
    cache = check_cache(task)
    reader = JoinedReader(cache, "train", task.student_spec.training_fields(cache.stored_fields("train")))
    plan = TrainingPlan(task, reader, left_out=[])
    records = project.records("train", *overrides)

    counts = Counter()
    for step in range(1, plan.steps_in(epochs) + 1):
        for row, examples in plan.batch(step):
            counts.update(str(records[row]["questions"][index]["id"]) for index in examples)
    return counts


def test_corpora_come_as_often_as_their_weights_say_from_one_cache(fresh):
    train_rows = fresh.rows("train.en.jsonl")
    main_rows = [row for row in train_rows if row["image"] % 4]
    fresh.write_rows("train.en.jsonl", main_rows)
    extra_rows = [row for row in train_rows if row not in main_rows]
    extra_ids = [row["id"] for row in main_rows]  # The two corpora have the same ids.
    fresh.write_rows("extra.jsonl", [row | {"id": id_} for row, id_ in zip(extra_rows, extra_ids, strict=False)])
    overrides = [*ENGLISH_ONLY, *PLAIN]
    assert splits_of(fresh, "data.corpora.extra=1")["val"] == splits_of(fresh)["val"]

    fresh("run", *overrides, *SHORT, "data.corpora.extra=3").ok()
    before = contents(fresh.cache)
    for train_weight, extra_weight in [(1, 3), (1, 0.5), (2, 1)]:
        weights = [f"data.corpora.train={train_weight}", f"data.corpora.extra={extra_weight}"]
        fresh("cache", *overrides, *weights).ok()
        counts = examples_in_epochs(fresh, 2, *overrides, *weights)
        assert [count for key, count in counts.items() if "extra/" in key] == [2 * extra_weight] * len(extra_rows)
        assert {count for key, count in counts.items() if "extra/" not in key} == {2 * train_weight}
    assert contents(fresh.cache) == before


def test_an_image_of_two_corpora_gets_the_mean_weight_and_never_leaks_into_training(fresh):
    alone = splits_of(fresh)
    trained_image = next(iter(alone["train"]))
    images = [trained_image, next(iter(alone["val"])), next(iter(alone["test"]))]
    fresh.write_rows("extra.jsonl", [{"id": image, "image": image, "question": "Why?"} for image in images])

    num_questions = len(alone["train"][trained_image])
    overrides = [*ENGLISH_ONLY, *PLAIN, f"data.corpora.extra={num_questions + 2}"]  # The mean is then 2.
    assert "Corpora of different weights ask about 1 image" in fresh("run", *overrides, *SHORT).ok().err
    counts = examples_in_epochs(fresh, 1, *overrides)
    assert {key: count for key, count in counts.items() if "extra/" in key} == {f"extra/{trained_image}": 2}
    assert splits_of(fresh, *overrides)["val"] == alone["val"]


def test_a_fitted_holdout_takes_a_quarter_of_a_few_images(fresh):
    splits = fresh.task("data.holdout=auto").data_spec.corpus.splits
    assert len(splits["val"]) == (len(splits["train"]) + len(splits["val"])) // 4 > 1
