"""Makes the student's vocabulary from the training text: by BPE, or cut where a teacher's tokenizer cuts it.

Only the cuts are ever the teacher's. Each piece is the text as it was written, with the space before it, so nothing
that the teacher's tokenizer destroys is lost. A character with no piece is spelled in bytes.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import (
    AddedToken,
    Encoding,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from dkd.tasks.translation.models.vocabulary import BOS, EOS, SPECIALS, STUDENT_ONLY, UNK, Vocabulary
from dkd.tasks.translation.teachers.encoders import unknown_id
from dkd.translate.line_translator import language_token

_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_PRINTABLE_ASCII = [chr(code) for code in range(0x20, 0x7F)]
"""Each of these always has a piece, so that a user's `</s>` or `<0x41>` is spelled out, and stays text."""
_WORD_PATTERN = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s"
"""A run of letters, of digits or of marks, with the space before it. BPE merges only within a run."""
_RESERVED_LOG_PROB = -1e4
"""The score of a special or a byte token in a unigram model. It is so low that no text is ever cut into one."""
_SPARE_CHARACTER_COUNT = 0.5
"""The count given to a character that never was a piece by itself."""


class Piece(NamedTuple):
    """A piece of the training text, with the teacher's token for it."""

    text: str
    teacher_id: int
    """This is `STUDENT_ONLY` where the teacher has no token for the text."""


class PieceCounter:
    """Counts the pieces that a text encoder's tokenizer cuts a text into, and makes a vocabulary of them."""

    def __init__(self, teacher_tokenizer: Tokenizer) -> None:
        self.teacher_tokenizer = teacher_tokenizer
        self.unknown_id = unknown_id(teacher_tokenizer)
        self.counts = Counter[Piece]()

    def count(self, lines: Iterable[str]) -> None:
        """Adds the pieces of some lines to the counts. Each distinct word is tokenized once."""
        # Each word gets a space before it, as it does in the student's tokenizer.
        word_counts = Counter(f" {word}" for line in lines for word in line.split(" "))
        encodings = self.teacher_tokenizer.encode_batch(list(word_counts), add_special_tokens=False)
        for (word, count), encoding in zip(word_counts.items(), encodings, strict=True):
            for piece in self._pieces_of(word, encoding):
                self.counts[piece] += count

    def vocabulary(self, languages: Sequence[str]) -> Vocabulary:
        """Returns the vocabulary of the pieces counted so far, with a token for each of the `languages`."""
        vocabulary = unigram_vocabulary(self.counts, languages, self.teacher_tokenizer.token_to_id)

        # <s> and </s> start from the tokens that the teacher puts before and after a sentence, if it puts any.
        # Encoding any short text shows which tokens those are.
        sentence = self.teacher_tokenizer.encode("a")
        if sentence.special_tokens_mask[0]:
            vocabulary.teacher_ids[BOS] = sentence.ids[0]
        if sentence.special_tokens_mask[-1]:
            vocabulary.teacher_ids[EOS] = sentence.ids[-1]
        return vocabulary

    def _pieces_of(self, word: str, encoding: Encoding) -> Iterator[Piece]:
        """Yields a word's pieces. What the teacher does not know, or drops at the end, is cut into characters."""
        start = 0
        for token_id, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if end <= start:  # This token is a further byte of a character that is already in the last piece.
                continue
            if token_id == self.unknown_id:
                yield from _character_pieces(word[start:end])
            else:
                yield Piece(word[start:end], token_id)
            start = end
        yield from _character_pieces(word[start:])


def _character_pieces(text: str) -> list[Piece]:
    """Cuts a text into characters. A word's space stays with its first character."""
    first_length = 2 if text.startswith(" ") else 1
    characters = [text[:first_length], *text[first_length:]]
    return [Piece(character, STUDENT_ONLY) for character in characters if character]


def unigram_vocabulary(
    piece_counts: Counter[Piece],
    languages: Sequence[str],
    find_teacher_id: Callable[[str], int | None] = lambda _: None,
) -> Vocabulary:
    """Returns a unigram model of the counted pieces, which cuts most words as the teacher does.

    Every character gets a piece too. `find_teacher_id` gives the teacher's id for a character that was never counted.
    """
    text_counts = Counter[str]()
    teacher_id_by_text: dict[str, int] = {}
    for piece, count in piece_counts.most_common():
        text_counts[piece.text] += count
        teacher_id_by_text.setdefault(piece.text, piece.teacher_id)  # A text gets its commonest token.
    total_count = text_counts.total() or 1

    # The ids go to the special tokens, the bytes, the characters, and then the other pieces by frequency.
    special_tokens = _special_tokens(languages)
    reserved_tokens = [*special_tokens, *_BYTE_TOKENS]
    characters = sorted({*_PRINTABLE_ASCII, *"".join(text_counts)})
    # A character that was counted as a piece keeps its own count. Any other gets a small one.
    counts = dict.fromkeys(characters, _SPARE_CHARACTER_COUNT) | dict(text_counts.most_common())
    for token in reserved_tokens:
        # A counted piece may spell a reserved token, and must not get a second id.
        counts.pop(token, None)

    scored_pieces = [(token, _RESERVED_LOG_PROB) for token in reserved_tokens]
    teacher_ids = [STUDENT_ONLY] * len(reserved_tokens)
    for text, frequency in counts.items():
        scored_pieces.append((text, math.log(frequency / total_count)))
        teacher_id = teacher_id_by_text[text] if text in teacher_id_by_text else find_teacher_id(text)
        teacher_ids.append(STUDENT_ONLY if teacher_id is None else teacher_id)

    model = models.Unigram(scored_pieces, UNK, byte_fallback=True)
    tokenizer = _build_tokenizer(model, pre_tokenizers.Split(" ", "merged_with_next"), special_tokens)
    return Vocabulary(tokenizer, np.array(teacher_ids, dtype=np.int32))


def bpe_vocabulary(chunks: Iterable[Sequence[str]], size: int, languages: Sequence[str]) -> Vocabulary:
    """Learns a BPE vocabulary of at most `size` tokens from chunks of lines, with no teacher.

    No piece joins letters with digits or marks, so none can look like a special token.
    """
    special_tokens = _special_tokens(languages)
    reserved_tokens = [*special_tokens, *_BYTE_TOKENS]
    pre_tokenizer = pre_tokenizers.Split(Regex(_WORD_PATTERN), "isolated")

    learned_size = size - len(reserved_tokens)
    trainer = trainers.BpeTrainer(
        vocab_size=learned_size, initial_alphabet=_PRINTABLE_ASCII, limit_alphabet=learned_size, show_progress=False
    )
    learner = _build_tokenizer(models.BPE(), pre_tokenizer, special_tokens=[])
    learner.train_from_iterator(chunks, trainer)
    # The learned pieces and merges are read from the JSON, to build a model that has the reserved tokens too.
    learned_model = json.loads(learner.to_str())["model"]

    # The learned pieces keep their order, after the reserved tokens.
    learned_pieces = sorted(learned_model["vocab"], key=learned_model["vocab"].get)
    vocab = {piece: token_id for token_id, piece in enumerate([*reserved_tokens, *learned_pieces])}
    merges = [tuple(merge) for merge in learned_model["merges"]]
    model = models.BPE(vocab, merges, unk_token=SPECIALS[UNK], byte_fallback=True)

    tokenizer = _build_tokenizer(model, pre_tokenizer, special_tokens)
    return Vocabulary(tokenizer, np.full(len(vocab), STUDENT_ONLY, np.int32))


def _special_tokens(languages: Sequence[str]) -> list[str]:
    return [*SPECIALS, *map(language_token, languages)]


def _build_tokenizer(
    model: models.Model, pre_tokenizer: pre_tokenizers.PreTokenizer, special_tokens: list[str]
) -> Tokenizer:
    """Builds the student's tokenizer from stock parts only, so that an export needs no dkd."""
    tokenizer = Tokenizer(model)
    # A line's first word gets a space, like every other word. The decoder strips it again.
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Prepend(" ")])
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])

    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special_tokens])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[(SPECIALS[BOS], BOS), (SPECIALS[EOS], EOS)]
    )
    return tokenizer
