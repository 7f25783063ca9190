"""Runs a student under CTranslate2, on the CPU. It imports neither torch nor transformers, so it starts at once."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import ctranslate2
from tokenizers import Tokenizer

from dkd.errors import UserError, first_line
from dkd.sdk.generation.outputs import Generation
from dkd.translate.ct2_weights import WEIGHTS_FILE, count_parameters
from dkd.translate.line_translator import LineTranslator, TranslatorExport, language_token

if TYPE_CHECKING:
    from dkd.sdk.scored_models import ModelInfo

_BATCH_TOKENS = 2048
"""The source tokens in a batch, counted once for each beam."""


class Ct2Export(TranslatorExport):
    """The description of a converted student. It holds the search's settings, for which CTranslate2 has no file."""

    quantization: str
    beam: int
    length_penalty: float
    max_tokens: int
    suppressed: list[str]
    """The tokens that the student never writes."""


class Engine:
    """A converted model, driven as `transformers` drives one: the caller gives the decoder's prompt."""

    def __init__(self, folder: Path, threads: int) -> None:
        """Loads the converted model in `folder`, to run on this many CPU `threads`."""
        # Loading sets the calling thread's OpenMP thread count.
        # torch would follow that count and then round differently, so the model is loaded in a thread of its own.
        with ThreadPoolExecutor(1) as loader:
            self.translator = loader.submit(ctranslate2.Translator, str(folder), intra_threads=threads).result()

        config = json.loads((folder / "config.json").read_bytes())
        self.adds_start_token = config.get("decoder_start_token") is not None
        """Whether CTranslate2 supplies the decoder's start token itself."""

    def generate(
        self, sources: list[list[str]], decoder_prompt: list[str], beam: int, max_length: int, **options: Any
    ) -> list[list[str]]:
        """Returns the tokens that follow `decoder_prompt` in each translation, with the end token unless it was cut.

        CTranslate2 sorts and batches the sources itself. `max_length` counts the decoder's start token, as in
        `transformers`. The `options` go to `translate_batch`.
        """
        target_prefix = decoder_prompt[1:] if self.adds_start_token else decoder_prompt
        results = self.translator.translate_batch(
            sources,
            [target_prefix] * len(sources) if target_prefix else None,
            max_batch_size=max(1, _BATCH_TOKENS // beam),
            batch_type="tokens",
            beam_size=beam,
            max_input_length=0,  # No source is truncated.
            min_decoding_length=0,
            max_decoding_length=max_length - 1,  # CTranslate2 does not count the start token.
            return_end_token=True,
            **options,
        )
        # A hypothesis begins with the prompt, apart from the prompt's start token.
        return [result.hypotheses[0][len(decoder_prompt) - 1 :] for result in results]


@dataclass
class Ct2Translator(LineTranslator):
    """A student that `dkd export` converted. Its `model` is an `Engine`."""

    description: Ct2Export

    @classmethod
    def load(cls, folder: Path, threads: int | None = None) -> Self:
        """Loads a converted student. By default it runs on `OMP_NUM_THREADS` threads, or else on every core."""
        description = Ct2Export.of(folder)
        threads = threads or int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
        try:
            engine = Engine(folder, threads)
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # tokenizers raises no narrower type.
            raise UserError(f"Could not load {folder} ({first_line(error)}). Run `dkd export` again.") from None

        tokenizer.encode_special_tokens = True  # A `</s>` in a user's sentence is text.
        return cls(engine, tokenizer, description.targets, description, folder=folder)

    @property
    def info(self) -> "ModelInfo":
        """The student's size and runtime, for the table that ends a run."""
        from dkd.sdk.scored_models import ModelInfo  # It imports torch.

        assert self.folder
        # This is the type that it computes in, such as `int8_float32`. A processor that lacks a type uses another.
        number_type = self.model.translator.compute_type.partition("_")[0].replace("float", "fp")
        runtime = f"CTranslate2 {number_type} on the CPU, beam {self.description.beam}"
        return ModelInfo(count_parameters(self.folder), ModelInfo.bytes_on_disk(self.folder / WEIGHTS_FILE), runtime)

    @property
    def max_tokens(self) -> int:
        return self.description.max_tokens

    @property
    def backend(self) -> Tokenizer:
        return self.tokenizer

    def set_search(self, beam: int, length_penalty: float | None = None) -> None:
        self.description.beam = beam
        if length_penalty is not None:
            self.description.length_penalty = length_penalty

    def _generate(self, parts: list[list[int]]) -> list[Generation]:
        # CTranslate2 reads and writes tokens as strings, so the ids are converted on the way in and on the way out.
        sources = [list(map(self.tokenizer.id_to_token, token_ids)) for token_ids in parts]
        outputs = self.model.generate(
            sources,
            decoder_prompt=[language_token(self.targets[0])],
            beam=self.description.beam,
            max_length=self.max_tokens,
            length_penalty=self.description.length_penalty,
            suppress_sequences=[[token] for token in self.description.suppressed],
        )

        stop_token_ids = [self.tokenizer.token_to_id("</s>")]
        output_ids = [list(map(self.tokenizer.token_to_id, tokens)) for tokens in outputs]
        return [Generation.up_to_stop(token_ids, stop_token_ids) for token_ids in output_ids]

    def _decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids)
