"""A generated English-German corpus for trials and tests, with hyphens, apostrophes and quotation marks."""

import random
from itertools import product
from pathlib import Path

from dkd.io.storage import write_new

SIZES = {"train": 600, "val": 31, "test": 37}

_WHO = [
    ("A man", "Ein Mann"),
    ("A woman", "Eine Frau"),
    ("A child", "Ein Kind"),
    ("The dog", "Der Hund"),
    ("The cat", "Die Katze"),
    ("Anna's brother", "Annas Bruder"),
    ("A girl in a T-shirt", "Ein Mädchen im T-Shirt"),
]
_DOES = [("sits", "sitzt"), ("runs", "läuft"), ("sleeps", "schläft"), ("waits", "wartet"), ("plays", "spielt")]
_HOW = [("", ""), (" quietly", " leise"), (" alone", " allein"), (" again", " wieder")]
_WHERE = [
    ("", ""),
    (" in the park", " im Park"),
    (" on the street", " auf der Straße"),
    (" on the subway", " in der U-Bahn"),
    (' at the "Roma" café', " am Café „Roma“"),
]
_END = [(".", "."), (", and it rains.", ", und es regnet.")]


def write(folder: Path) -> list[Path]:
    """No sentence is in two splits. A file with other content is never replaced."""
    choices = list(product(_WHO, _DOES, _HOW, _WHERE, _END))
    generator = random.Random(0)
    choices.sort(key=lambda _: generator.random())  # Only `random()` is the same in every version of Python.
    texts = {}
    for split, size in SIZES.items():
        taken, choices = choices[:size], choices[size:]
        for side, language in enumerate(("en", "de")):
            lines = ("{} {}{}{}{}\n".format(*(words[side] for words in sentence)) for sentence in taken)
            texts[folder / f"{split}.{language}"] = "".join(lines).encode()
    return write_new(texts, "the sample")
