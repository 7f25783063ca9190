"""Draws the teacher's and the student's attention side by side on a photograph."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image

from dkd.api import Assets, ReportSection, UserError
from dkd.images.names import ImageNames
from dkd.tasks.vqa.analysis.probes import english_first, languages_of
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.metrics.accuracy import stored_gold
from dkd.tasks.vqa.models.drawing import NEUTRAL_QUESTION, attention_of, draw_attention, open_background
from dkd.tasks.vqa.models.predictor import VqaPredictor
from dkd.tasks.vqa.recipe import ENGLISH
from dkd.tasks.vqa.teachers.base import Teacher
from dkd.tasks.vqa.teachers.column import TeacherColumn

_NUM_IMAGES = 4
_THUMBNAIL_SIZE = (360, 360)

_CaptionedPicture = tuple[Image.Image, str]


def attention_section(
    student: VqaPredictor,
    teacher_column: TeacherColumn | None,
    assets: Assets | None,
    records: list[ImageRecord],
    corpus: Corpus,
) -> ReportSection:
    """Returns the section that shows where the teacher and the student look, with a row of pictures for each image.

    It takes the first question of each of the first images, so that none is chosen for how it looks.
    """
    records = records[:_NUM_IMAGES]
    if student.network.has_attention_sinks:
        text = "The attention that the question adds to an empty question's, three quarters of the way up BLIP."
    else:
        text = "The CLS token's attention in the last cross-modal layer, as a mean over its heads."
    text += " A brighter region had more, and the brightest has a frame."

    teacher = _load_teacher_if_present(teacher_column, assets, student.device)
    if teacher_column and not teacher:
        text += " The teacher is left out, because it or the run's cache is not on this machine."
    elif teacher and teacher.needs_photographs():
        text += " The teacher is left out, because it does not attend to these regions."
        teacher = None

    paths = _find_photographs(records, corpus)
    if any(record["image"] not in paths for record in records):
        text += " To draw on the photographs, give their folder as data.images."

    rows = [_draw_row(student, teacher, record, paths.get(record["image"]), corpus) for record in records]
    return ReportSection("attention", "Attention", text, pictures=rows)


def _load_teacher_if_present(
    teacher_column: TeacherColumn | None, assets: Assets | None, device: torch.device
) -> Teacher | None:
    """Returns the teacher, or None if the run has none, or if the teacher or the cache is not on this machine."""
    if not (teacher_column and assets):
        return None
    try:
        return teacher_column.load(assets, device)
    except UserError:
        return None


def _find_photographs(records: list[ImageRecord], corpus: Corpus) -> dict[str, Path]:
    """Returns the path of each record's photograph, by its image, where that is on this machine."""
    images_by_name = {str(record.get("name", record["image"])): record["image"] for record in records}
    try:
        names = ImageNames(images_by_name)
        paths = corpus.photographs(corpus.data.extractor).paths(names)
        return {image: paths[names.key(name)] for name, image in images_by_name.items() if names.key(name) in paths}
    except UserError:
        return {}


def _draw_row(
    student: VqaPredictor, teacher: Teacher | None, record: ImageRecord, path: Path | None, corpus: Corpus
) -> list[_CaptionedPicture]:
    """Returns one image's pictures: the photograph, the teacher's attention, and the student's in each language."""
    photograph = open_background(path, record["width"], record["height"])
    photograph.thumbnail(_THUMBNAIL_SIZE)

    caption = f"image {record['image']}"
    gold = stored_gold(record["questions"][0])
    if gold and any(gold.scores):
        caption += f"\ngold: {', '.join(gold.scores)}"
    row = [(photograph, caption)]

    if teacher:
        english_question = _first_question_in_english(record, corpus)
        if english_question:
            row.append(_draw_teacher(teacher, record, photograph, english_question))

    for language in english_first(languages_of(record)):
        question = record[text_column(language)][0]
        if question:
            row.append(_draw_student(student, record, photograph, question, language))
    return row


def _draw_teacher(teacher: Teacher, record: ImageRecord, photograph: Image.Image, question: str) -> _CaptionedPicture:
    """Returns a captioned picture of where the teacher looks when it answers this English question.

    The neutral question is asked too. BLIP attends to a few blank patches (attention sinks) whatever it is asked, so
    its attention for that question is subtracted.
    """
    outputs = teacher.answer(teacher.encode_images([record]), [[question, NEUTRAL_QUESTION]], Counter())
    scores, neutral_scores = torch.from_numpy(outputs.arrays["scores"])  # [layers, heads, regions] each
    has_attention_sinks = teacher.comparable_student == "blip"
    attention = attention_of(scores, neutral_scores if has_attention_sinks else None)

    picture = draw_attention(photograph, record["boxes"], attention)
    return picture, f"teacher, {ENGLISH}: {outputs.answers[0]}\n{question}"


def _draw_student(
    student: VqaPredictor, record: ImageRecord, photograph: Image.Image, question: str, language: str
) -> _CaptionedPicture:
    """Returns a picture of where the student looks for this question, with its answer in the caption."""
    (outputs,) = student.run([record], [[question]], Counter())
    answer = student.answers[int(outputs.logits.argmax())]
    attention = attention_of(outputs.attention_scores[0], student.neutral_scores(record))

    picture = draw_attention(photograph, student.network.attended_boxes(record["boxes"]), attention)
    return picture, f"student, {language}: {answer}\n{question}"


def _first_question_in_english(record: ImageRecord, corpus: Corpus) -> str | None:
    """Returns the English text of a record's first question, if there is one.

    A run that is not scored in English has that text only in its corpus, which may not be on this machine.
    """
    if text_column(ENGLISH) in record:
        return record[text_column(ENGLISH)][0]

    question_id = record["questions"][0]["id"]
    with suppress(UserError):
        for questions_by_image in corpus.splits.values():
            for question in questions_by_image.get(record["image"], []):
                if question.id == question_id and question.is_english:
                    return question.text
    return None
