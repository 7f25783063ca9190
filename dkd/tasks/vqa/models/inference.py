"""Asks an exported student one question, or a file of them."""

from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from dkd.errors import UserError
from dkd.images.extractors import load_extractor
from dkd.images.names import PHOTOGRAPHS, ImageNames, image_name
from dkd.images.photographs import Photographs
from dkd.images.pixels import open_photograph
from dkd.images.regions import EXTRACTOR, Regions, RegionSource
from dkd.io.storage import atomic
from dkd.reporting.progress import Progress, log
from dkd.tasks.vqa.data.columns import shorten
from dkd.tasks.vqa.data.questions.column_names import ColumnNames
from dkd.tasks.vqa.data.questions.reader import Question, composed, read_questions
from dkd.tasks.vqa.models.drawing import attention_of, draw_attention
from dkd.tasks.vqa.models.predictor import Description, VqaPredictor


def ask(
    model: Path, image: str, question: str, stored: RegionSource | None, top: int, picture: Path | None, device: Any
) -> dict[str, Any]:
    description, whole = Description.of(model), " ".join(composed(question).split())
    if not whole:
        raise UserError("The question is empty. Give it in quotes, after the image.")
    is_the_input = picture and picture.resolve() == Path(image).resolve()
    if picture and (is_the_input or picture.suffix.lower() not in (".png", ".jpg", ".jpeg")):
        raise UserError(f"Cannot save the picture as {picture}. Name a .png or .jpg file that is not the photograph.")
    if (text := shorten(whole, description.max_words)) != whole:
        log.warning(f"The question is over-long, and is cut to: {text}")
    regions = _stored(stored, image, description) if stored else _computed(model, Path(image), description, device)
    predictor, counts = VqaPredictor.load(model, device), Counter[str]()
    (outputs,) = predictor.run([regions._asdict()], [[text]], counts)
    for what, number in (+counts).items():
        log.warning(f"{what}: {number}")
    if picture:
        has_photograph = image.lower().endswith(PHOTOGRAPHS) and Path(image).is_file()
        with atomic(picture) as scratch:
            under = open_photograph(Path(image)) if has_photograph else _blank(regions)
            attention = attention_of(outputs.scores[0], predictor.neutral_scores(regions._asdict()))
            drawn = draw_attention(under, predictor.boxes(regions.boxes), attention)
            drawn.save(scratch, Image.registered_extensions()[picture.suffix.lower()])
    best = predictor.probabilities(outputs.logits[0]).topk(min(top, len(predictor.answers)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return {"answers": [{"answer": predictor.answers[place], "probability": value} for place, value in pairs]}


def ask_file(
    model: Path, file: Path, columns: ColumnNames, source: Path | RegionSource, pictures: Path | None, device: Any
) -> list[dict[str, Any]]:
    """The best answer to each row, in the file's order. `source` is a folder of photographs, or stored regions."""
    description, rows = Description.of(model), read_questions(file, columns)
    images = {row.key: row.image for row in rows if row.image}  # A translation may leave its image out.
    rows = [replace(row, image=row.image or images.get(row.key)) for row in rows]
    if lacking := next((row for row in rows if not (row.text and row.image)), None):
        raise lacking.lacks("image" if lacking.text else "question")
    if pictures and pictures.exists() and (not pictures.is_dir() or any(pictures.iterdir())):
        raise UserError(f"{pictures} is not an empty folder. With a file of questions, --picture names a new one.")
    names, by_image = ImageNames(str(row.image) for row in rows), defaultdict(list)
    for number, row in enumerate(rows):
        by_image[names.key(str(row.image))].append(number)
    source = _source_for(model, description, source, names, {key: rows[own[0]] for key, own in by_image.items()})
    predictor, load, counts = VqaPredictor.load(model, device), source.loader(device), Counter[str]()
    answers: list[dict[str, Any]] = [{} for _ in rows]
    with Progress("answer", "questions", len(rows)) as progress, atomic(pictures) if pictures else nullcontext() as out:
        if out:
            out.mkdir()
        for found in source.find(names):
            numbers, (regions,) = by_image[found["image"]], load([found])
            texts = [shorten(str(rows[number].text), description.max_words) for number in numbers]
            counts["over-long questions cut"] += sum(
                rows[n].text != text for n, text in zip(numbers, texts, strict=True)
            )
            batches = predictor.run([regions._asdict()], [texts], counts)
            neutral = predictor.neutral_scores(regions._asdict()) if out else None
            each = (one for outputs in batches for one in zip(outputs.logits, outputs.scores, strict=True))
            for number, (logits, scores) in zip(numbers, each, strict=True):
                probability, place = predictor.probabilities(logits).max(dim=0)
                answer = {"answer": predictor.answers[int(place)], "probability": probability.item()}
                answers[number] = {"question_id": rows[number].id} | answer
                if not rows[number].is_english:
                    answers[number]["language"] = rows[number].language
                if out:
                    under = open_photograph(found["path"]) if "path" in found else _blank(regions)
                    drawn = draw_attention(under, predictor.boxes(regions.boxes), attention_of(scores, neutral))
                    drawn.save(out / f"{number + 1}.jpg")
            progress.advance(len(numbers))
    for what, number in (+counts).items():
        log.warning(f"{what}: {number}")
    return answers


def _source_for(
    model: Path, description: Description, given: Path | RegionSource, names: ImageNames, firsts: dict[str, Question]
) -> RegionSource:
    """It has every image, as features of the student's kind."""
    source = Photographs(given, _extractor(model, description)) if isinstance(given, Path) else given
    kind, found = source.check(names)
    if not isinstance(given, Path):
        description.regions.refuse_other(kind)
    if missing := next((question for image, question in firsts.items() if image not in found), None):
        option = "--images" if isinstance(given, Path) else "--regions"
        raise UserError(f"{missing.place}: the image {missing.image} has no {source.lacks}. Check it, and {option}.")
    return source


def _blank(regions: Regions) -> Image.Image:
    return Image.new("RGB", (regions.width, regions.height), "white")


def _stored(source: RegionSource, image: str, description: Description) -> Regions:
    if (found := source.one(image_name(image))) is None:
        raise UserError(f"The image {image_name(image)} is not in those regions. Check its id, and --regions.")
    kind, regions = found
    description.regions.refuse_other(kind)
    return regions


def _extractor(model: Path, description: Description) -> str:
    if not description.regions.extractor_digest:
        raise UserError(
            f"The student was trained on {description.regions}, which dkd cannot compute from a photograph. "
            "Give the image's id, and its stored features with --regions."
        )
    return str(model.resolve() / EXTRACTOR)


def _computed(model: Path, photograph: Path, description: Description, device: torch.device) -> Regions:
    extractor = load_extractor(_extractor(model, description))
    extractor.model.to(device)
    return extractor([open_photograph(photograph)])[0]
