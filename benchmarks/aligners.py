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

from dkd.codemix import aligners, measures
from dkd.codemix.links import Links, Pair
from dkd.codemix.mixing import Mixer
from dkd.codemix.settings import Codemix
from dkd.codemix.words import token_texts
from dkd.tasks.vqa.data import sentences

LABELS = Path(__file__).parent / "labels/alignments.tsv"
LANGUAGES = ("de", "bn", "ru", "zh", "hi")
TEXT_SIZES = (100, 200, 400, 3000)
"""eflomal is scored after learning from each of these numbers of pairs."""


def read_pairs(folder: Path, patterns: Sequence[str], language: str) -> list[Pair]:
    """Reads the files that match each pattern, in English's order. `{}` in a pattern stands for a language."""
    pairs = []
    for pattern in patterns:
        english_path = next(folder.glob(pattern.format("en")))
        translation_path = next(folder.glob(pattern.format(language)))
        questions, texts = sentences.read_parallel_text(english_path, translation_path, Counter())
        translation_by_key = {question.key: text for question, text in zip(questions, texts, strict=True)}
        for question in sentences.read_sentences(english_path):
            pairs.append((question.text or "", translation_by_key[question.key]))
    return pairs


def read_labels(language: str) -> dict[int, Links]:
    """Returns the labelled links of a language, by the index of their pair."""
    with LABELS.open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["language"] == language]
    return {int(row["line"]) - 1: Links.parse(row["links"]) for row in rows}


def describe_quality(labels: Sequence[Links], alignments: Sequence[str]) -> str:
    """Scores the sure links of the first alignments. Only the English words that have a label count."""
    num_correct = 0
    num_predicted = 0
    num_labelled = 0
    for label, alignment in zip(labels, alignments, strict=False):
        labelled_sources = {source for source, _ in label.sure}
        links = {(source, target) for source, target in Links.parse(alignment).sure if source in labelled_sources}
        num_correct += len(links & label.sure)
        num_predicted += len(links)
        num_labelled += len(label.sure)

    f1 = 200 * num_correct / (num_predicted + num_labelled)
    return f"F1 {f1:.0f}, precision {100 * num_correct / num_predicted:.0f}"


def compare_aligners(pairs: list[Pair], labels: dict[int, Links], encoder: str, work_folder: Path) -> None:
    """Prints the encoder's score, and eflomal's on texts of several sizes that begin with the labelled pairs."""
    labelled_pairs = [pairs[index] for index in labels]
    unlabelled_pairs = [pair for index, pair in enumerate(pairs) if index not in labels]

    def score(aligner: str, text: list[Pair]) -> str:
        alignments = aligners.align(text, aligner, encoder, work_folder)
        return f"  {aligner}: {describe_quality(list(labels.values()), alignments)}"

    print(score("bert", labelled_pairs))
    for size in sorted({min(size, len(pairs)) for size in TEXT_SIZES}):
        text = (labelled_pairs + unlabelled_pairs)[:size]
        uses = aligners.mean_uses_of_a_word(text)
        print(f"{score('eflomal', text)} from {size:,} pairs, with {uses:.1f} uses of a word")


def mix_and_describe(pairs: list[Pair], mixer: Mixer, work_folder: Path) -> None:
    """Prints how mixed the text becomes, and how many of its words are in neither sentence of their pair."""
    mixes = mixer.mix(pairs, mixer.align(pairs, work_folder), work_folder, Counter())

    num_invented = 0
    for (english, translation), mix in zip(pairs, mixes, strict=True):
        assert "".join(mix.words) == "".join(mix.text.split())
        known_words = {*token_texts(english), *token_texts(translation)}
        num_invented += sum(word not in known_words for word in mix.words)

    scores = measures.mixedness([mix.tags for mix in mixes])
    summary = ", ".join(f"{name} {value:.1f}" for name, value in scores.items())
    aligner = aligners.choose_aligner("auto", pairs)
    print(f"  {len(pairs):,} pairs by {aligner}: {summary}, {num_invented} invented words", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xgqa", type=Path)
    parser.add_argument("flores", type=Path)
    arguments = parser.parse_args()

    for language in LANGUAGES:
        print(language)
        if language == "hi":  # xGQA has no Hindi.
            pairs = read_pairs(arguments.flores, ["devtest.{}*"], language)
        else:
            pairs = read_pairs(arguments.xgqa, ["{}/train_48.json*", "{}/dev.json*"], language)
        labels = read_labels(language)
        mixer = Mixer(language, Codemix())
        mixer.fetch(with_encoder=True)

        with TemporaryDirectory() as scratch:
            if labels:
                compare_aligners(pairs, labels, mixer.settings.encoder, Path(scratch))
            mix_and_describe(pairs[:100], mixer, Path(scratch))
            mix_and_describe(pairs, mixer, Path(scratch))


if __name__ == "__main__":
    main()
