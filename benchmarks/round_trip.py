"""Measures how well the student's tokenizer keeps Multi30k's text, and lines up with the teacher's.

python benchmarks/round_trip.py DIR
"""

import sys
from pathlib import Path

from dkd.tasks.translation.data.corpus import Corpus
from dkd.tasks.translation.models.vocabulary import align
from dkd.tasks.translation.recipe import TranslationTeacherConfig
from dkd.tasks.translation.teachers.encoders import load_encoder_tokenizer
from dkd.tasks.translation.teachers.pieces import PieceCounter


def measure(root: Path, language: str) -> None:
    """Builds the vocabulary from English into `language` as the cache job does, and prints its figures."""
    corpus = Corpus.in_folder(root, "en", language)
    training_lines = [line.strip() for pair in corpus.pairs("train") for line in pair.values()]
    teacher_tokenizer = load_encoder_tokenizer(str(TranslationTeacherConfig().model))
    piece_counter = PieceCounter(teacher_tokenizer)
    piece_counter.count(training_lines)
    vocabulary = piece_counter.vocabulary(["en", language])
    print(f"en-{language}: {len(vocabulary):,} pieces")

    student_encodings = vocabulary.tokenizer.encode_batch(training_lines)
    teacher_encodings = teacher_tokenizer.encode_batch(training_lines)
    num_aligned = 0
    for student_encoding, teacher_encoding in zip(student_encodings, teacher_encodings, strict=True):
        num_aligned += len(align(student_encoding, teacher_encoding))
    teacher_share = num_aligned / sum(map(len, teacher_encodings))
    student_share = num_aligned / sum(map(len, student_encodings))
    print(f"  NST compares {teacher_share:.1%} of the teacher's tokens, and {student_share:.1%} of the student's")

    for split in ("val", "test_2016_flickr", "test_2017_flickr"):
        references = [pair["target"] for pair in corpus.pairs(split)]
        decoded_texts = vocabulary.decode(vocabulary.encode(references))
        num_same = sum(text == reference for text, reference in zip(decoded_texts, references, strict=True))
        print(f"  {split}: {num_same:,} of {len(references):,} references come back as they were")


if __name__ == "__main__":
    for target in ("de", "fr"):
        measure(Path(sys.argv[1]), target)
