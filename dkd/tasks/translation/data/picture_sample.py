"""A generated corpus in which only a picture tells how a word is translated.

Each sentence is about one thing with a name of its own, such as "the kobimu bat". The name is in no other sentence, so
text cannot tell whether that bat flies. The bank's pictures of the thing can.
"""

import io
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

from dkd.io.storage import write_new

SIZES = {"train": 600, "val": 90, "test": 120}
SENSES = {
    "bat": ("die Fledermaus", "den Schläger"),
    "crane": ("den Kranich", "den Kran"),
    "seal": ("die Robbe", "das Siegel"),
}
_COLOURS = dict(zip(product(SENSES, (0, 1)), ("red", "cyan", "yellow", "blue", "lime", "magenta"), strict=True))
_WHO = [("A man", "Ein Mann"), ("A woman", "Eine Frau"), ("A child", "Ein Kind")]
_DOES = [("sees", "sieht"), ("finds", "findet"), ("paints", "malt")]


def write(folder: Path) -> list[Path]:
    """Each thing has two pictures for the bank, and a scored sentence also has its own."""
    chance, files, captions = random.Random(0), dict[str, bytes](), ["image,caption"]
    names = ["".join(sounds) for sounds in product(*["bdfgkmprtz", "aiou"] * 3)]
    names.sort(key=lambda _: chance.random())  # Only `random()` is the same in every version of Python.

    def below(limit: int) -> int:
        return int(limit * chance.random())

    def picture(name: str, word: str, sense: int, caption: str) -> str:
        image, file, x, y = Image.new("RGB", (32, 32), "black"), io.BytesIO(), below(12), below(12)
        ImageDraw.Draw(image).ellipse((x, y, x + 16 + below(5), y + 16 + below(5)), _COLOURS[word, sense])
        image.save(file, "BMP")
        files[f"images/{name}.bmp"] = file.getvalue()
        captions.append(f"{name}.bmp,{caption}")
        return f"{name}.bmp"

    for split, size in SIZES.items():
        lines = {end: list[str]() for end in ("en", "de", "given")}
        things = [(names.pop(), [*SENSES][number % 3], number // 3 % 2) for number in range(size)]
        shown = [
            [picture(f"{name}-{copy}", word, sense, f"This is the {name} {word}.") for copy in (1, 2)]
            for name, word, sense in things
        ]
        for number, (name, word, sense) in enumerate(things):
            who, does = _WHO[below(3)], _DOES[below(3)]
            lines["en"].append(f"{who[0]} {does[0]} the {name} {word}.")
            lines["de"].append(f"{who[1]} {does[1]} {SENSES[word][sense]}.")
            unrelated = 3 * below(size // 3) + (number + 1 + below(2)) % 3  # A search also finds other things.
            lines["given"].append("\t".join([shown[number][0], shown[unrelated][1]][:: 1 - 2 * below(2)]))
            if split != "train":
                picture(name, word, sense, lines["en"][-1])
        files |= {f"{split}.{end}": "".join(f"{line}\n" for line in own).encode() for end, own in lines.items()}
    files["captions.csv"] = "".join(f"{line}\n" for line in captions).encode()
    return write_new({folder / name: content for name, content in files.items()}, "the sample")
