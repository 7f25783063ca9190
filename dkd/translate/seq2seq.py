"""Runs a pretrained translation model in one direction: T5, Marian, M2M-100, NLLB, mBART or a dkd export."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSeq2SeqLM

from dkd.config.languages import LanguageCode
from dkd.reporting.progress import log
from dkd.sdk.generation.outputs import Generation
from dkd.sdk.models import hub
from dkd.sdk.models.loading import explain_load_errors, load_config, load_generation_config, load_model, load_tokenizer
from dkd.translate.ct2_check import SENTENCES_TO_CHECK, find_disagreement
from dkd.translate.directions import Direction, DirectionFinder
from dkd.translate.line_translator import TranslatorExport
from dkd.translate.search import Ct2Search, Decoding, Search, TransformersSearch
from dkd.translate.sentences import regroup, split_sentences
from dkd.weights.placement import load_once

_ROLE = "a translation model"
_MAX_TOKENS = 250
"""The most tokens of a source. No such model was trained on many more, and each has positions for twice as many."""
_MAX_TOKENIZED_CHARACTERS = 50_000
"""Any longer text has too many tokens, and a tokenizer would take much memory to count them."""
_PASSED_MARKER = "passed"
"""This empty file in a conversion's folder says that it translates as `transformers` does."""
_DEFAULT_EXAMPLES = ["A dog runs on the beach.", "Two men are talking.", "Where is the station?", "It rains today."]


class Translation(NamedTuple):
    """A teacher's translation of a line or a sentence."""

    text: str
    is_whole: bool
    """This is false if text may be missing: a side was truncated, or has a special or an unknown token."""
    counts: Counter[str]
    """Whether the line was split, and how many of its sentences have each fault, by label, for the user."""


@dataclass(frozen=True)
class Seq2Seq:
    """A pretrained model that translates from `source` into `target`. It reads its files only when it needs them.

    To translate, make a search once and give it to each call:

        search = model.search(device, beam=4)
        translations = model.translate(search, lines, counts)
    """

    name: str
    source: str
    target: str
    prefix: str | None = None
    """The user's own text before each sentence, for a model whose files do not name its languages."""
    max_length: int | None = None
    """The most tokens in a translation. By default that is about twice as many as its source has."""

    @cached_property
    def config(self) -> Any:
        config = load_config(self.name, role=_ROLE)
        with explain_load_errors(self.name, _ROLE):
            if not config.is_encoder_decoder:
                raise ValueError(f"a {config.model_type} has no encoder and decoder")
        return config

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.name, role=_ROLE)

    @cached_property
    def is_student(self) -> bool:
        """Whether the model is one that dkd exported."""
        return TranslatorExport.exists_in(hub.locate(self.name))

    @cached_property
    def direction(self) -> Direction:
        """What the model must be given in order to translate from `source` into `target`."""
        return self._find_direction()

    def _find_direction(self) -> Direction:
        """Works the direction out from the model's files, and refuses a language that the model lacks."""
        config = self.config
        tokenizer = self.tokenizer
        finder = DirectionFinder(self.name, self.source, self.target)
        if self.is_student:
            return finder.for_student(tokenizer, TranslatorExport.of(hub.locate(self.name)).targets)
        if self.prefix is not None:
            return Direction(prefix=self.prefix)
        return finder.for_pretrained(config, tokenizer)

    @property
    def decoder_prompt_ids(self) -> list[int]:
        """The ids that the decoder is given before the translation: its start token, and any language token."""
        start_token_id = self.direction.start_token_id
        if start_token_id is None:
            start_token_id = self.config.decoder_start_token_id

        if self.direction.forced_token_id is None:
            return [start_token_id]
        return [start_token_id, self.direction.forced_token_id]

    @property
    def max_tokens(self) -> int:
        """The most tokens of a sentence that the model is given."""
        return min(_MAX_TOKENS, self.tokenizer.model_max_length)

    def check(self) -> None:
        """Refuses a direction that the model does not have."""
        self._find_direction()

    def load(self, device: torch.device | None, dtype: torch.dtype = torch.float32) -> Any:
        """Loads the `transformers` model.

        With a `device`, the model is loaded once and reused by the cache job's later columns. With None, each call
        loads a new copy.
        """

        def load() -> Any:
            return load_model(
                AutoModelForSeq2SeqLM,
                self.name,
                config=self.config,
                new="embed_positions",  # Sinusoidal positions are computed, and need not be in the files.
                dtype=dtype,
                device=device,
                role=_ROLE,
            )

        if device is None:
            return load()
        return load_once((self.name, "translator", device, dtype), load)

    def source_ids(self, sentences: Sequence[str], *, truncate: bool = False) -> list[list[int]]:
        """Tokenizes sentences as the encoder's inputs, with the direction's prefix and the special tokens."""
        if self.direction.src_lang:
            self.tokenizer.src_lang = self.direction.src_lang

        # The cut saves the tokenizer's memory. A text that it shortens has too many tokens in any case.
        texts = [self.direction.prefix + sentence[:_MAX_TOKENIZED_CHARACTERS] for sentence in sentences]
        max_length = self.max_tokens if truncate else None
        return self.tokenizer(texts, truncation=truncate, max_length=max_length, verbose=False).input_ids

    def target_ids(self, sentences: Sequence[str]) -> list[list[int]]:
        """Tokenizes sentences as the decoder would write them, with no special token."""
        # The cut saves the tokenizer's memory. A text that it shortens has too many tokens in any case.
        texts = [sentence[:_MAX_TOKENIZED_CHARACTERS] for sentence in sentences]
        # Of these models, only Marian tokenizes its targets in another way than its sources.
        if self.config.model_type == "marian":
            return self.tokenizer(text_target=texts, add_special_tokens=False, verbose=False).input_ids
        return self.tokenizer(text=texts, add_special_tokens=False, verbose=False).input_ids

    def search(
        self,
        device: torch.device,
        beam: int,
        quantization: str | None = None,
        dtype: torch.dtype = torch.float32,
        examples: Sequence[str] = (),
    ) -> Search:
        """Loads the model, and returns a beam search for `translate`.

        Given a `quantization`, the search runs under CTranslate2, provided that the model can be converted and that
        the conversion translates the `examples` as `transformers` does. Otherwise it runs under `transformers`, on
        `device` and in `dtype`.

        A conversion that has passed on this machine is not checked again.
        """
        engine = self._checked_engine(quantization, examples) if quantization else None
        if engine:
            return Ct2Search(self._decoding, engine, beam, self._suppressed_sequences)
        return self.transformers_search(device, beam, dtype)

    def transformers_search(self, device: torch.device, beam: int, dtype: torch.dtype) -> TransformersSearch:
        """Loads the model, and returns a beam search under `transformers`."""
        return TransformersSearch(self._decoding, self.load(device, dtype), device, beam)

    def _checked_engine(self, quantization: str, examples: Sequence[str]) -> Any:
        """Returns the model as a CTranslate2 `Engine`, or None if conversion fails or changes its translations."""
        from dkd.translate.ct2 import Engine
        from dkd.translate.ct2_conversion import convert_once

        folder = convert_once(self.name, quantization)
        if folder is None:
            return None

        engine = Engine(folder, torch.get_num_threads())
        if (folder / _PASSED_MARKER).exists():
            return engine

        mistranslated = self.mistranslated_by(engine, examples)
        if mistranslated is not None:
            log.warning(
                f"Under CTranslate2 in {quantization}, {self.name} translates {mistranslated[:60]!r} otherwise than "
                "under transformers. So transformers runs it, which is slower."
            )
            return None
        (folder / _PASSED_MARKER).touch()
        return engine

    def mistranslated_by(self, engine: Any, examples: Sequence[str]) -> str | None:
        """Returns a sentence that `engine`, a CTranslate2 conversion of the model, translates wrongly.

        It compares the two runtimes' greedy translations of the first few sentences of `examples`, or of some stock
        sentences if there are none. It returns None if the conversion passes.
        """
        sentences = []
        for line in examples:
            sentences += split_sentences(line, self.source)
        sentences = sentences[:SENTENCES_TO_CHECK] or _DEFAULT_EXAMPLES

        reference = TransformersSearch(self._decoding, self.load(None), torch.device("cpu"), beam=1)
        converted = Ct2Search(self._decoding, engine, beam=1, suppressed_sequences=self._suppressed_sequences)
        wrong_index = find_disagreement(reference, converted, self.source_ids(sentences, truncate=True))
        return None if wrong_index is None else sentences[wrong_index]

    def translate(self, search: Search, lines: Sequence[str], counts: Counter[str]) -> list[Translation]:
        """Translates each line. Split lines and faulty sentences are tallied in `counts`, by label, for the user.

        Each sentence of a line is translated by itself. Given several at once, such models often drop some.
        """
        sentences_by_line = [split_sentences(line, self.source) for line in lines]
        sentence_translations = self._translate_sentences(search, list(chain.from_iterable(sentences_by_line)))

        separator = LanguageCode(self.target).sentence_separator
        translations = []
        for parts in regroup(sentence_translations, sentences_by_line):
            line_counts = sum((part.counts for part in parts), Counter[str]())
            if len(parts) > 1:
                line_counts["lines of several sentences"] = 1
            counts.update(line_counts)

            text = separator.join(part.text for part in parts if part.text)
            is_whole = all(part.is_whole and part.text for part in parts)
            translations.append(Translation(text, is_whole, line_counts))
        return translations

    def spells_special_token(self, text: str) -> bool:
        """Returns whether the tokenizer finds a special token inside the text, which the translation then lacks."""
        return any(token in text for token in self._swallowed_tokens)

    def _translate_sentences(self, search: Search, sentences: list[str]) -> list[Translation]:
        """Translates single sentences. Any fault marks its translation as not whole."""
        if not sentences:
            return []
        # The sentences are tokenized twice, because only their whole lengths show which ones truncation cuts.
        source_lengths = [len(token_ids) for token_ids in self.source_ids(sentences)]
        sources = self.source_ids(sentences, truncate=True)
        generations = map(self._cut_to_own_limit, search(sources), sources)

        translations = []
        for sentence, source_length, generation in zip(sentences, source_lengths, generations, strict=True):
            faults = []
            if self.spells_special_token(sentence):
                faults.append("sentences that spell a special token")
            if source_length > self.max_tokens:
                faults.append("over-long sentences cut")
            if generation.is_cut:
                limit = f"{self.max_length:,} tokens" if self.max_length else "twice the length"
                faults.append(f"translations cut at {limit}")
            if self.tokenizer.unk_token_id in generation.token_ids:
                faults.append("translations with an unknown piece")

            text = self.tokenizer.decode(generation.token_ids, skip_special_tokens=True)
            translations.append(Translation(" ".join(text.split()), is_whole=not faults, counts=Counter(faults)))
        return translations

    def _cut_to_own_limit(self, generation: Generation, source: list[int]) -> Generation:
        """Cuts a translation at the length that its source allows, so that it does not depend on the other sources.

        A search lets every translation grow as long as the longest source allows.
        """
        max_new_tokens = self._decoding.max_length_for([source]) - len(self.decoder_prompt_ids)
        if len(generation.token_ids) <= max_new_tokens:
            return generation
        return Generation(generation.token_ids[:max_new_tokens], is_cut=True)

    @cached_property
    def _decoding(self) -> Decoding:
        # A student's configuration may claim more positions than the `max_tokens` that it was trained on.
        max_positions = self.max_tokens if self.is_student else getattr(self.config, "max_position_embeddings", None)
        return Decoding(self.tokenizer, self.decoder_prompt_ids, max_positions, self.max_length)

    @cached_property
    def _swallowed_tokens(self) -> list[str]:
        return [] if self.tokenizer.split_special_tokens else self.tokenizer.all_special_tokens

    @cached_property
    def _suppressed_sequences(self) -> list[list[int]]:
        """The runs of tokens that the model's own settings keep it from writing, such as Marian's padding token."""
        generation_config = load_generation_config(self.name)
        sequences = list(generation_config.bad_words_ids or [])
        sequences += [[token_id] for token_id in generation_config.suppress_tokens or []]
        return sequences
