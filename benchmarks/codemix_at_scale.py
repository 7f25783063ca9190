"""Times `dkd data codemix` with eflomal on generated questions, all distinct: python benchmarks/codemix_at_scale.py"""

import argparse
import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

FRAMES = (
    "What color is the {a} {n} next to the {n}?",
    "Is there a {a} {n} on the {n}?",
    "Which {n} is to the left of the {a} {n}?",
    "Does the {n} behind the {n} look {a} and {a}?",
    "Who is holding the {n} near the {a} {n}?",
)
ADJECTIVES = ["red", "green", "white", "black", "small", "large", "old", "wooden", "empty", "clean", "dirty", "tall"]
NOUNS = ["man", "woman", "dog", "cat", "table", "chair", "car", "bus", "tree", "window", "plate", "lamp", "bag", "door"]
RARE_NOUNS = 15000
SYLLABLES = [consonant + vowel for consonant in "bcdglmnprst" for vowel in "aeiou"]


def generate_pairs(count: int) -> dict[str, str]:
    """Returns distinct English questions, each with its translation into an invented language.

    That language spells each word backwards, has no articles, and puts the first word last.
    """
    rng = random.Random(0)
    nouns = NOUNS + ["".join(rng.choices(SYLLABLES, k=3)) + "r" for _ in range(RARE_NOUNS)]
    zipf_cumulative_weights = list(accumulate(1 / rank for rank in range(1, len(nouns) + 1)))

    pairs: dict[str, str] = {}
    while len(pairs) < count:
        english_words = []
        for template in rng.choice(FRAMES).removesuffix("?").split():
            adjective = rng.choice(ADJECTIVES)
            (noun,) = rng.choices(nouns, cum_weights=zipf_cumulative_weights)
            english_words.append(template.format(a=adjective, n=noun))

        reordered_words = english_words[1:] + english_words[:1]
        translated_words = [f"{word[::-1]}o".lower() for word in reordered_words if word not in ("the", "a")]
        pairs[" ".join(english_words) + "?"] = " ".join(translated_words) + "?"
    return pairs


def write_corpus(folder: Path, count: int) -> None:
    """Writes `en.jsonl` and `eo.jsonl`."""
    pairs = generate_pairs(count)
    for name, texts in {"en.jsonl": list(pairs), "eo.jsonl": list(pairs.values())}.items():
        lines = [json.dumps({"id": index, "question": text}) + "\n" for index, text in enumerate(texts)]
        (folder / name).write_text("".join(lines))


def resident_bytes(process: psutil.Process) -> int:
    """Returns the resident memory of a process and all its descendants."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        memory = member.as_dict(["memory_info"])["memory_info"]  # It is None for a process that has just ended.
        if memory:
            total += memory.rss
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=int, nargs="?", default=250_000)
    parser.add_argument("--ranks", default="2")
    arguments = parser.parse_args()

    options = ["--lang=eo", "--aligner=eflomal", "--out=mixed.jsonl", f"--ranks={arguments.ranks}"]
    command = [sys.executable, "-m", "dkd", "data", "codemix", "en.jsonl", "eo.jsonl", *options]
    peak_bytes = 0
    with TemporaryDirectory() as folder:
        write_corpus(Path(folder), arguments.pairs)
        start_time = time.time()
        with subprocess.Popen(command, cwd=folder) as job:
            while job.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    peak_bytes = max(peak_bytes, resident_bytes(psutil.Process(job.pid)))
                time.sleep(0.1)

    print(f"{time.time() - start_time:.0f} s, and {peak_bytes / 1e9:.2f} GB at most, in all processes together")
    sys.exit(job.returncode)


if __name__ == "__main__":
    main()
