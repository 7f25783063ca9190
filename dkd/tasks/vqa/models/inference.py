"""Asks an exported student one question about one image, and draws where it looked."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from dkd.errors import UserError
from dkd.io.storage import atomic
from dkd.reporting.progress import log
from dkd.tasks.vqa.data.columns import shorten
from dkd.tasks.vqa.data.images.extractors import load_extractor
from dkd.tasks.vqa.data.images.names import PHOTOGRAPHS, image_name
from dkd.tasks.vqa.data.images.pixels import open_photograph
from dkd.tasks.vqa.data.images.regions import EXTRACTOR, Regions, RegionSource
from dkd.tasks.vqa.data.questions.reader import composed
from dkd.tasks.vqa.models.network import Outputs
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
        blank = Image.new("RGB", (regions.width, regions.height), "white")
        with atomic(picture) as scratch:
            drawn = draw_attention(open_photograph(Path(image)) if has_photograph else blank, regions.boxes, outputs)
            drawn.save(scratch, Image.registered_extensions()[picture.suffix.lower()])
    best = outputs.logits[0].sigmoid().topk(min(top, len(predictor.answers)))
    pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return {"answers": [{"answer": predictor.answers[place], "probability": value} for place, value in pairs]}


def _stored(source: RegionSource, image: str, description: Description) -> Regions:
    if (found := source.one(image_name(image))) is None:
        raise UserError(f"The image {image_name(image)} is not in those regions. Check its id, and --regions.")
    kind, regions = found
    description.regions.refuse_other(kind)
    return regions


def _computed(model: Path, photograph: Path, description: Description, device: torch.device) -> Regions:
    if not description.regions.extractor_digest:
        raise UserError(
            f"The student was trained on {description.regions}, which dkd cannot compute from a photograph. "
            "Give the image's id, and its stored features with --regions."
        )
    extractor = load_extractor(str(model.resolve() / EXTRACTOR))
    extractor.model.to(device)
    return extractor([open_photograph(photograph)])[0]


def draw_attention(photograph: Image.Image, boxes: np.ndarray, outputs: Outputs) -> Image.Image:
    """Each pixel is as bright as the most attended region that holds it. The first of all has a frame."""
    attention = outputs.scores[0, -1].softmax(dim=-1).mean(dim=0).numpy()
    corners = boxes.astype(float) * np.tile(photograph.size, 2)
    light = Image.new("L", photograph.size, 40)
    for region in attention.argsort():
        ImageDraw.Draw(light).rectangle(list(corners[region]), round(40 + 215 * attention[region] / attention.max()))
    drawn = Image.composite(photograph, Image.new("RGB", photograph.size), light)
    ImageDraw.Draw(drawn).rectangle(list(corners[attention.argmax()]), outline="red", width=1 + max(drawn.size) // 200)
    return drawn
