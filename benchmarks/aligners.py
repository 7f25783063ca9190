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
from dkd.tasks.vqa.data import sentences

LABELS = Path(__file__).parent / "labels/alignments.tsv"
SIZES = (100, 200, 400, 3000)


def read(files: Sequence[tuple[Path, str]], language: str) -> list[Pair]:
    pairs: list[Pair] = []
    for folder, pattern in files:
        english, other = (next(folder.glob(pattern.format(one))) for one in ("en", language))
        questions, texts = sentences.read_parallel_text(english, other, Counter())
        by_key = dict(zip((question.key for question in questions), texts, strict=True))
        pairs += [(question.text or "", by_key[question.key]) for question in sentences.read_sentences(english)]
    return pairs


def quality(labels: Sequence[Links], found: Sequence[str]) -> str:
    right = given = wanted = 0
    for label, line in zip(labels, found, strict=False):
        links = {(i, j) for i, j in Links.parse(line).sure if any(i == word for word, _ in label.sure)}
        right, given, wanted = right + len(links & label.sure), given + len(links), wanted + len(label.sure)
    return f"F1 {200 * right / (given + wanted):.0f}, precision {100 * right / given:.0f}"


def compare(pairs: list[Pair], labels: dict[int, Links], mixer: mixing.Mixer, work_folder: Path) -> None:
    first, rest = [pairs[number] for number in labels], [pair for n, pair in enumerate(pairs) if n not in labels]

    def score(aligner: str, text: list[Pair]) -> str:
        found = aligners.align(text, aligner, mixer.settings.encoder, work_folder)
        return f"  {aligner}: {quality(list(labels.values()), found)}"

    print(score("bert", first))
    for size in sorted({min(size, len(pairs)) for size in SIZES}):
        text = (first + rest)[:size]
        uses = aligners.mean_uses_of_a_word(text)
        print(f"{score('eflomal', text)} from {size:,} pairs, with {uses:.1f} uses of a word")


def mix(pairs: list[Pair], mixer: mixing.Mixer, work_folder: Path) -> None:
    mixed = mixer.mix(pairs, mixer.align(pairs, work_folder), work_folder, Counter())
    known = ({word for side in pair for word in words.token_texts(side)} for pair in pairs)
    invented = sum(word not in given for one, given in zip(mixed, known, strict=True) for word in one.words)
    assert all("".join(one.words) == "".join(one.text.split()) for one in mixed)
    scores = ", ".join(f"{name} {value:.1f}" for name, value in measures.mixedness([one.tags for one in mixed]).items())
    print(
        f"  {len(pairs):,} pairs by {aligners.choose_aligner('auto', pairs)}: {scores}, {invented} invented words",
        flush=True,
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
        mixer = mixing.Mixer(language, Codemix())
        mixer.fetch(with_encoder=True)
        with TemporaryDirectory() as folder:
            if labels := {
                int(row["line"]) - 1: Links.parse(row["links"]) for row in rows if row["language"] == language
            }:
                compare(pairs, labels, mixer, Path(folder))
            mix(pairs[:100], mixer, Path(folder))
            mix(pairs, mixer, Path(folder))


if __name__ == "__main__":
    main()
