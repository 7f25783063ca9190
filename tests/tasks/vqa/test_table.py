"""Compares the table that ends a VQA run with what stock `transformers` gives for the same models."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from dkd.api import UserError
from dkd.cache.joined import check_cache
from dkd.images.blip import blip_config
from dkd.runs.verdict import Verdict
from dkd.standalone.extractors import Patches
from dkd.standalone.model import VqaModel
from dkd.tasks.vqa.data import sample
from dkd.tasks.vqa.teachers.blip import BlipTeacher
from tests.conftest import dkd
from tests.tasks.vqa.projects import ANSWERS, PLAIN, UNCHECKED, WORDS, BlipProject
from tests.tasks.vqa.test_image_text import OVERRIDES as LLAVA
from tests.tasks.vqa.test_image_text import save_llava

CPU = torch.device("cpu")


def save_blip(folder):
    """Saves a tiny random BLIP whose answers are a word or a few, and returns the stock model and its tokenizer."""
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate([*WORDS, "[DEC]"])})
    config = blip_config("seeded-blip")
    config.text_config.update({"vocab_size": len(WORDS) + 1, "sep_token_id": 3, "bos_token_id": len(WORDS)})
    torch.manual_seed(0)
    model = transformers.BlipForQuestionAnswering(config).eval()
    model.text_decoder.cls.predictions.decoder.bias.data[3] = 1.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def stock_answer(model, tokenizer, photograph, question):
    processor = transformers.BlipImageProcessorPil(size={"height": 48, "width": 48})
    pixel_values = processor(Image.open(photograph), return_tensors="pt").pixel_values
    input_ids = torch.tensor([tokenizer(question).input_ids])
    return tokenizer.decode(model.generate(input_ids, pixel_values, max_new_tokens=8)[0, 1:], skip_special_tokens=True)


def read_answers(path):
    return {row["question_id"]: row["answer"] for row in json.loads(path.read_text())}


def results_of(project):
    return json.loads((project.output / "results.json").read_text())


class BlipRun:
    """A run from a saved BLIP, to whose test questions the gold answer is BLIP's, "yes" or none, in turn."""

    def __init__(self, root):
        self.project = BlipProject(root)
        sample.write(self.project.data)
        self.model, tokenizer = save_blip(root / "blip")
        self.overrides = [f"teacher.model={root / 'blip'}", UNCHECKED, "train.steps=10", "cache.dtype=float32"]

        self.rows = self.project.rows("test.en.jsonl")
        self.stock_answers = {}
        for index, row in enumerate(self.rows):
            answer = stock_answer(self.model, tokenizer, self.photograph(row), row["question"])
            self.stock_answers[row["id"]] = answer
            row["answer"] = [answer or "blue", "yes", None][index % 3]
        self.project.write_rows("test.en.jsonl", self.rows)

        self.out = self.project("run", *self.overrides).ok().out
        self.task = self.project.task(*self.overrides)
        self.records = self.project.records("test", *self.overrides)
        self.verdict = Verdict.of(results_of(self.project))

    def photograph(self, row):
        return self.project.data / f"images/{row['image']}.png"

    def count_right(self, answers):
        return sum(answers[row["id"]] == row["answer"] for row in self.rows)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return BlipRun(tmp_path_factory.mktemp("table"))


def test_blips_row_has_what_stock_generate_writes(run):
    assert read_answers(run.project.output / "predictions/teacher/test.en.json") == run.stock_answers
    assert set(run.stock_answers.values()) - set(ANSWERS)

    right = run.count_right(run.stock_answers)
    assert 0 < right < 19
    (name, score), *others = run.verdict.row("teacher").scores.items()
    assert (name, score.value, others) == ("English accuracy", pytest.approx(100 * right / 19), [])
    assert f"the teacher's {right} of 19" in run.verdict.summary
    assert run.verdict.summary in " ".join(run.out.split())
    assert results_of(run.project)["teacher_scores"]["test"]["by_language"]["en"]["accuracy"] == score.value


def test_the_students_row_has_what_its_export_answers_without_dkd(run):
    model = VqaModel(run.project.output / "model")
    right = {}
    for language in ("en", "de", "en-de"):
        texts = {row["id"]: row["question"] for row in run.project.rows(f"test.{language}.jsonl")}
        answers = {row["id"]: model.answer(run.photograph(row), texts[row["id"]]) for row in run.rows}
        right[language] = run.count_right(answers)
    assert right["en"] > 0

    student = run.verdict.row("student")
    assert {name: score.text(student.examples) for name, score in student.scores.items()} == {
        "English accuracy": f"{right['en']} of 19",
        "accuracy in 2 other languages": f"{right['de'] + right['en-de']} of 38",
    }
    assert run.verdict.row("initial").name == "blip"


def test_both_sizes_cover_the_image_encoder(run):
    teacher = run.verdict.row("teacher")
    assert teacher.parameters == run.model.num_parameters()
    assert teacher.bytes == (run.project.root / "blip/model.safetensors").stat().st_size

    student = run.verdict.row("student")
    network = run.project.student(*run.overrides).network
    network_parameters = sum(parameter.numel() for parameter in network.parameters())
    assert student.parameters == network_parameters + run.model.vision_model.num_parameters()
    assert 4 * student.parameters < student.bytes < 4.2 * student.parameters
    assert any("no smaller" in caution for caution in run.verdict.cautions)


@pytest.fixture
def encoded_photographs(monkeypatch):
    """Collects the size of each photograph that BLIP's image encoder is given."""
    sizes = []
    encode = Patches.__call__

    def recording_encode(self, images):
        images = list(images)
        sizes.extend(image.size for image in images)
        return encode(self, images)

    monkeypatch.setattr(Patches, "__call__", recording_encode)
    return sizes


def test_both_are_timed_on_new_photographs_and_scored_from_the_cache(run, encoded_photographs, monkeypatch):
    teacher = run.task.teacher_spec.scored_teacher().load(check_cache(run.task).assets, CPU)
    student = run.task.student_spec.load_export(run.project.output / "model", CPU)
    for predictor in (teacher, student):
        predictor.predict(run.records[:2], Counter())
        assert not encoded_photographs
        predictor.infer(run.records[:2])
        assert encoded_photographs == [(48, 48)] * 2
        encoded_photographs.clear()

    # The student knows three languages, and is still timed on each question once.
    asked = []
    monkeypatch.setattr(student, "best_answer_ids", lambda records, questions, counts: asked.extend(questions))
    student.infer(run.records)
    assert asked == [record["text.en"] for record in run.records]
    assert sum(map(len, asked)) == run.task.metrics_spec.count_examples(run.records)


def test_after_an_edit_and_a_shuffle_blip_answers_only_the_edited_question(
    run, tmp_path, encoded_photographs, monkeypatch
):
    project = BlipProject(shutil.copytree(run.project.root, tmp_path / "copy"))
    asked = []
    answer_freely = BlipTeacher.answer_freely

    def recording_answer_freely(self, images, questions_by_image):
        asked.extend(questions_by_image)
        return answer_freely(self, images, questions_by_image)

    monkeypatch.setattr(BlipTeacher, "answer_freely", recording_answer_freely)
    edited_image = int(run.project.records("val", *run.overrides)[0]["image"])
    rows = project.rows("train.en.jsonl")
    next(row for row in rows if row["image"] == edited_image)["question"] = "Is it maybe?"
    next(row for row in rows if row["image"] != edited_image)["answer"] = "maybe"
    project.write_rows("train.en.jsonl", rows[::-1])
    project("cache", *run.overrides, "data.languages=en", "data.zero_shot=[]").ok()

    assert asked == [["Is it maybe?"]]
    assert not encoded_photographs


def test_a_stock_blip_is_asked_in_every_language(run):
    predictor = run.task.student_spec.load_any(str(run.project.root / "blip"), CPU)
    answers = {}
    for prediction in predictor.predict(run.records, Counter()):
        assert list(prediction) == ["en", "de", "en-de"]
        answers |= {answer["question_id"]: answer["answer"] for answer in prediction["en"]}
    assert answers == run.stock_answers
    assert predictor.info.parameters == run.model.num_parameters()

    with pytest.raises(UserError, match="is a bert, which cannot answer"):
        run.task.student_spec.load_any(str(run.project.output / "model/text_encoder"), CPU)


def test_a_cache_does_not_score_an_export_that_was_trained_on_its_scored_images(finished, finished_blip, exported):
    can_score_from = finished.task().student_spec.can_score_from
    assets = check_cache(finished.task()).assets
    assert can_score_from(assets, exported)
    assert not can_score_from(assets, finished_blip.output / "model")
    (exported / "trained_images.json").write_text('["1"]')
    assert not can_score_from(assets, exported)


def test_a_stock_lxmert_answers_from_its_head_as_teacher_and_by_itself(fresh):
    overrides = fresh.with_stock_teacher()
    fresh("cache", *overrides, "cache.dtype=float32").ok()
    task = fresh.task(*overrides, "cache.dtype=float32")
    teacher = task.teacher_spec.scored_teacher()
    stock = transformers.LxmertForQuestionAnswering.from_pretrained(fresh.root / "stock")
    tokenizer = transformers.AutoTokenizer.from_pretrained(fresh.root / "stock")
    predictor = task.student_spec.load_any(str(fresh.root / "stock"), CPU)

    for record in fresh.records("test", *overrides, "cache.dtype=float32"):
        regions = [torch.tensor(record[name])[None] for name in ("features", "boxes")]
        expected = []
        for question, text in zip(record["questions"], record["text.en"], strict=True):
            logits = stock(torch.tensor([tokenizer(text).input_ids]), *regions).question_answering_score
            expected.append({"question_id": question["id"], "answer": ANSWERS[logits.argmax()]})
        assert teacher.stored_prediction(record) == {"en": expected}
        assert predictor.predict([record], Counter())[0]["en"] == expected
    assert predictor.info.parameters == stock.num_parameters()
    assert predictor.info.runtime == "PyTorch fp32, from stored features"

    with pytest.raises(UserError, match="does not say which answers"):
        fresh.task(*overrides, "data.answers=null").student_spec.load_any(str(fresh.root / "stock"), CPU)


def test_an_image_text_model_is_scored_on_what_it_wrote_for_the_cache(blip):
    model, processor = save_llava()
    rows = blip.rows("test.en.jsonl")
    blip("run", *LLAVA).ok()

    right = 0
    for row in rows:
        photograph = Image.open(blip.data / f"images/{row['image']}.png")
        inputs = processor(text=f"<image> Answer: {row['question']} ", images=[photograph], return_tensors="pt")
        word = processor.decode(model.generate(**inputs, max_new_tokens=1)[0, -1:])
        right += word.lower().strip(".").removeprefix("the ") == row["answer"]
    teacher = Verdict.of(results_of(blip)).row("teacher")
    assert 0 < right == teacher.scores["accuracy"].correct
    assert teacher.parameters == model.num_parameters()


def test_only_a_recipe_with_a_teacher_has_its_row(fresh):
    assert fresh.task(*PLAIN).teacher_spec.scored_teacher() is None
    tuned = fresh.task("teacher.fine_tune=true", "teacher.model=unc-nlp/lxmert-base-uncased")
    assert tuned.teacher_spec.scored_teacher().name == "lxmert-base-uncased, fine-tuned"
    assert tuned.student_spec.pretrained_name() is None  # Its cross-modal layers are random.


RECORD = {
    "image": "7",
    "questions": [{"id": index, "gold": None, "answer_type": None} for index in range(3)],
    "text.en": ["How many?", "Is it red?", None],
    "text.de": ["Wie viele?", "Ist es rot?", "Wo?"],
    "text.en-de": [None, None, None],
}


def prediction_of(**answers_by_language):
    return {
        language: [{"question_id": index, "answer": answer} for index, answer in enumerate(answers)]
        for language, answers in answers_by_language.items()
    }


TEACHER = prediction_of(en=["2", "yes"])
STUDENT = prediction_of(en=["Two", "yes"], de=["two", "no", "left"])


def test_with_no_gold_answers_the_scores_are_against_the_teachers(fresh):
    metrics = fresh.task().metrics_spec
    references = metrics.teacher_references([RECORD], [TEACHER])
    scores = metrics.table_scores(references, [STUDENT])
    assert {name: (score.correct, score.examples) for name, score in scores.items()} == {
        "English accuracy": (2, 2),
        "accuracy in de": (1, 2),
    }
    assert metrics.teacher_references([RECORD, *references], [TEACHER, TEACHER]) is None


def test_a_disagreement_has_the_students_question_and_both_answers(fresh):
    record = RECORD | {"questions": [question | {"gold": [{"yes": 0.9}]} for question in RECORD["questions"]]}
    metrics = fresh.task().metrics_spec
    (disagreement,) = metrics.disagreements([record], [STUDENT], [TEACHER])
    assert disagreement.size == 0.9
    assert list(disagreement.texts.values()) == ["7", "Ist es rot?", "yes", "yes", "no"]
    assert metrics.table_scores([record], [TEACHER])["English accuracy"].correct is None


@pytest.mark.parametrize("languages", ["en,de", "de"])
def test_the_teachers_files_read_back_whichever_languages_the_student_has(fresh, languages):
    metrics = fresh.task(f"data.languages={languages}").metrics_spec
    metrics.write_predictions(Path(), "test", [TEACHER])
    assert metrics.read_predictions(Path, "test", [RECORD]) == [TEACHER]


def test_score_vqa_counts_a_few_answers_and_gives_a_percentage_of_many():
    gold = [{"id": index, "answer": "yes", "answer_type": "rare" if index < 3 else "usual"} for index in range(103)]
    Path("gold.json").write_text(json.dumps(gold))
    Path("given.json").write_text(
        json.dumps([{"id": row["id"], "answer": "yes" if row["id"] else "no"} for row in gold])
    )
    lines = dkd("score", "vqa", "given.json", "gold.json").ok().out.splitlines()
    assert lines == ["accuracy 99.03", "rare 2 of 3", "usual 100.00", "questions 103"]
