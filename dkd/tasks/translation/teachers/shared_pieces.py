"""A vocabulary of a translator's own pieces, which `loss.kd` needs, and the check that the two really agree."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from dkd.sdk.models.exports import place_of
from dkd.tasks.translation.models.vocabulary import EOS, STUDENT_ONLY, Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.pieces import unigram_vocabulary
from dkd.translate.seq2seq import Seq2Seq


def translator_of(recipe: TranslationRecipe) -> Seq2Seq:
    return Seq2Seq(
        place_of(str(recipe.teacher.translator)), recipe.data.source, recipe.data.target, recipe.teacher.prefix
    )


def pieces_of(translator: Seq2Seq) -> list[str]:
    """By id, as the text that each stands for. SentencePiece writes a space as ▁."""
    tokenizer = translator.tokenizer
    vocabulary = tokenizer.target_encoder if getattr(tokenizer, "separate_vocabs", False) else tokenizer.get_vocab()
    size = max(vocabulary.values()) + 1
    tokens = [token or "" for token in tokenizer.convert_ids_to_tokens(list(range(size)))]
    return tokens if translator.is_student else [token.replace("▁", " ") for token in tokens]


def translators_vocabulary(
    translator: Seq2Seq, chunks: Iterable[Sequence[str]], languages: Sequence[str], *, trim: bool
) -> Vocabulary:
    ids, characters = Counter[int](), set[str]()
    for lines in chunks:
        ids.update(token for sentence in translator.target_ids(lines) for token in sentence)
        characters.update(*lines)
    pieces = pieces_of(translator)
    counts = Counter({(pieces[token], token): times for token, times in ids.items()})
    unseen = [] if trim else [(piece, token) for token, piece in enumerate(pieces) if piece and token not in ids]
    counts.update([*unseen, *((character, STUDENT_ONLY) for character in sorted(characters - set(pieces)))])
    return unigram_vocabulary(counts, languages)


class SharedPieces:
    def __init__(self, translator: Seq2Seq, vocabulary: Vocabulary) -> None:
        self.translator, self.vocabulary = translator, vocabulary
        found = map(vocabulary.tokenizer.token_to_id, pieces_of(translator))
        self.student_ids = np.array([-1 if token is None else token for token in found])
        """For each of the teacher's ids, the student's for the same text, or -1."""
        self.student_ids[translator.tokenizer.eos_token_id] = EOS

    def as_students(self, ids: list[int]) -> list[int]:
        return [self.vocabulary.bos, *self.student_ids[ids].tolist(), EOS]

    def encode(self, lines: Sequence[str]) -> list[list[int] | None]:
        """Each line as the teacher cuts it, in the student's ids. None where those would not give back its text."""
        each = map(self.as_students, self.translator.target_ids(lines))
        pairs = zip(each, lines, strict=True)
        return [ids if min(ids) >= 0 and self.vocabulary.decode([ids]) == [line] else None for ids, line in pairs]
