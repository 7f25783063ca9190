"""Scores both aligners, and mixes each whole text: python benchmarks/aligners.py XGQA FLORES

`labels/alignments.tsv` has model-labelled links of English nouns and adjectives, in dkd's tokens. A line is counted
from 1, in FLORES's devtest, or in xGQA's train_48 and then its dev.
"""

import argparse
import csv
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from dkd.codemix import aligners, measures, mixing, words
from dkd.codemix.links import Links, Pair
from dkd.codemix.settings import Codemix
from dkd.distributed.ranks import join
from dkd.distributed.workers import Workers
from dkd.tasks.vqa.data import sentences

LABELS = Path(__file__).parent / "labels/alignments.tsv"
SIZES = (100, 200, 400, 3000)


def read(files: Sequence[tuple[Path, str]], language: str) -> list[Pair]:
    pairs: list[Pair] = []
    for folder, pattern in files:
        english, other = (next(folder.glob(pattern.format(one))) for one in ("en", language))
        questions, texts = sentences.read_both(english, other, Counter())
        by_key = dict(zip((question.key for question in questions), texts, strict=True))
        pairs += [(question.text or "", by_key[question.key]) for question in sentences.read(english)]
    return pairs


def quality(labels: Sequence[Links], found: Sequence[str]) -> str:
    right = given = wanted = 0
    for label, line in zip(labels, found, strict=False):
        links = {(i, j) for i, j in Links.parse(line).sure if any(i == word for word, _ in label.sure)}
        right, given, wanted = right + len(links & label.sure), given + len(links), wanted + len(label.sure)
    return f"F1 {200 * right / (given + wanted):.0f}, precision {100 * right / given:.0f}"


def compare(pairs: list[Pair], labels: dict[int, Links], mixer: mixing.Mixer) -> None:
    first, rest = [pairs[number] for number in labels], [pair for n, pair in enumerate(pairs) if n not in labels]

    def score(aligner: str, text: list[Pair]) -> str:
        found = aligners.align(text, aligner, mixer.settings.encoder, mixer.workers, mixer.folder)
        return f"  {aligner}: {quality(list(labels.values()), found)}"

    print(score("bert", first))
    for size in sorted({min(size, len(pairs)) for size in SIZES}):
        text = (first + rest)[:size]
        print(f"{score('eflomal', text)} from {size:,} pairs, with {aligners.repeats(text):.1f} uses of a word")


def mix(pairs: list[Pair], mixer: mixing.Mixer) -> None:
    mixed = mixer.mix(pairs, mixer.align(pairs), Counter())
    known = ({word for side in pair for word in words.texts(side)} for pair in pairs)
    invented = sum(word not in given for one, given in zip(mixed, known, strict=True) for word in one.words)
    assert all("".join(one.words) == "".join(one.text.split()) for one in mixed)
    scores = ", ".join(f"{name} {value:.1f}" for name, value in measures.mixedness([one.tags for one in mixed]).items())
    print(
        f"  {len(pairs):,} pairs by {aligners.choose('auto', pairs)}: {scores}, {invented} invented words", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xgqa", type=Path)
    parser.add_argument("flores", type=Path)
    folders = parser.parse_args()
    questions = [(folders.xgqa, f"{{}}/{name}.json*") for name in ("train_48", "dev")]
    with LABELS.open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    for language in ("de", "bn", "ru", "zh", "hi"):
        print(language)
        pairs = read([(folders.flores, "devtest.{}*")] if language == "hi" else questions, language)
        mixing.fetch(language, Codemix(), encoder=True)
        with TemporaryDirectory() as folder:
            mixer = mixing.Mixer(language, Codemix(), Workers(join()), Path(folder))
            if labels := {
                int(row["line"]) - 1: Links.parse(row["links"]) for row in rows if row["language"] == language
            }:
                compare(pairs, labels, mixer)
            mix(pairs[:100], mixer)
            mix(pairs, mixer)


if __name__ == "__main__":
    main()
