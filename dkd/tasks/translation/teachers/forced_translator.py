"""Has a translator read each target as its own translation (teacher forcing), and gives the logits that it predicts."""

import zlib
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import DTYPES, Progress, by_length, pad_sequences
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.shared_pieces import SharedPieces
from dkd.translate.sentences import regroup, split_sentences

Arrays = dict[str, np.ndarray]
"""A pair's or a sentence's arrays by name, each with a row for every predicted token."""
TextPair = tuple[str, str]
"""A pair's source and its target."""

_MAX_LOGITS_PER_BATCH = 1 << 26
_UNEQUAL_SENTENCES = "pairs with no distributions, since their sides have different numbers of sentences"
_OTHER_TOKENS = "pairs with no distributions, since the translator's tokens differ"


class Sentence(NamedTuple):
    """One sentence of a pair, in the teacher's ids."""

    source_ids: list[int]
    target_ids: list[int]
    """These have no special tokens."""
    is_last: bool
    """Whether this is the pair's last sentence. The student's target has an end token only after the last."""
    seed: int
    """The seed for sampling the tail. It follows from the pair's text, so that the draws do not depend on the ranks."""


class ForcedTranslator:
    """Gives a translator's next-token logits for pairs. Its weights are loaded only when it first reads a sentence."""

    def __init__(self, recipe: TranslationRecipe, pieces: SharedPieces, device: torch.device) -> None:
        self.settings = recipe.teacher
        self.pieces = pieces
        self.translator = pieces.translator
        self.device = device

    def split(self, pairs: Sequence[TextPair]) -> list[list[Sentence]]:
        """Returns each pair's sentences, which the teacher reads one at a time.

        A pair has none if its sides have different numbers of sentences.
        """
        texts_by_pair = [self._sentence_texts(source, target) for source, target in pairs]
        texts = list(chain.from_iterable(texts_by_pair))
        if not texts:
            return [[] for _ in pairs]
        source_ids = self.translator.source_ids([source for source, _ in texts])
        target_ids = self.translator.target_ids([target for _, target in texts])
        ids_by_pair = regroup(zip(source_ids, target_ids, strict=True), texts_by_pair)

        sentences_by_pair = []
        for (source, target), sentence_ids in zip(pairs, ids_by_pair, strict=True):
            seed = zlib.crc32(f"{source}\n{target}".encode())
            last_index = len(sentence_ids) - 1
            sentences = [Sentence(*ids, index == last_index, seed + index) for index, ids in enumerate(sentence_ids)]
            sentences_by_pair.append(sentences)
        return sentences_by_pair

    def can_read(self, sentences: list[Sentence]) -> bool:
        """Returns whether a pair has sentences, and none is too long for the teacher."""
        lengths = [_length(sentence) for sentence in sentences]
        return bool(lengths) and max(lengths) <= self.translator.max_tokens

    def reason_to_skip(self, sentences: list[Sentence], student_target_ids: list[int]) -> str | None:
        """Returns why the student cannot learn from the teacher's rows for a pair, as a label to count, or None."""
        if not sentences:
            return _UNEQUAL_SENTENCES
        # The teacher's rows line up with the student's labels only if both cut the target into the same tokens.
        teacher_target_ids = list(chain.from_iterable(sentence.target_ids for sentence in sentences))
        if self.pieces.to_student_sentence(teacher_target_ids) != student_target_ids or not self.can_read(sentences):
            return _OTHER_TOKENS
        return None

    def predict(
        self, sentences_by_pair: list[list[Sentence]], encode: Callable[[torch.Tensor, int], Arrays]
    ) -> list[Arrays | None]:
        """Returns each pair's arrays, with its sentences' rows joined, or None for a pair with no sentences.

        `encode` turns one sentence's logits, [tokens, teacher_vocab_size], and its seed into arrays.
        """
        sentences = list(chain.from_iterable(sentences_by_pair))
        # Each token has a logit for every piece, so a large vocabulary needs smaller batches.
        batch_tokens = min(self.settings.batch_tokens, _MAX_LOGITS_PER_BATCH // len(self.pieces.student_ids))

        arrays_by_index = {}
        for indices in by_length([_length(sentence) for sentence in sentences], batch_tokens):
            batch_logits = self._logits([sentences[index] for index in indices])
            for index, logits in zip(indices, batch_logits, strict=True):
                sentence = sentences[index]
                # The student's target has one end token, so only a pair's last sentence keeps the row for its end.
                predicted_tokens = len(sentence.target_ids) + (1 if sentence.is_last else 0)
                arrays_by_index[index] = encode(logits[:predicted_tokens].float(), sentence.seed)
            Progress.moved()

        sentence_arrays = (arrays_by_index[index] for index in range(len(sentences)))
        return [_join(parts) if parts else None for parts in regroup(sentence_arrays, sentences_by_pair)]

    def _sentence_texts(self, source: str, target: str) -> list[TextPair]:
        sources = split_sentences(source, self.translator.source)
        # The target of a single source sentence stays whole, even if it has several sentences itself.
        targets = [target.strip()]
        if len(sources) > 1:
            targets = split_sentences(target, self.translator.target)
        if len(sources) != len(targets):
            return []
        return list(zip(sources, targets, strict=True))

    @cached_property
    def _model(self) -> Any:
        return self.translator.load(self.device, DTYPES[self.settings.precision])

    def _logits(self, sentences: list[Sentence]) -> torch.Tensor:
        """Returns the logits for each target token and for the end: [sentences, tokens + 1, teacher_vocab_size]."""
        model = self._model
        decoder_prompt_ids = self.translator.decoder_prompt_ids
        input_ids, attention_mask = pad_sequences([sentence.source_ids for sentence in sentences])
        decoder_input_ids, _ = pad_sequences([decoder_prompt_ids + sentence.target_ids for sentence in sentences])

        with torch.inference_mode():
            output = model(
                input_ids.to(self.device),
                attention_mask.long().to(self.device),
                decoder_input_ids=decoder_input_ids.to(self.device),
                use_cache=False,
            )
        # The logits at the prompt's last position predict the target's first token.
        return output.logits[:, len(decoder_prompt_ids) - 1 :]


def _length(sentence: Sentence) -> int:
    return max(len(sentence.source_ids), len(sentence.target_ids))


def _join(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
