"""Lines a reply in the server's tokens up with the same reply in the student's, which tokenizes its text anew.

Even with one tokenizer the two can differ. A model may spell a word in other tokens than the tokenizer would, a server
may take a model's reasoning out of the text, and a chat template may trim it. llama.cpp also lists no token that ends
inside a character. A target that is one position off would teach the wrong token, so only sure matches count.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers.decoders import DecodeStream

from dkd.tasks.lm.decoding.prefixes import common_prefix


class Alignment(NamedTuple):
    """Label `labels[i]` of the student's is token `served[i]` of the server's."""

    labels: np.ndarray
    served: np.ndarray


def align(label_ids: list[int], served_ids: list[int], tokenizer: Any, *, is_whole: bool) -> Alignment:
    """Matches the tokens that are equal from the reply's start, and from its end if the labels reach that."""
    alignment = _match_ends(label_ids, served_ids, is_whole=is_whole)
    if len(alignment.labels) == len(label_ids):
        return alignment

    positions = _positions_that_end_a_character(label_ids, tokenizer)
    sparse = _match_ends([label_ids[position] for position in positions], served_ids, is_whole=is_whole)
    if len(sparse.labels) > len(alignment.labels):
        return Alignment(positions[sparse.labels], sparse.served)
    return alignment


def _match_ends(label_ids: list[int], served_ids: list[int], *, is_whole: bool) -> Alignment:
    start_count = len(common_prefix([label_ids, served_ids]))
    end_count = 0
    if is_whole:
        end_count = len(common_prefix([label_ids[start_count:][::-1], served_ids[start_count:][::-1]]))

    def positions(length: int) -> np.ndarray:
        return np.concatenate([np.arange(start_count), np.arange(length - end_count, length)])

    return Alignment(positions(len(label_ids)), positions(len(served_ids)))


def _positions_that_end_a_character(token_ids: Sequence[int], tokenizer: Any) -> np.ndarray:
    stream = DecodeStream(skip_special_tokens=False)
    # A step gives no text while the last character is incomplete.
    texts = [stream.step(tokenizer.backend_tokenizer, token_id) for token_id in token_ids]
    return np.flatnonzero([text is not None for text in texts])
