"""Generated pictures of coloured shapes, with questions in English, German and a mix, for trials and tests."""

import io
import json
import random
from itertools import product
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from dkd.api import write_new

TEST_IMAGES = 7
_GERMAN_COLOURS = {"red": "rot", "green": "grün", "blue": "blau", "yellow": "gelb"}
_GERMAN_SHAPES = {"circle": "der Kreis", "square": "das Quadrat"}


class _Scene(NamedTuple):
    """A picture of one shape, in one of four corners."""

    colour: str
    shape: str
    is_on_right: bool
    is_at_bottom: bool


class _SampleQuestion(NamedTuple):
    texts: dict[str, str]
    """The question in each language."""
    answer: str
    answer_type: str = "other"


def write(folder: Path) -> list[Path]:
    """Writes the pictures and a JSONL file for each split and language. A file with other content is never replaced.

    German has no questions about a quarter of the training images.
    """
    scenes = [_Scene(*choices) for choices in product(_GERMAN_COLOURS, _GERMAN_SHAPES, (False, True), (False, True))]
    rng = random.Random(0)
    scenes.sort(key=lambda _: rng.random())  # Only `random()` is the same in every version of Python.
    colours = list(_GERMAN_COLOURS)

    files: dict[Path, bytes] = {}
    for image_id, scene in enumerate(scenes, 1):
        files[folder / "images" / f"{image_id}.png"] = _draw(scene)
        split = "test" if image_id <= TEST_IMAGES else "train"
        lacks_german = split == "train" and image_id % 4 == 0
        guessed_colour = colours[image_id % len(colours)]

        for index, question in enumerate(_questions_about(scene, guessed_colour)):
            for language, text in question.texts.items():
                if language == "de" and lacks_german:
                    continue
                row = {"id": 10 * image_id + index, "question": text}  # An image has fewer than 10 questions.
                if language == "en":
                    row |= {"image": image_id, "answer": question.answer, "answer_type": question.answer_type}

                path = folder / f"{split}.{language}.jsonl"
                line = json.dumps(row, ensure_ascii=False) + "\n"
                files[path] = files.get(path, b"") + line.encode()
    return write_new(files, "the sample")


def _questions_about(scene: _Scene, guess: str) -> list[_SampleQuestion]:
    """Asks for the shape's colour, kind and side, and whether its colour is the `guess`."""
    shape = scene.shape
    german_shape = _GERMAN_SHAPES[shape]
    german_article = german_shape.split()[0]
    mixed_shape = f"{german_article} {shape}"

    asks_colour = {
        "en": f"What colour is the {shape}?",
        "de": f"Welche Farbe hat {german_shape}?",
        "en-de": f"Welche colour hat {mixed_shape}?",
    }
    asks_shape = {"en": "Which shape is it?", "de": "Welche Form ist es?", "en-de": "Welche shape ist es?"}
    asks_side = {"en": f"Where is the {shape}?", "de": f"Wo ist {german_shape}?", "en-de": f"Wo ist {mixed_shape}?"}
    asks_guess = {"en": f"Is it {guess}?", "de": f"Ist es {_GERMAN_COLOURS[guess]}?", "en-de": f"Ist es {guess}?"}
    return [
        _SampleQuestion(asks_colour, scene.colour),
        _SampleQuestion(asks_shape, shape),
        _SampleQuestion(asks_side, "right" if scene.is_on_right else "left"),
        _SampleQuestion(asks_guess, "yes" if guess == scene.colour else "no", answer_type="yes/no"),
    ]


def _draw(scene: _Scene) -> bytes:
    """Returns a scene as a PNG file."""
    # The picture is 48 pixels square, and the shape fills one quarter of it, 2 pixels in from the edges.
    left = 22 if scene.is_on_right else 2
    top = 22 if scene.is_at_bottom else 2
    box = (left, top, left + 23, top + 23)

    image = Image.new("RGB", (48, 48))
    if scene.shape == "circle":
        ImageDraw.Draw(image).ellipse(box, scene.colour)
    else:
        ImageDraw.Draw(image).rectangle(box, scene.colour)

    content = io.BytesIO()
    image.save(content, "PNG", compress_level=0)  # Compressed bytes differ between versions of zlib.
    return content.getvalue()
