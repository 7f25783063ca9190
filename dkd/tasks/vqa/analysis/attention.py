"""The teacher's and the student's attention, side by side on a photograph."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import torch
from PIL import Image

from dkd.errors import UserError
from dkd.images.names import ImageNames
from dkd.images.photographs import Photographs
from dkd.images.pixels import open_photograph
from dkd.reporting.sections import ReportSection
from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets
from dkd.tasks.vqa.analysis.probes import languages_of
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.metrics.accuracy import Gold
from dkd.tasks.vqa.models.blip.network import BlipStudent
from dkd.tasks.vqa.models.drawing import NEUTRAL_QUESTION, attention_of, draw_attention
from dkd.tasks.vqa.models.predictor import VqaPredictor
from dkd.tasks.vqa.recipe import ENGLISH
from dkd.tasks.vqa.teachers.column import TeacherColumn

_IMAGES, _PIXELS = 4, 360


def section(
    student: VqaPredictor, column: TeacherColumn | None, assets: Assets | None, records: list[Record], corpus: Corpus
) -> ReportSection:
    """The first question of each of the first images, so that none is chosen for how it looks."""
    teacher, paths = None, dict[str, Path]()
    text = "The CLS token's attention in the last cross-modal layer, as a mean over its heads. "
    if isinstance(student.network, BlipStudent):
        text = "The attention that the question adds to an empty question's, three quarters of the way up BLIP. "
    text += "A brighter region had more, and the brightest has a frame."
    with suppress(UserError):
        teacher = column.load(assets, student.device) if column and assets else None
    with suppress(UserError):
        names = {str(record.get("name", record["image"])): record["image"] for record in records[:_IMAGES]}
        wanted = ImageNames(names)
        found = Photographs(corpus.file(corpus.data.images), corpus.data.extractor).paths(wanted)
        paths = {image: found[wanted.key(name)] for name, image in names.items() if wanted.key(name) in found}
    if column and not teacher:
        text += " The teacher is left out, because it or the run's cache is not on this machine."
    elif teacher and teacher.needs_photographs():
        teacher, text = None, f"{text} The teacher is left out, because it does not attend to these regions."
    if any(record["image"] not in paths for record in records[:_IMAGES]):
        text += " To draw on the photographs, give their folder as data.images."

    rows = []
    for record in records[:_IMAGES]:
        path = paths.get(record["image"])
        photograph = open_photograph(path) if path else Image.new("RGB", (record["width"], record["height"]), "white")
        photograph.thumbnail((_PIXELS, _PIXELS))
        languages = sorted(languages_of([record]), key=lambda language: (language != ENGLISH, language))
        gold = ", ".join(Gold(*record["questions"][0]["gold"] or [{}]).scores)
        row = [(photograph, f"image {record['image']}" + (f"\ngold: {gold}" if gold else ""))]
        if teacher and (english := _english(record, corpus)):
            taught = teacher.answer(teacher.see([record]), [[english, NEUTRAL_QUESTION]], Counter())
            scores, neutral = torch.from_numpy(taught.arrays["scores"])
            drawn = draw_attention(
                photograph, record["boxes"], attention_of(scores, neutral if teacher.student == "blip" else None)
            )
            row.append((drawn, f"teacher, {ENGLISH}: {taught.answers[0]}\n{english}"))
        for language in languages:
            if question := record[text_column(language)][0]:
                (outputs,) = student.run([record], [[question]], Counter())
                attention = attention_of(outputs.scores[0], student.neutral_scores(record))
                drawn = draw_attention(photograph, student.boxes(record["boxes"]), attention)
                row.append((drawn, f"student, {language}: {student.answers[int(outputs.logits.argmax())]}\n{question}"))
        rows.append(row)
    return ReportSection("attention", "Attention", text, pictures=rows)


def _english(record: Record, corpus: Corpus) -> str | None:
    """A run that is not scored in English has it only in its corpus."""
    if text_column(ENGLISH) in record:
        return record[text_column(ENGLISH)][0]
    with suppress(UserError):
        questions = (question for images in corpus.splits.values() for question in images.get(record["image"], []))
        return next(
            (
                question.text
                for question in questions
                if question.id == record["questions"][0]["id"] and question.is_english
            ),
            None,
        )
    return None
