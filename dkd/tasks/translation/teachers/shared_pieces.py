"""Gives the student a translator's own pieces, as `loss.kd` needs, and maps the translator's ids to the student's."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np

from dkd.api import deferred_init, resolve_model
from dkd.tasks.translation.data.teacher_targets import NOT_SHARED
from dkd.tasks.translation.models.vocabulary import EOS, STUDENT_ONLY, Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.pieces import Piece, unigram_vocabulary
from dkd.translate.seq2seq import Seq2Seq

TOKEN_COUNT = "tokens with a distribution"
"""The key, in `counts`, of the number of target tokens for which the teacher gave a distribution."""
MILLIONTHS_OUTSIDE = "millionths outside"
"""The key, in `counts`, of the teacher's probability on pieces that the student lacks, summed over those tokens.

Counts are whole numbers, so the sum is kept in millionths.
"""


def translator_of(recipe: TranslationRecipe) -> Seq2Seq:
    """Returns `teacher.translator`, in the recipe's direction."""
    name = resolve_model(str(recipe.teacher.translator))
    return Seq2Seq(name, recipe.data.source, recipe.data.target, recipe.teacher.prefix)


def translators_vocabulary(
    translator: Seq2Seq, chunks: Iterable[Sequence[str]], languages: Sequence[str], *, trim: bool
) -> Vocabulary:
    """Returns a vocabulary of the translator's pieces. With `trim`, it keeps only the pieces that the lines use."""
    token_counts = Counter[int]()
    characters = set[str]()
    for lines in chunks:
        token_counts.update(chain.from_iterable(translator.target_ids(lines)))
        characters.update(*lines)

    piece_texts = _piece_texts(translator)
    piece_counts = Counter({Piece(piece_texts[token_id], token_id): count for token_id, count in token_counts.items()})
    if not trim:
        # Each piece that the lines do not use is counted once, which keeps it in the vocabulary as a rare piece.
        for token_id, text in enumerate(piece_texts):
            if text and token_id not in token_counts:
                piece_counts[Piece(text, token_id)] += 1
    # A character of the lines that is no piece of the translator's gets a piece that only the student has.
    for character in sorted(characters - set(piece_texts)):
        piece_counts[Piece(character, STUDENT_ONLY)] += 1
    return unigram_vocabulary(piece_counts, languages)


class SharedPieces:
    """Maps a translator's tokens to the student's tokens for the same text."""

    def __init__(self, translator: Seq2Seq, vocabulary: Vocabulary) -> None:
        self.translator = translator
        self.vocabulary = vocabulary

        student_ids = [vocabulary.tokenizer.token_to_id(text) for text in _piece_texts(translator)]
        self.student_ids = np.array([NOT_SHARED if token_id is None else token_id for token_id in student_ids])
        """The student's id for each of the translator's ids, or `NOT_SHARED`."""
        self.student_ids[translator.tokenizer.eos_token_id] = EOS

    def student_ids_of_outputs(self) -> np.ndarray:
        """Returns `student_ids` with an entry for each of the model's outputs, which may be more or fewer."""
        with deferred_init():  # Only the output layer's shape is needed, so no weight is read.
            output_size = self.translator.load(None).get_output_embeddings().weight.shape[0]

        student_ids = np.full(output_size, NOT_SHARED, np.int32)
        student_ids[: len(self.student_ids)] = self.student_ids[:output_size]
        return student_ids

    def has_every_piece(self) -> bool:
        """Returns whether the student has each piece of the translator's that stands for any text."""
        has_text = [bool(text) for text in _piece_texts(self.translator)]
        return NOT_SHARED not in self.student_ids[has_text]

    def to_student_sentence(self, teacher_ids: list[int]) -> list[int]:
        """Returns the translator's tokens in the student's ids, between `<s>` and `</s>`."""
        return [self.vocabulary.bos, *self.student_ids[teacher_ids].tolist(), EOS]

    def encode(self, lines: Sequence[str]) -> list[list[int] | None]:
        """Returns the translator's tokens for each line, in the student's ids.

        A line gets None if the student lacks one of those tokens, or if they do not decode to the very same line.
        """
        sentences: list[list[int] | None] = []
        for line, teacher_ids in zip(lines, self.translator.target_ids(lines), strict=True):
            student_ids = self.to_student_sentence(teacher_ids)
            spells_line = NOT_SHARED not in student_ids and self.vocabulary.decode([student_ids]) == [line]
            sentences.append(student_ids if spells_line else None)
        return sentences


def _piece_texts(translator: Seq2Seq) -> list[str]:
    """Returns the text that each of the translator's target tokens stands for, by id. An unused id gets ""."""
    tokenizer = translator.tokenizer
    has_target_vocab = getattr(tokenizer, "separate_vocabs", False)  # Some Marians do.
    vocab = tokenizer.target_encoder if has_target_vocab else tokenizer.get_vocab()
    vocab_size = max(vocab.values()) + 1
    tokens = [token or "" for token in tokenizer.convert_ids_to_tokens(list(range(vocab_size)))]

    if translator.is_student:
        return tokens
    return [token.replace("▁", " ") for token in tokens]  # SentencePiece writes a space as ▁.
