"""The student's tokenizer, and how its tokens line up with the teacher's."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import numpy as np
from tokenizers import Encoding, Tokenizer

from dkd.translate.line_translator import language_token

BOS, PAD, EOS, UNK = range(4)
"""As in M2M-100, which CTranslate2's converter relies on. A cache of version 1 has the first two swapped."""
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
STUDENT_ONLY = -1
_TOKENIZER, _TEACHER_IDS = "tokenizer.json", "teacher_ids.npy"


def align(student: Encoding, teacher: Encoding) -> dict[int, int]:
    """Places in a student's sentence, each with the place of the last of the teacher's tokens that ends in it."""
    ends, pairs = [end for _, end in student.offsets[1:-1]], {}
    for place, ((_, end), is_special) in enumerate(zip(teacher.offsets, teacher.special_tokens_mask, strict=True)):
        if not is_special:
            pairs[1 + min(bisect_left(ends, end), len(ends) - 1)] = place
        elif place in (0, len(teacher) - 1):
            pairs[len(ends) + 1 if place else 0] = place
    return dict(sorted(pairs.items()))


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    teacher_ids: np.ndarray
    """For each student id, the teacher's whose embedding it starts from, or `STUDENT_ONLY`."""

    def __post_init__(self) -> None:
        self.tokenizer.encode_special_tokens = True  # A `</s>` in a user's sentence is text.

    def __len__(self) -> int:
        return len(self.teacher_ids)

    @property
    def bos(self) -> int:
        return cast(int, self.tokenizer.token_to_id(SPECIALS[BOS]))

    @property
    def pad(self) -> int:
        return cast(int, self.tokenizer.token_to_id(SPECIALS[PAD]))

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line as `<s> … </s>`."""
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(lines)]

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        return self.tokenizer.decode_batch(sentences)

    def start_of(self, language: str) -> int:
        return cast(int, self.tokenizer.token_to_id(language_token(language)))

    def save(self, folder: Path) -> None:
        self.tokenizer.save(str(folder / _TOKENIZER))
        np.save(folder / _TEACHER_IDS, self.teacher_ids)

    @classmethod
    def of_export(cls, folder: Path) -> Self:
        tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER))
        return cls(tokenizer, np.full(tokenizer.get_vocab_size(), STUDENT_ONLY, np.int32))

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(Tokenizer.from_file(str(folder / _TOKENIZER)), np.load(folder / _TEACHER_IDS))
