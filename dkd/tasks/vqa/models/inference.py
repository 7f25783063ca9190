"""Asks an exported student one question, or a file of questions. This is `dkd answer`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from dkd.api import Progress, UserError, atomic_write, log
from dkd.images.embedded import TableImages
from dkd.images.extractors import load_extractor
from dkd.images.names import PHOTOGRAPH_SUFFIXES, ImageNames, image_name
from dkd.images.photographs import Photographs
from dkd.images.pixels import open_photograph
from dkd.images.regions import EXTRACTOR, Regions, RegionSource
from dkd.images.table_photographs import TablePhotographs
from dkd.standalone.model import shorten
from dkd.tasks.vqa.data.questions.column_names import ColumnNames
from dkd.tasks.vqa.data.questions.layouts import own_images
from dkd.tasks.vqa.data.questions.reader import Question, compose_accents, read_questions
from dkd.tasks.vqa.models.base import Outputs
from dkd.tasks.vqa.models.drawing import attention_of, draw_attention, open_background
from dkd.tasks.vqa.models.predictor import VqaExport, VqaPredictor

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")


def ask(
    export_folder: Path,
    image: str,
    question: str,
    stored_regions: RegionSource | None,
    top_k: int,
    picture_path: Path | None,
    device: torch.device,
) -> dict[str, Any]:
    """Returns a student's likeliest answers to one question, with their probabilities.

    The result has one key, `answers`, whose entries each have an `answer` and a `probability`, the likeliest first.

    Args:
        export_folder: The export's folder.
        image: The path of a photograph. With `stored_regions`, it may be an image's id instead.
        question: The question, in any language.
        stored_regions: Where to find the image's features. Without this, they are computed from the photograph.
        top_k: How many answers to return.
        picture_path: Where to save a picture of the student's attention, if one is wanted.
        device: Where the student runs.
    """
    export = VqaExport.of(export_folder)
    whole_question = " ".join(compose_accents(question).split())
    if not whole_question:
        raise UserError("The question is empty. Give it in quotes, after the image.")
    if picture_path:
        _check_picture_path(picture_path, Path(image))
    question = shorten(whole_question, export.max_words)
    if question != whole_question:
        log.warning(f"The question is over-long, and is cut to: {question}")

    if stored_regions:
        regions = _read_regions(stored_regions, image, export)
    else:
        regions = _compute_regions(_extractor_folder(export_folder, export), Path(image), device)

    predictor = VqaPredictor.load(export_folder, device)
    counts: Counter[str] = Counter()
    (outputs,) = predictor.run([regions._asdict()], [[question]], counts)
    _warn_of_counts(counts)

    if picture_path:
        is_photograph = image.lower().endswith(PHOTOGRAPH_SUFFIXES) and Path(image).is_file()
        (picture,) = _draw_pictures(predictor, regions, Path(image) if is_photograph else None, outputs)
        with atomic_write(picture_path) as scratch_path:
            # The format is given, since Pillow would otherwise go by the scratch file's name.
            picture.save(scratch_path, Image.registered_extensions()[picture_path.suffix.lower()])

    probs = predictor.network.answer_probs(outputs.logits[0])
    top_probs, top_ids = probs.topk(min(top_k, len(predictor.answers)))
    answers = []
    for answer_id, prob in zip(top_ids.tolist(), top_probs.tolist(), strict=True):
        answers.append({"answer": predictor.answers[answer_id], "probability": prob})
    return {"answers": answers}


def ask_file(
    export_folder: Path,
    file: Path,
    columns: ColumnNames,
    images: Path | RegionSource,
    picture_folder: Path | None,
    device: torch.device,
) -> list[dict[str, Any]]:
    """Returns a student's best answer to each question of a file, in the file's order.

    Each row has a `question_id`, an `answer`, its `probability` and, unless the question is in English, a `language`.

    Args:
        export_folder: The export's folder.
        file: The file of questions.
        columns: The file's names for its columns.
        images: A folder of photographs, or stored regions. A file that brings its own images needs neither.
        picture_folder: A new folder for a picture of each question's attention, if those are wanted.
        device: Where the student runs.
    """
    export = VqaExport.of(export_folder)
    prefers_ids = not isinstance(images, Path) or images.exists()
    questions = _read_complete_questions(file, columns, prefers_ids)
    if picture_folder:
        _check_picture_folder(picture_folder)

    image_names = ImageNames(str(question.image) for question in questions)
    rows_by_image = defaultdict(list)
    for row, question in enumerate(questions):
        rows_by_image[image_names.key(str(question.image))].append(row)

    table_images = own_images(file, columns, prefers_ids=prefers_ids) if isinstance(images, Path) else None
    source = _checked_region_source(export_folder, export, table_images or images, image_names, questions)
    predictor = VqaPredictor.load(export_folder, device)
    load_regions = source.loader(device)

    results: list[dict[str, Any]] = [{} for _ in questions]
    counts: Counter[str] = Counter()
    with Progress("answer", "questions", len(questions)) as progress, ExitStack() as stack:
        scratch_folder = None
        if picture_folder:
            scratch_folder = stack.enter_context(atomic_write(picture_folder))
            scratch_folder.mkdir()

        for region_record in source.find(image_names):
            rows = rows_by_image[region_record["image"]]
            (regions,) = load_regions([region_record])
            texts = _shorten_questions([questions[row] for row in rows], export.max_words, counts)

            # The outputs come a batch at a time, in the order of `rows`, which are indices into `questions`.
            remaining_rows = iter(rows)
            for outputs in predictor.run([regions._asdict()], [texts], counts):
                batch_rows = list(islice(remaining_rows, len(outputs.logits)))
                for row, logits in zip(batch_rows, outputs.logits, strict=True):
                    results[row] = _best_answer(predictor, questions[row], logits)
                if scratch_folder:
                    photograph_path = region_record.get("path")  # Stored regions have no photograph.
                    pictures = _draw_pictures(predictor, regions, photograph_path, outputs)
                    for row, picture in zip(batch_rows, pictures, strict=True):
                        # A picture is named after its question's place in the file, counted from 1.
                        picture.save(scratch_folder / f"{row + 1}.jpg")
            progress.advance(len(rows))

    _warn_of_counts(counts)
    return results


def _check_picture_path(picture_path: Path, photograph: Path) -> None:
    if picture_path.resolve() == photograph.resolve() or picture_path.suffix.lower() not in _PICTURE_SUFFIXES:
        raise UserError(
            f"Cannot save the picture as {picture_path}. Name a .png or .jpg file that is not the photograph."
        )


def _check_picture_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder. With a file of questions, --picture names a new one.")


def _read_complete_questions(file: Path, columns: ColumnNames, prefers_ids: bool) -> list[Question]:
    """Reads a file of questions, and refuses a row with no text or no image.

    A translation may leave its image out, and then gets the image of another row with the same id.
    """
    questions = read_questions(file, columns, prefers_ids=prefers_ids)
    images_by_id = {question.key: question.image for question in questions if question.image}

    complete_questions = []
    for question in questions:
        image = question.image or images_by_id.get(question.key)
        if not question.text:
            raise question.missing_value_error("question")
        if not image:
            raise question.missing_value_error("image")
        complete_questions.append(replace(question, image=image))
    return complete_questions


def _shorten_questions(questions: list[Question], max_words: int, counts: Counter[str]) -> list[str]:
    """Returns the questions' texts, cut to the student's limit, and counts those that were cut."""
    texts = []
    for question in questions:
        text = shorten(str(question.text), max_words)
        counts["over-long questions cut"] += text != question.text
        texts.append(text)
    return texts


def _extractor_folder(export_folder: Path, export: VqaExport) -> str:
    """Returns the folder of the export's own feature extractor, and refuses a student that has none."""
    if not export.regions.extractor_digest:
        raise UserError(
            f"The student was trained on {export.regions}, which dkd cannot compute from a photograph. "
            "Give the image's id, and its stored features with --regions."
        )
    return str(export_folder.resolve() / EXTRACTOR)


def _compute_regions(extractor_folder: str, photograph: Path, device: torch.device) -> Regions:
    extractor = load_extractor(extractor_folder)
    extractor.model.to(device)
    (regions,) = extractor([open_photograph(photograph)])
    return regions


def _read_regions(source: RegionSource, image: str, export: VqaExport) -> Regions:
    """Reads one image's stored regions, and refuses features of another kind than the student's."""
    kind_and_regions = source.read_image(image_name(image))
    if kind_and_regions is None:
        raise UserError(f"The image {image_name(image)} is not in those regions. Check its id, and --regions.")
    kind, regions = kind_and_regions
    export.regions.refuse_other(kind)
    return regions


def _checked_region_source(
    export_folder: Path,
    export: VqaExport,
    images: Path | TableImages | RegionSource,
    image_names: ImageNames,
    questions: list[Question],
) -> RegionSource:
    """Returns the source of the regions.

    It checks that the source has every question's image, and the kind of features that the student was trained on.
    """
    source: RegionSource
    if isinstance(images, Path | TableImages):
        option = "--images"
        extractor = _extractor_folder(export_folder, export)
        if isinstance(images, Path):
            source = Photographs(images, extractor)
        else:
            source = TablePhotographs(images.table.parent, extractor, tables=[images])
        _, available_images = source.check(image_names)
    else:
        option = "--regions"
        source = images
        kind, available_images = source.check(image_names)
        export.regions.refuse_other(kind)

    for question in questions:
        if image_names.key(str(question.image)) not in available_images:
            raise UserError(
                f"{question.location}: the image {question.image} has no {source.content_name}. Check it, and {option}."
            )
    return source


def _best_answer(predictor: VqaPredictor, question: Question, logits: torch.Tensor) -> dict[str, Any]:
    """Returns one row of `ask_file`'s results."""
    prob, answer_id = predictor.network.answer_probs(logits).max(dim=0)
    result = {"question_id": question.id, "answer": predictor.answers[int(answer_id)], "probability": prob.item()}
    if not question.is_english:
        result["language"] = question.language
    return result


def _draw_pictures(
    predictor: VqaPredictor, regions: Regions, photograph_path: Path | None, outputs: Outputs
) -> Iterator[Image.Image]:
    """Yields a picture of the student's attention for each of its `outputs` about one image."""
    background = open_background(photograph_path, regions.width, regions.height)
    boxes = predictor.network.attended_boxes(regions.boxes)
    neutral_scores = predictor.neutral_scores(regions._asdict())
    for scores in outputs.attention_scores:
        yield draw_attention(background, boxes, attention_of(scores, neutral_scores))


def _warn_of_counts(counts: Counter[str]) -> None:
    """Logs each count that is not 0, such as the number of questions that were cut, or of unknown tokens."""
    for name, count in counts.items():
        if count:
            log.warning(f"{name}: {count}")
