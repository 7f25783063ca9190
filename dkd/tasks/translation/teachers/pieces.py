"""Makes the student's vocabulary from the training text: by BPE, or cut where a teacher's tokenizer cuts it.

Only the cuts are ever the teacher's. Each piece is the text as it was written, with the space before it, so nothing
that the teacher's tokenizer destroys is lost. A character with no piece is spelled in bytes.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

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

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# With a piece for each of these, a user's `</s>` or `<0x41>` is always spelled out, and stays text.
_ASCII = [chr(code) for code in range(0x20, 0x7F)]
_WORD = r" ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s"
_NEVER, _COUNT_OF_A_SPARE_CHARACTER = -1e4, 0.5


class PieceCounter:
    def __init__(self, teacher: Tokenizer) -> None:
        self.teacher, self.unknown = teacher, unknown_id(teacher)
        self.counts: Counter[tuple[str, int]] = Counter()
        """Of each piece with the teacher's token for it."""

    def count(self, lines: Iterable[str]) -> None:
        words = Counter(f" {word}" for line in lines for word in line.split(" "))
        encodings = self.teacher.encode_batch(list(words), add_special_tokens=False)
        for (word, times), encoding in zip(words.items(), encodings, strict=True):
            for piece in self._cut(word, encoding):
                self.counts[piece] += times

    def _cut(self, word: str, encoding: Encoding) -> Iterator[tuple[str, int]]:
        """What the teacher does not know, or drops at the word's end, is cut into characters."""
        start = 0
        for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if end > start:
                yield from _characters(word[start:end]) if token == self.unknown else [(word[start:end], token)]
                start = end
        yield from _characters(word[start:])

    def vocabulary(self, languages: Sequence[str]) -> Vocabulary:
        vocabulary = unigram_vocabulary(self.counts, languages, self.teacher.token_to_id)
        vocabulary.teacher_ids[[BOS, EOS]] = _frame(self.teacher)
        return vocabulary


def unigram_vocabulary(
    counted: Counter[tuple[str, int]], languages: Sequence[str], teachers: Callable[[str], int | None] = lambda _: None
) -> Vocabulary:
    """A unigram model of these counted pieces, each with the teacher's id. It cuts most words as the teacher does."""
    specials, times, teacher_ids = _specials(languages), Counter[str](), dict[str, int | None]()
    reserved = [*specials, *_BYTES]
    for (piece, token), count in counted.most_common():
        times[piece] += count
        teacher_ids.setdefault(piece, token)
    characters = sorted({*_ASCII, *(character for piece in times for character in piece)})
    counts = dict.fromkeys(characters, _COUNT_OF_A_SPARE_CHARACTER) | dict(times.most_common())
    total, taken = times.total() or 1, set(reserved)
    scored = [(piece, math.log(count / total)) for piece, count in counts.items() if piece not in taken]

    model = models.Unigram([*((piece, _NEVER) for piece in reserved), *scored], UNK, byte_fallback=True)
    tokenizer = _tokenizer(model, pre_tokenizers.Split(" ", "merged_with_next"), specials)
    found = (teacher_ids[piece] if piece in teacher_ids else teachers(piece) for piece, _ in scored)
    ids = [STUDENT_ONLY] * len(reserved) + [STUDENT_ONLY if token is None else token for token in found]
    return Vocabulary(tokenizer, np.array(ids, dtype=np.int32))


def bpe_vocabulary(chunks: Iterable[Sequence[str]], size: int, languages: Sequence[str]) -> Vocabulary:
    """Trained on the text alone. No piece joins letters with digits or marks, so none can look like a special token."""
    specials, words = _specials(languages), pre_tokenizers.Split(Regex(_WORD), "isolated")
    reserved, learner = [*specials, *_BYTES], _tokenizer(models.BPE(), words, [])
    room = size - len(reserved)
    trainer = trainers.BpeTrainer(vocab_size=room, initial_alphabet=_ASCII, limit_alphabet=room, show_progress=False)
    learner.train_from_iterator(chunks, trainer)
    learned = json.loads(learner.to_str())["model"]
    ids = {
        piece: number for number, piece in enumerate([*reserved, *sorted(learned["vocab"], key=learned["vocab"].get)])
    }
    model = models.BPE(ids, list(map(tuple, learned["merges"])), unk_token=SPECIALS[UNK], byte_fallback=True)
    return Vocabulary(_tokenizer(model, words, specials), np.full(len(ids), STUDENT_ONLY, np.int32))


def _specials(languages: Sequence[str]) -> list[str]:
    return [*SPECIALS, *map(language_token, languages)]


def _characters(text: str) -> list[tuple[str, int]]:
    """A word's space stays with its first character."""
    first = 2 if text.startswith(" ") else 1
    return [(piece, STUDENT_ONLY) for piece in (text[:first], *text[first:]) if piece]


def _tokenizer(model: models.Model, words: pre_tokenizers.PreTokenizer, specials: list[str]) -> Tokenizer:
    """Of stock parts, so that an export needs no dkd. A line's first word gets a space, like every other word."""
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Prepend(" ")])
    tokenizer.pre_tokenizer = words
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in specials])
    frame = [(SPECIALS[BOS], BOS), (SPECIALS[EOS], EOS)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=frame)
    return tokenizer


def _frame(teacher: Tokenizer) -> tuple[int, int]:
    """The tokens that the teacher puts before and after a sentence."""
    encoding = teacher.encode("a")
    first, last = (encoding.ids[end] if encoding.special_tokens_mask[end] else STUDENT_ONLY for end in (0, -1))
    return first, last
