"""A generated corpus in which only a picture tells how a word is translated.

Each sentence is about one thing with a name of its own, such as "the kobimu bat". The name is in no other sentence, so
text cannot tell whether that bat flies. The bank's pictures of the thing can.
"""

import io
import random
from itertools import product
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from dkd.api import write_new

SIZES = {"train": 600, "val": 90, "test": 120}
SENSES = {
    "bat": ("die Fledermaus", "den Schläger"),
    "crane": ("den Kranich", "den Kran"),
    "seal": ("die Robbe", "das Siegel"),
}
"""The two German translations of each ambiguous word."""
_COLOURS = {"bat": ("red", "cyan"), "crane": ("yellow", "blue"), "seal": ("lime", "magenta")}
"""The colour that shows each of an ambiguous word's two senses in a picture."""
_SUBJECTS = [("A man", "Ein Mann"), ("A woman", "Eine Frau"), ("A child", "Ein Kind")]
_VERBS = [("sees", "sieht"), ("finds", "findet"), ("paints", "malt")]


class _Thing(NamedTuple):
    name: str
    word: str
    sense: int
    """The index of the word's meaning in `SENSES`: 0 or 1."""


def write(folder: Path) -> list[Path]:
    """Writes the corpus. Each thing has two pictures for the bank, and each scored sentence has one more."""
    generator = _Generator()
    for split, size in SIZES.items():
        generator.add_split(split, size)
    generator.add_text("captions.csv", ["image,caption", *generator.caption_rows])
    return write_new({folder / name: content for name, content in generator.files.items()}, "the sample")


class _Generator:
    """Collects the corpus's files. All of them come from one random stream, so the order of its draws matters."""

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.caption_rows: list[str] = []
        self._rng = random.Random(0)

        syllables = [consonant + vowel for consonant, vowel in product("bdfgkmprtz", "aiou")]
        self._unused_names = ["".join(name) for name in product(syllables, repeat=3)]
        # This shuffles the names. `shuffle` itself may give another order in another version of Python.
        self._unused_names.sort(key=lambda _: self._rng.random())

    def add_text(self, name: str, lines: list[str]) -> None:
        self.files[name] = "".join(f"{line}\n" for line in lines).encode()

    def add_split(self, split: str, size: int) -> None:
        """Adds a split's sentences, their pictures, and the lists of pictures that a search would have given."""
        words = list(SENSES)
        # The things cycle through the three words, and each group of three has the other sense than the last.
        things = [_Thing(self._unused_names.pop(), words[index % 3], index // 3 % 2) for index in range(size)]

        bank_pictures = []
        for thing in things:
            caption = f"This is the {thing.name} {thing.word}."
            bank_pictures.append([self._add_picture(f"{thing.name}-{copy}", thing, caption) for copy in (1, 2)])

        english = []
        german = []
        search_results = []
        for index, thing in enumerate(things):
            english_subject, german_subject = _SUBJECTS[self._random_below(3)]
            english_verb, german_verb = _VERBS[self._random_below(3)]
            english.append(f"{english_subject} {english_verb} the {thing.name} {thing.word}.")
            german.append(f"{german_subject} {german_verb} {SENSES[thing.word][thing.sense]}.")

            # A search also finds other things, so each list has a picture for another word, before or after.
            # Adding 1 or 2 to the index picks one of the other two words, within any group of three things.
            unrelated_group = self._random_below(size // 3)
            unrelated_word = (index + 1 + self._random_below(2)) % 3
            pictures = [bank_pictures[index][0], bank_pictures[3 * unrelated_group + unrelated_word][1]]
            if self._random_below(2):
                pictures.reverse()
            search_results.append("\t".join(pictures))

            # A scored sentence also has a picture of its own, with that sentence as its caption.
            if split != "train":
                self._add_picture(thing.name, thing, caption=english[-1])

        self.add_text(f"{split}.en", english)
        self.add_text(f"{split}.de", german)
        self.add_text(f"{split}.given", search_results)

    def _add_picture(self, stem: str, thing: _Thing, caption: str) -> str:
        """Draws an ellipse in the colour of the thing's sense, and returns the picture's file name."""
        left = self._random_below(12)
        top = self._random_below(12)
        right = left + 16 + self._random_below(5)
        bottom = top + 16 + self._random_below(5)
        image = Image.new("RGB", (32, 32), "black")
        ImageDraw.Draw(image).ellipse((left, top, right, bottom), _COLOURS[thing.word][thing.sense])

        content = io.BytesIO()
        image.save(content, "BMP")
        name = f"{stem}.bmp"
        self.files[f"images/{name}"] = content.getvalue()
        self.caption_rows.append(f"{name},{caption}")
        return name

    def _random_below(self, limit: int) -> int:
        """Returns a random whole number from 0 to `limit - 1`."""
        return int(limit * self._rng.random())  # Only `random()` is the same in every version of Python.
