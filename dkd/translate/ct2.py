"""A student under CTranslate2, on the CPU. It imports neither torch nor transformers, so that it starts at once."""

import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import ctranslate2
from tokenizers import Tokenizer

from dkd.errors import UserError, first_line
from dkd.translate.line_translator import CUT, Description, LineTranslator, language_token

_BATCH_TOKENS = 2048  # Over all beams.


class Ct2Description(Description):
    quantization: str
    beam: int
    length_penalty: float
    max_tokens: int
    suppressed: list[str]
    """The tokens that it never writes."""


class Engine:
    """A converted model, driven as `transformers` drives it: the caller gives the decoder's first tokens."""

    def __init__(self, folder: Path, threads: int) -> None:
        # Loading sets the calling thread's OpenMP thread count. torch would follow it, and then round differently.
        with ThreadPoolExecutor(1) as loader:
            self.translator = loader.submit(ctranslate2.Translator, str(folder), intra_threads=threads).result()
        self.has_own_start = json.loads((folder / "config.json").read_bytes()).get("decoder_start_token") is not None

    def generate(
        self, sources: list[list[str]], first: list[str], beam: int, limit: int, **more: Any
    ) -> list[list[str]]:
        """The tokens after the `first`, with the end token where the `limit` did not cut them."""
        prefix = first[1:] if self.has_own_start else first
        results = self.translator.translate_batch(
            sources,
            [prefix] * len(sources) if prefix else None,
            max_batch_size=max(1, _BATCH_TOKENS // beam),
            batch_type="tokens",
            beam_size=beam,
            max_input_length=0,
            min_decoding_length=0,
            max_decoding_length=limit,
            return_end_token=True,
            **more,
        )
        return [result.hypotheses[0][len(first) - 1 :] for result in results]


@dataclass
class Ct2Translator(LineTranslator):
    description: Ct2Description

    @classmethod
    def load(cls, folder: Path) -> Self:
        description = Ct2Description.of(folder)
        threads = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
        try:
            engine, tokenizer = Engine(folder, threads), Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises no narrower type.
            raise UserError(f"Could not load {folder} ({first_line(error)}). Run `dkd export` again.") from None
        tokenizer.encode_special_tokens = True  # A `</s>` in a user's sentence is text.
        return cls(engine, tokenizer, description.targets, description)

    @property
    def max_tokens(self) -> int:
        return self.description.max_tokens

    @property
    def backend(self) -> Tokenizer:
        return self.tokenizer

    def search_with(self, beam: int, length_penalty: float | None = None) -> None:
        self.description.beam = beam
        if length_penalty is not None:
            self.description.length_penalty = length_penalty

    def _generate(self, sentences: list[list[int]], counts: Counter[str]) -> list[str]:
        settings = self.description
        outputs = self.model.generate(
            [list(map(self.tokenizer.id_to_token, ids)) for ids in sentences],
            [language_token(self.targets[0])],
            settings.beam,
            settings.max_tokens - 1,
            length_penalty=settings.length_penalty,
            suppress_sequences=[[token] for token in settings.suppressed],
        )
        counts[CUT] += sum(tokens[-1:] != ["</s>"] for tokens in outputs)
        return self.tokenizer.decode_batch([list(map(self.tokenizer.token_to_id, tokens)) for tokens in outputs])
