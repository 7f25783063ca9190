"""Generated pictures of coloured shapes, with questions in English, German and a mix, for trials and tests."""

import io
import json
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

from dkd.io.storage import write_new

TEST_IMAGES = 7
_COLOURS = {"red": "rot", "green": "grün", "blue": "blau", "yellow": "gelb"}
_SHAPES = {"circle": "der Kreis", "square": "das Quadrat"}
_CORNERS = list(product((0, 1), repeat=2))


def write(folder: Path) -> list[Path]:
    """German has no questions about a quarter of the training images. A file with other content is never replaced."""
    scenes = list(product(_COLOURS, _SHAPES, _CORNERS))
    generator = random.Random(0)
    scenes.sort(key=lambda _: generator.random())  # Only `random()` is the same in every version of Python.
    files: dict[Path, bytes] = {}
    for number, (colour, shape, corner) in enumerate(scenes, 1):
        split = "test" if number <= TEST_IMAGES else "train"
        files[folder / "images" / f"{number}.png"] = _picture(colour, shape, corner)
        guess = list(_COLOURS)[number % len(_COLOURS)]
        for place, (texts, answer, kind) in enumerate(_questions(colour, shape, corner, guess)):
            for language, text in zip(("en", "de", "en-de"), texts, strict=True):
                row = {"id": 10 * number + place, "question": text}
                row |= {"image": number, "answer": answer, "answer_type": kind} if language == "en" else {}
                if language != "de" or split == "test" or number % 4:
                    path = folder / f"{split}.{language}.jsonl"
                    files[path] = files.get(path, b"") + json.dumps(row, ensure_ascii=False).encode() + b"\n"
    return write_new(files, "the sample")


def _questions(colour: str, shape: str, corner: tuple[int, ...], guess: str) -> list[tuple[list[str], str, str]]:
    german = _SHAPES[shape]
    mixed = f"{german.split()[0]} {shape}"
    asks_colour = [f"What colour is the {shape}?", f"Welche Farbe hat {german}?", f"Welche colour hat {mixed}?"]
    asks_guess = [f"Is it {guess}?", f"Ist es {_COLOURS[guess]}?", f"Ist es {guess}?"]
    return [
        (asks_colour, colour, "other"),
        (["Which shape is it?", "Welche Form ist es?", "Welche shape ist es?"], shape, "other"),
        ([f"Where is the {shape}?", f"Wo ist {german}?", f"Wo ist {mixed}?"], ("left", "right")[corner[0]], "other"),
        (asks_guess, "yes" if guess == colour else "no", "yes/no"),
    ]


def _picture(colour: str, shape: str, corner: tuple[int, ...]) -> bytes:
    image, content = Image.new("RGB", (48, 48)), io.BytesIO()
    left, top = (2 + 20 * side for side in corner)
    draw = ImageDraw.Draw(image)
    (draw.ellipse if shape == "circle" else draw.rectangle)((left, top, left + 23, top + 23), colour)
    image.save(content, "PNG", compress_level=0)  # Compressed bytes differ between versions of zlib.
    return content.getvalue()
