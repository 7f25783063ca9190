"""Holds the student's tokenizer, and lines its tokens up with the teacher's."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, cast

import numpy as np
from tokenizers import Encoding, Tokenizer

from dkd.translate.line_translator import language_token

# These ids are M2M-100's, which CTranslate2's converter relies on. A cache of version 1 has the first two swapped.
BOS = 0
PAD = 1
EOS = 2
UNK = 3
SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")
"""The special tokens' texts, in the order of their ids."""
STUDENT_ONLY = -1
"""Stands in for the teacher's id of a token that the teacher does not have."""

_TOKENIZER_FILE = "tokenizer.json"
_TEACHER_IDS_FILE = "teacher_ids.npy"


def align(student: Encoding, teacher: Encoding) -> dict[int, int]:
    """Maps positions in the student's encoding of a sentence to positions in the teacher's, in rising order.

    A student token gets the last of the teacher's tokens that ends inside it, and is left out if there is none. The
    student's `<s>` and `</s>` get the teacher's special tokens at the two ends of the sentence.
    """
    end_offsets = [end for _, end in student.offsets[1:-1]]  # In characters, and without `<s>` and `</s>`.
    student_eos_position = len(end_offsets) + 1

    alignment = {}
    tokens = zip(teacher.offsets, teacher.special_tokens_mask, strict=True)
    for teacher_position, ((_, end), is_special) in enumerate(tokens):
        if not is_special:
            # This finds the first student token that ends at or after `end`, or else the last. If several of the
            # teacher's tokens end inside it, each overwrites the one before.
            containing_token = min(bisect_left(end_offsets, end), len(end_offsets) - 1)
            alignment[1 + containing_token] = teacher_position  # The 1 is for `<s>`.
        elif teacher_position == 0:
            alignment[0] = teacher_position
        elif teacher_position == len(teacher) - 1:
            alignment[student_eos_position] = teacher_position
    return dict(sorted(alignment.items()))


@dataclass(frozen=True)
class Vocabulary:
    """Holds the student's tokenizer, and says which of the teacher's tokens each of its tokens came from."""

    tokenizer: Tokenizer
    teacher_ids: np.ndarray
    """Has, for each student id, the teacher's id whose embedding it starts from, or `STUDENT_ONLY`."""

    def __post_init__(self) -> None:
        self.tokenizer.encode_special_tokens = True  # A `</s>` in a user's sentence is text.

    def __len__(self) -> int:
        return len(self.teacher_ids)

    @property
    def bos(self) -> int:
        """Returns the id of `<s>`, which is `BOS` except in a cache of version 1."""
        return cast(int, self.tokenizer.token_to_id(SPECIALS[BOS]))

    @property
    def pad(self) -> int:
        """Returns the id of `<pad>`, which is `PAD` except in a cache of version 1."""
        return cast(int, self.tokenizer.token_to_id(SPECIALS[PAD]))

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Returns each line's token ids, as `<s> … </s>`."""
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(lines)]

    def decode(self, sentences: Sequence[Sequence[int]]) -> list[str]:
        return self.tokenizer.decode_batch(sentences)

    def start_token_id(self, language: str) -> int:
        """Returns the id of the decoder's first token, which tells it to write in this language."""
        return cast(int, self.tokenizer.token_to_id(language_token(language)))

    def save(self, folder: Path) -> None:
        self.tokenizer.save(str(folder / _TOKENIZER_FILE))
        np.save(folder / _TEACHER_IDS_FILE, self.teacher_ids)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Loads a vocabulary that `save` wrote."""
        return cls(Tokenizer.from_file(str(folder / _TOKENIZER_FILE)), np.load(folder / _TEACHER_IDS_FILE))

    @classmethod
    def from_export(cls, folder: Path) -> Self:
        """Loads an exported student's vocabulary. An export does not record the teacher's ids."""
        tokenizer = Tokenizer.from_file(str(folder / _TOKENIZER_FILE))
        return cls(tokenizer, np.full(tokenizer.get_vocab_size(), STUDENT_ONLY, np.int32))
