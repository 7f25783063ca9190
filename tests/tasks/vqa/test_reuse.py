"""Counts what a VQA teacher is given after each kind of change, and compares the cache with one built at once."""

import io
import json
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dkd.cache.format import read_manifest
from dkd.images.blip import load_blip
from dkd.images.features import ExtractedColumn
from dkd.standalone.extractors import Grid, Patches
from dkd.tasks.vqa.models.backbones import load_text_tokenizer
from dkd.tasks.vqa.teachers import blip as blip_module
from dkd.tasks.vqa.teachers import bridge, checks, free_answers, lxmert, text_states
from dkd.tasks.vqa.teachers.blip import BlipTeacher
from dkd.tasks.vqa.teachers.column import TeacherColumn
from dkd.tasks.vqa.teachers.image_text import ImageTextTeacher
from dkd.tasks.vqa.teachers.lxmert import LxmertTeacher
from dkd.tasks.vqa.teachers.spec import VqaTeacher
from tests.conftest import column
from tests.formats.write import BLIP, TINY
from tests.launching import DKD, ON_CPU, launch, lengthy
from tests.tasks.vqa.projects import BlipProject, VqaProject
from tests.tasks.vqa.test_image_text import OVERRIDES as LLAVA
from tests.tasks.vqa.test_image_text import save_llava

ENGLISH_ONLY = ["data.languages=en", "data.zero_shot=[]"]
PSEUDO_LABELS = "train.metric=accuracy_with_pseudo_labels"
SPLITS = ("train", "val", "test")


@dataclass
class Given:
    """What the models were given since the last `clear`."""

    photographs: list = field(default_factory=list)
    """The photographs that an extractor saw."""
    pairs: list = field(default_factory=list)
    """The image and the text of each question that a teacher encoded."""
    free_pairs: list = field(default_factory=list)
    """The same for the questions that BLIP answered in its own words."""
    scored_answers: list = field(default_factory=list)
    """Each answer that BLIP's decoder scored, once for each question."""

    def clear(self):
        for values in vars(self).values():
            values.clear()


@pytest.fixture
def given(monkeypatch):
    """Records the work for the columns that a student learns from. test_table.py counts that for the teacher's row."""
    monkeypatch.setattr(VqaTeacher, "scored_teacher", lambda self: None)
    given = Given()
    encoded_images = []

    def wrap(owner, name, record):
        original = getattr(owner, name)

        def recording(self, *arguments):
            arguments = [list(argument) for argument in arguments]
            result = original(self, *arguments)
            record(self, result, *arguments)
            return result

        monkeypatch.setattr(owner, name, recording)

    def record_images(teacher, result, records):
        encoded_images[:] = [record["image"] for record in records]

    def recorder_of(pairs):
        def record_pairs(teacher, result, images, questions_by_image):
            for image, questions in zip(encoded_images, questions_by_image, strict=True):
                pairs.extend((image, question) for question in questions)

        return record_pairs

    def record_answers(teacher, result, states, question_indices, answer_ids):
        given.scored_answers.extend(teacher.context.answers[answer_id] for answer_id in answer_ids)

    for extractor in (Grid, Patches):
        wrap(extractor, "__call__", lambda extractor, result, images: given.photographs.extend(images))
    for teacher in (BlipTeacher, LxmertTeacher, ImageTextTeacher):
        wrap(teacher, "encode_images", record_images)
        wrap(teacher, "read", recorder_of(given.pairs))
    wrap(BlipTeacher, "answer_freely", recorder_of(given.free_pairs))
    wrap(BlipTeacher, "_log_likelihoods", record_answers)
    return given


@dataclass
class Case:
    """A project whose questions all differ, so that a question's text says which image is its own."""

    project: VqaProject
    overrides: list

    def __post_init__(self):
        for name in ("train.en.jsonl", "test.en.jsonl"):
            rows = self.project.rows(name)
            self.project.write_rows(name, [row | {"question": f"{row['question']} {row['id']}"} for row in rows])

    def cache(self, *overrides):
        """Runs the cache job, and returns the override that names the cache's folder."""
        result = self.project("cache", *self.overrides, *overrides, "--json").json
        return f"cache.dir={result['cache']}"

    def own_pairs(self):
        rows = self.project.rows("train.en.jsonl") + self.project.rows("test.en.jsonl")
        return {(str(row["image"]), row["question"]) for row in rows}

    def replace_answer(self, old, new, count=None):
        rows = self.project.rows("train.en.jsonl")
        for row in [row for row in rows if row.get("answer") == old][:count]:
            row["answer"] = new
        self.project.write_rows("train.en.jsonl", rows)

    def assert_equals_one_built_at_once(self, folder, *overrides):
        """Compares every record, array and count, and returns the override that names the other cache."""
        overrides = [*self.overrides, *overrides]
        at_once = self.cache(*overrides, f"cache.dir={self.project.root / 'apart/cache'}", "cache.reuse=false")
        for split in SPLITS:
            records = self.project.records(split, *overrides, folder)
            for record, expected in zip(records, self.project.records(split, *overrides, at_once), strict=True):
                assert record.keys() == expected.keys()
                for key in record.keys() - {"readings"}:
                    if isinstance(record[key], np.ndarray):
                        np.testing.assert_allclose(record[key], expected[key], atol=2e-2, rtol=5e-3, err_msg=key)
                    else:
                        assert record[key] == expected[key]
        assert teacher_counts(folder) == teacher_counts(at_once)
        return at_once


def teacher_counts(override):
    (folder,) = Path(override.removeprefix("cache.dir=")).glob("teacher-??????")
    return {name: split.counts for name, split in read_manifest(folder).splits.items()}


@pytest.fixture(params=["blip", "lxmert", pytest.param("llava", marks=lengthy)])
def case(request, fresh):
    if request.param == "lxmert":
        return Case(fresh, ENGLISH_ONLY)
    if request.param == "llava":
        save_llava()
        return Case(BlipProject(fresh.root), LLAVA)
    return Case(BlipProject(fresh.root), ENGLISH_ONLY)


@pytest.fixture
def blip_case(blip):
    return Case(blip, ENGLISH_ONLY)


def draw(colour):
    content = io.BytesIO()
    Image.new("RGB", (48, 48), colour).save(content, "PNG")
    return content.getvalue()


def edit_corpus(project):
    """Shuffles the training questions, and edits, deletes and adds one. It also adds a photograph and changes one."""
    rows = project.rows("train.en.jsonl")
    random.Random(0).shuffle(rows)
    rows[0]["question"] = "Is this edited?"
    del rows[1]
    rows.append({"id": 1000, "image": rows[2]["image"], "question": "Is this added?", "answer": "yes"})
    rows.append({"id": 1001, "image": 99, "question": "Is this image new?", "answer": "no"})
    project.write_rows("train.en.jsonl", rows)
    (project.data / "images/99.png").write_bytes(draw("pink"))
    (project.data / "images/20.png").write_bytes(draw("grey"))


@pytest.mark.parametrize("case", ["blip", "lxmert", "llava"], indirect=True)
def test_after_an_edit_the_teacher_is_given_exactly_the_new_inputs(case, given):
    case.cache()
    old_pairs = case.own_pairs()
    assert sorted(pair for pair in given.pairs if pair in old_pairs) == sorted(old_pairs)
    seen_pairs = {pair for pair in given.pairs if pair[0] != "20"}

    edit_corpus(case.project)
    given.clear()
    folder = case.cache()

    own_pairs = case.own_pairs()
    assert len(given.photographs) == 2
    assert sorted(pair for pair in given.pairs if pair in own_pairs) == sorted(own_pairs - seen_pairs)
    assert seen_pairs.isdisjoint(given.pairs)
    # The rest are scored questions about a wrong image, for at most two images whose own or wrong one is new.
    assert len(set(given.pairs) - own_pairs) <= 8

    at_once = case.assert_equals_one_built_at_once(folder)
    for name, cache in {"steps": folder, "once": at_once}.items():
        case.project("train", *case.overrides, cache, "train.steps=4", f"output={name}").ok()
    assert column(Path("steps"), "loss") == pytest.approx(column(Path("once"), "loss"), rel=1e-3)


def test_gold_answers_that_reorder_the_list_cost_nothing(case, given, monkeypatch):
    first = case.cache()
    case.replace_answer("no", "red", count=8)
    given.clear()
    with monkeypatch.context() as patch:
        for module in (blip_module, bridge):
            patch.setattr(module, "load_blip", lambda name: pytest.fail("BLIP was loaded."))
        folder = case.cache()

    answers = [Path(cache.removeprefix("cache.dir="), "questions/assets/answers.json") for cache in (first, folder)]
    assert answers[0].read_text() != answers[1].read_text()
    assert given == Given()
    case.assert_equals_one_built_at_once(folder)


@pytest.mark.parametrize("case", ["blip", "llava"], indirect=True)
@pytest.mark.parametrize(("old", "new", "count"), [("no", "maybe", 8), ("red", "blue", None)], ids=["added", "removed"])
def test_another_set_of_answers_costs_only_the_scoring_of_new_ones(case, given, old, new, count):
    case.cache()
    is_blip = bool(given.scored_answers)
    case.replace_answer(old, new, count)
    given.clear()
    folder = case.cache()

    assert (given.photographs, given.pairs) == ([], [])
    assert set(given.scored_answers) == ({"maybe"} if is_blip and count else set())
    case.assert_equals_one_built_at_once(folder)


def test_answers_that_were_left_out_are_scored_once_the_better_ones_are_gone(blip_case, given, monkeypatch):
    monkeypatch.setattr(blip_module, "MAX_CANDIDATES", 3)
    blip_case.cache()
    commonest = max(sorted(set(given.scored_answers)), key=given.scored_answers.count)
    num_questions = given.scored_answers.count(commonest)
    blip_case.replace_answer(commonest, "yes" if commonest != "yes" else "no")
    given.clear()
    folder = blip_case.cache()

    assert not given.pairs
    assert 0 < len(given.scored_answers) <= 2 * num_questions
    blip_case.assert_equals_one_built_at_once(folder)


def test_an_image_that_moves_or_is_renamed_is_not_read_again(case, given):
    case.cache("data.holdout=0.3")
    project = case.project
    given.clear()
    case.cache()
    assert given == Given(scored_answers=given.scored_answers)

    # The first test image joins the training images under another name, and a training image joins the test.
    train_rows = project.rows("train.en.jsonl")
    test_rows = project.rows("test.en.jsonl")
    (project.data / "images/1.png").rename(project.data / "images/renamed.png")
    project.write_rows("train.en.jsonl", train_rows[4:] + [row | {"image": "renamed"} for row in test_rows[:4]])
    project.write_rows("test.en.jsonl", test_rows[4:] + train_rows[:4])
    folder = case.cache()

    assert not given.photographs
    assert case.own_pairs().isdisjoint(given.pairs)
    case.assert_equals_one_built_at_once(folder)


def test_another_teacher_or_extractor_takes_nothing(fresh, given):
    case = Case(fresh, ENGLISH_ONLY)
    case.cache()
    num_pairs = len(given.pairs)
    for override, num_photographs in {"teacher.seed=2": 0, "data.extractor=seeded-blip": 32}.items():
        given.clear()
        case.cache(override)
        assert (len(given.photographs), len(given.pairs)) == (num_photographs, num_pairs)

    # A random LXMERT with a larger head has other weights.
    case.replace_answer("no", "maybe", count=8)
    given.clear()
    case.cache()
    assert len(given.pairs) == num_pairs


def test_a_fine_tuned_teacher_survives_another_test_set_but_not_other_training_answers(fresh, given):
    case = Case(fresh, [*ENGLISH_ONLY, "teacher.fine_tune=true", "teacher.train.steps=2"])
    case.cache()
    num_pairs = len(given.pairs)

    first, *rest = fresh.rows("test.en.jsonl")
    fresh.write_rows("test.en.jsonl", [first | {"question": "Is this edited?"}, *rest])
    given.clear()
    case.cache()
    assert [text for _, text in given.pairs] == ["Is this edited?"] * 2  # About its own image, and a wrong one.

    case.replace_answer("no", "red", count=8)
    given.clear()
    case.cache()
    assert len(given.pairs) == num_pairs


def test_a_pretrained_lxmert_is_checked_once_and_reads_nothing_for_other_gold_answers(fresh, given, monkeypatch):
    checked_names = []
    monkeypatch.setattr(lxmert, "check_accuracy", lambda teacher, records, name, **_: checked_names.append(name))
    case = Case(fresh, [*ENGLISH_ONLY, *fresh.with_stock_teacher(), "teacher.check_accuracy=true"])
    case.cache()
    case.replace_answer("no", "maybe")
    given.clear()
    folder = case.cache()
    assert (len(checked_names), given) == (1, Given())
    case.assert_equals_one_built_at_once(folder)


def test_the_wording_of_edited_gold_answers_is_checked_with_the_stored_answers(blip_case, given):
    load_blip("seeded-blip").save_pretrained("saved")
    load_text_tokenizer("seeded-blip").save_pretrained("saved")
    project = blip_case.project
    overrides = [*ENGLISH_ONLY, "teacher.model=./saved"]

    # The gold answers become the random teacher's own, so that the check passes.
    unchecked = blip_case.cache(*overrides, "teacher.check_accuracy=false", "cache.dir=apart/cache")
    task = project.task(*overrides, unchecked)
    assets = {name: Path("apart/cache", name, "assets") for name in ("regions", "questions")}
    teacher = task.teacher_spec.column.load(assets, "cpu")
    answers = {}
    for record in project.records("train", *overrides, unchecked):
        own_words = teacher.answer_freely(teacher.encode_images([record]), [record["text.en"]])
        answers.update(zip(record["text.en"], own_words, strict=True))
    rows = project.rows("train.en.jsonl")
    project.write_rows("train.en.jsonl", [row | {"answer": answers.get(row["question"], "no")} for row in rows])
    given.clear()
    project("cache", *overrides).ok()
    assert given.free_pairs
    assert list(project.cache.glob(f"teacher-*/assets/{checks.CHECKS_FILE}"))

    project.write_rows("train.en.jsonl", [row | {"answer": ["ja", "nein"][row["id"] % 2]} for row in rows])
    given.clear()
    project("cache", *overrides).refused("another language")
    assert given == Given()


def test_free_answers_are_asked_only_for_new_questions(blip_case, given):
    project = blip_case.project
    rows = [{"id": 1000 + index, "image": 8 + index % 5, "question": f"What is {index}?"} for index in range(100)]
    project.write_rows("train.en.jsonl", rows)
    blip_case.cache(PSEUDO_LABELS)
    assert len(given.free_pairs) == 4 * 16
    image, asked_text = given.free_pairs[0]
    seen_pairs = set(given.free_pairs)

    random.Random(0).shuffle(rows)
    project.write_rows("train.en.jsonl", [row for row in rows if row["question"] != asked_text])
    given.clear()
    folder = blip_case.cache(PSEUDO_LABELS)
    assert [pair[0] for pair in given.free_pairs] == [image]
    assert seen_pairs.isdisjoint(given.free_pairs)
    assert not given.pairs
    blip_case.assert_equals_one_built_at_once(folder, PSEUDO_LABELS)


def test_the_text_encoder_is_given_only_new_texts(fresh, monkeypatch):
    questions = []
    pack_questions = text_states.pack_questions
    monkeypatch.setattr(text_states, "pack_questions", lambda ids: pack_questions(questions.extend(ids) or ids))
    case = Case(fresh, [*ENGLISH_ONLY, "cache.text_states=true", "student.text_layers_trained=0"])
    first = case.cache()
    edit_corpus(fresh)
    questions.clear()
    folder = case.cache()

    old_texts, new_texts = (
        {
            text
            for record in fresh.records("train", *case.overrides, cache, "cache.pinned=true")
            for text in record["text.en"]
        }
        for cache in (first, folder)
    )
    assert len(questions) == len(new_texts - old_texts) > 0
    case.assert_equals_one_built_at_once(folder)


@lengthy
def test_two_ranks_take_what_one_rank_computed(blip_case, given):
    blip_case.cache()
    edit_corpus(blip_case.project)
    blip_case.replace_answer("no", "maybe", count=8)
    arguments = blip_case.project.arguments(*ENGLISH_ONLY)
    outcome = launch([*DKD, "cache", *arguments, "--ranks=2", "--json"], ON_CPU).ok()
    assert "regions: reused 31, computed 2" in outcome.err
    blip_case.assert_equals_one_built_at_once(f"cache.dir={json.loads(outcome.out)['cache']}")


@pytest.fixture(params=["1/vqa", "2/vqa", "2/blip"])
def released(request, fresh, monkeypatch):
    """Returns a project with a released cache, and the overrides that it was made with."""
    shutil.unpack_archive(Path(__file__).parents[2] / f"formats/{request.param}.tar.xz", fresh.root, filter="data")
    if request.param == "2/blip":
        return BlipProject(fresh.root), [*BLIP, f"student.text_encoder={fresh.root / 'bert'}"]
    return fresh, TINY["vqa"]


def test_a_released_cache_is_current_and_then_serves_as_a_source(released, given):
    project, overrides = released
    assert project("cache", *overrides, "--json").json["cache"] == str(project.cache)
    assert given == Given()
    released_records = project.records("train", *overrides)

    rows = project.rows("train.en.jsonl")
    for row in [row for row in rows if row["answer"] == "no"][:8]:
        row["answer"] = "red"
    project.write_rows("train.en.jsonl", rows)
    outcome = project("cache", *overrides, "--json")
    folder = f"cache.dir={outcome.json['cache']}"
    assert not given.photographs
    assert len(given.pairs) == 4 * 12  # Only the scored questions about wrong images, which it did not store.
    assert ("is not trained again" in outcome.err) == isinstance(project, BlipProject)

    at_once = [f"cache.dir={project.root / 'apart/cache'}", "cache.reuse=false"]
    project("cache", *overrides, *at_once).ok()
    records = project.records("train", *overrides, folder)
    for record, old, new in zip(records, released_records, project.records("train", *overrides, *at_once), strict=True):
        assert np.array_equal(record["cls"], old["cls"])
        assert record["teacher_answers"] == new["teacher_answers"]
        np.testing.assert_allclose(record["logits"], new["logits"], atol=3e-2, rtol=5e-3)

    # It lacks the arrays of the images that now leave the validation split, and BLIP's states for another answer.
    rows[0]["answer"] = "maybe"
    project.write_rows("train.en.jsonl", rows)
    for holdout in (["data.holdout=0.1"], []):
        changed = [*overrides, *holdout]
        folder = f"cache.dir={project('cache', *changed, '--json').json['cache']}"
        assert all(record["cls"].any() for record in project.records("train", *changed, folder))


def test_free_answers_text_states_and_a_teacher_of_photographs_serve_in_their_released_forms(fresh, given, monkeypatch):
    save_llava()
    overrides = [*ENGLISH_ONLY, "teacher.model=./llava", "teacher.check_accuracy=false", "loss.cls=0", "loss.object=0"]
    case = Case(fresh, [*overrides, "student.architecture=visualbert", PSEUDO_LABELS])
    states_case = Case(fresh, [*ENGLISH_ONLY, "cache.text_states=true", "student.text_layers_trained=0"])
    rows = fresh.rows("train.en.jsonl")
    fresh.write_rows("train.en.jsonl", [row | {"answer": row["answer"] if row["id"] % 2 else None} for row in rows])

    # No fixture has these columns, so they are written here as they were then: in version 1, and with no keys to find.
    with monkeypatch.context() as patch:
        patch.setattr(free_answers, "sample_by_hash", lambda texts, count: list(texts)[:count])
        for owner in (ExtractedColumn, free_answers.FreeAnswersColumn, text_states.TextStatesColumn, TeacherColumn):
            patch.setattr(owner, "teacher_identity", lambda self, device: ["released", self.name])
            patch.setattr(owner, "format_version", lambda self: 1)
        case.cache()
        states_case.cache("cache.dir=states/cache")

    case.replace_answer("no", "maybe")
    given.clear()
    outcome = fresh("cache", *case.overrides, "--json")
    assert "free_answers: reused 40, computed 0" in outcome.err
    assert not given.photographs
    assert case.own_pairs().isdisjoint(given.pairs)
    case.assert_equals_one_built_at_once(f"cache.dir={outcome.json['cache']}")
    assert ".en: reused 80, computed 0" in fresh("cache", *states_case.overrides, "cache.dir=states/cache").ok().err


def test_a_released_teachers_column_is_repaired_in_its_own_form(released):
    project, overrides = released
    before = {split: project.records(split, *overrides) for split in SPLITS}
    for path in project.cache.glob("teacher-*/*-000000.tar"):
        path.unlink()
    project("cache", *overrides).ok()

    for split, old_records in before.items():
        for record, old in zip(project.records(split, *overrides), old_records, strict=True):
            assert record.keys() == old.keys()
            assert record["teacher_answers"] == old["teacher_answers"]
            np.testing.assert_allclose(record.get("logits", 0), old.get("logits", 0), atol=3e-2, rtol=5e-3)
