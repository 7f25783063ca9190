"""A generated English-German corpus for trials and tests, with hyphens, apostrophes and quotation marks."""

import random
from itertools import product
from pathlib import Path

from dkd.api import write_new

SIZES = {"train": 600, "val": 31, "test": 37}

# Each phrase is given in these two languages.
_LANGUAGES = ("en", "de")
_SUBJECTS = [
    ("A man", "Ein Mann"),
    ("A woman", "Eine Frau"),
    ("A child", "Ein Kind"),
    ("The dog", "Der Hund"),
    ("The cat", "Die Katze"),
    ("Anna's brother", "Annas Bruder"),
    ("A girl in a T-shirt", "Ein Mädchen im T-Shirt"),
]
_VERBS = [("sits", "sitzt"), ("runs", "läuft"), ("sleeps", "schläft"), ("waits", "wartet"), ("plays", "spielt")]
_ADVERBS = [("", ""), (" quietly", " leise"), (" alone", " allein"), (" again", " wieder")]
_LOCATIONS = [
    ("", ""),
    (" in the park", " im Park"),
    (" on the street", " auf der Straße"),
    (" on the subway", " in der U-Bahn"),
    (' at the "Roma" café', " am Café „Roma“"),
]
_ENDINGS = [(".", "."), (", and it rains.", ", und es regnet.")]


def write(folder: Path) -> list[Path]:
    """Writes the corpus, in which no sentence is in two splits. A file with other content is never replaced."""
    sentences = list(product(_SUBJECTS, _VERBS, _ADVERBS, _LOCATIONS, _ENDINGS))
    rng = random.Random(0)
    sentences.sort(key=lambda _: rng.random())  # This shuffles. Unlike `shuffle`, it is the same in every Python.

    files = {}
    start = 0
    for split, size in SIZES.items():
        for side, language in enumerate(_LANGUAGES):
            lines = []
            for sentence in sentences[start : start + size]:
                subject, verb, adverb, location, ending = (phrase[side] for phrase in sentence)
                lines.append(f"{subject} {verb}{adverb}{location}{ending}\n")
            files[folder / f"{split}.{language}"] = "".join(lines).encode()
        start += size
    return write_new(files, "the sample")
