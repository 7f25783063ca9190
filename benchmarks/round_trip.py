"""How the student's tokenizer treats Multi30k, and lines up with the teacher's: python benchmarks/round_trip.py DIR"""

import sys
from pathlib import Path

from dkd.tasks.translation.data.corpus import Corpus
from dkd.tasks.translation.models.vocabulary import align
from dkd.tasks.translation.recipe import TranslationTeacherConfig
from dkd.tasks.translation.teachers.encoders import load_tokenizer
from dkd.tasks.translation.teachers.pieces import PieceCounter


def measure(root: Path, language: str) -> None:
    corpus = Corpus(root, "en", language, "Run `dkd data get multi30k DIR`.")
    training = [line.strip() for pair in corpus.pairs("train") for line in pair.values()]
    teacher = load_tokenizer(str(TranslationTeacherConfig().model))
    pieces = PieceCounter(teacher)
    pieces.count(training)
    vocabulary = pieces.vocabulary(["en", language])

    ours, theirs = vocabulary.tokenizer.encode_batch(training), teacher.encode_batch(training)
    aligned = sum(map(len, map(align, ours, theirs)))
    print(f"en-{language}: {len(vocabulary):,} pieces")
    print(f"  NST compares {aligned / sum(map(len, theirs)):.1%} of the teacher's tokens", end=", ")
    print(f"and {aligned / sum(map(len, ours)):.1%} of the student's")
    for split in ("val", "test_2016_flickr", "test_2017_flickr"):
        references = [pair["target"] for pair in corpus.pairs(split)]
        same = sum(map(str.__eq__, vocabulary.decode(vocabulary.encode(references)), references))
        print(f"  {split}: {same:,} of {len(references):,} references come back as they were")


if __name__ == "__main__":
    for target in ("de", "fr"):
        measure(Path(sys.argv[1]), target)
