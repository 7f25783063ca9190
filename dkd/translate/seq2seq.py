"""A pretrained translation model in one direction: T5, Marian, M2M-100, NLLB, mBART or a dkd export."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from dkd.config import languages
from dkd.errors import UserError, first_line
from dkd.io import digests
from dkd.io.locks import locked
from dkd.io.storage import atomic
from dkd.reporting.progress import log
from dkd.sdk.batching.shapes import by_length
from dkd.sdk.models import hub
from dkd.sdk.models.exports import DESCRIPTION
from dkd.sdk.models.pretrained import load_weights, loading
from dkd.sdk.nn.precision import tf32
from dkd.translate.ct2_check import SENTENCES_TO_CHECK, TOKENS_TO_CHECK, find_disagreement
from dkd.translate.line_translator import Description, language_token, languages_in
from dkd.translate.sentences import split_sentences
from dkd.weights.placement import once

_BATCH_TOKENS_ON_A_CPU, _BATCH_TOKENS_ON_A_GPU = 2048, 16384  # Over all beams.
_LONGEST = 250
"""In tokens. No model here was trained on much longer sentences, and twice as many fit in its positions."""
_LONGEST_TOKENIZED = 50_000
"""In characters. Any longer text has too many tokens, and a tokenizer would take much memory to count them."""
_EXAMPLES = ["A dog runs on the beach.", "Two men are talking.", "Where is the station?", "It rains today."]
_CONVERSIONS = "ctranslate2-2"
"""The folder that keeps them. Its number rises when the conversion changes."""
_MOST_NAMED = 12
_FAMILIES = "mul afa bat bnt cel fiu gem gmq gmw iir inc ine itc roa sem sla trk urj zle zls zlw"
Search = Callable[[list[list[int]]], list[list[int]]]
"""From the ids of sources to those of their translations, with the end token where they were not cut."""


class Translation(NamedTuple):
    text: str
    is_whole: bool
    """False where the source or the translation was cut, or the model could not spell a piece."""


@dataclass(frozen=True)
class Direction:
    """How a model is told which language to write."""

    prefix: str = ""
    source: str | None = None
    """The tokenizer's `src_lang`."""
    forced: int | None = None
    """A token that follows the decoder's first."""
    start: int | None = None
    """The decoder's first token, where that is not the configuration's."""


@dataclass(frozen=True)
class Seq2Seq:
    name: str
    source: str
    target: str
    prefix: str | None = None
    """The user's own text before each sentence, for a model whose files do not name its languages."""

    @cached_property
    def config(self) -> Any:
        with loading(self.name, "a translation model"):
            config = AutoConfig.from_pretrained(hub.locate(self.name), trust_remote_code=False)
            if not config.is_encoder_decoder:
                raise ValueError(f"a {config.model_type} has no encoder and decoder")
            return config

    @cached_property
    def tokenizer(self) -> Any:
        with loading(self.name, "a translation model"):
            return AutoTokenizer.from_pretrained(hub.locate(self.name), trust_remote_code=False)

    @cached_property
    def is_student(self) -> bool:
        return (hub.locate(self.name) / DESCRIPTION).exists()

    def load(self, device: torch.device | None, dtype: torch.dtype = torch.float32) -> Any:
        def load() -> Any:
            with loading(self.name, "a translation model"):
                folder = hub.locate(self.name)
                return load_weights(AutoModelForSeq2SeqLM, folder, self.config, "embed_positions", None, dtype, device)

        return once((self.name, "translator", device, dtype), load) if device else load()

    @cached_property
    def direction(self) -> Direction:
        config, tokenizer = self.config, self.tokenizer
        if self.is_student:
            target = self._target_among(Description.of(hub.locate(self.name)).targets)
            self._source_among([one for one in languages_in(list(tokenizer.get_added_vocab())) if one != target])
            return Direction(start=tokenizer.convert_tokens_to_ids(language_token(target)))
        if self.prefix is not None:
            return Direction(self.prefix)
        tasks = (getattr(config, "task_specific_params", None) or {}).items()
        prefixes = {name[12:]: one.get("prefix", "") for name, one in tasks if name.startswith("translation_")}
        if prefixes:  # T5
            pairs = [name.split("_to_") for name in prefixes]
            source = self._source_among([one for one, _ in pairs])
            return Direction(prefixes[f"{source}_to_{self._target_among([to for one, to in pairs if one == source])}"])
        if config.model_type == "marian":
            if (sources := tokenizer.source_lang) and not all(map(_is_family, sources.split("+"))):
                self._source_among(sources.split("+"))
            if marks := [mark.strip("<>") for mark in tokenizer.supported_language_codes]:
                return Direction(f">>{self._target_among(marks)}<< ")
            self._target_among([tokenizer.target_lang or self.target])
            return Direction()
        if hasattr(tokenizer, "src_lang"):  # NLLB has deu_Latn, M2M-100 __de__ and mBART de_DE.
            added = tokenizer.get_added_vocab()
            ids = getattr(tokenizer, "lang_code_to_id", None) or {mark: added[mark] for mark in added if "_" in mark}
            return Direction("", self._source_among(sorted(ids)), ids[self._target_among(sorted(ids))])
        self._refuse("write", self.target, [])

    def check(self) -> None:
        """Refuse a direction that the model does not have."""
        _ = self.direction

    def _source_among(self, offered: list[str]) -> str:
        return languages.among(self.source, offered) or self._refuse("read", self.source, offered)

    def _target_among(self, offered: list[str]) -> str:
        return languages.among(self.target, offered) or self._refuse("write", self.target, offered)

    def _refuse(self, verb: str, language: str, offered: list[str]) -> NoReturn:
        near = list(dict.fromkeys(languages.related(language, offered) or offered))
        listed = ", ".join([*near[:_MOST_NAMED], "…"] if len(near) > _MOST_NAMED else near) or "no language"
        raise UserError(f"{self.name} does not {verb} {language}: its files name {listed}. Give one, or another model.")

    @property
    def first_tokens(self) -> list[int]:
        """What the decoder is given before the translation."""
        start, forced = self.direction.start, self.direction.forced
        return [self.config.decoder_start_token_id if start is None else start, *([] if forced is None else [forced])]

    @property
    def longest(self) -> int:
        return min(_LONGEST, self.tokenizer.model_max_length)

    def source_ids(self, sentences: Sequence[str], *, cut: bool = False) -> list[list[int]]:
        if self.direction.source:
            self.tokenizer.src_lang = self.direction.source
        texts = [self.direction.prefix + sentence[:_LONGEST_TOKENIZED] for sentence in sentences]
        return self.tokenizer(texts, truncation=cut, max_length=self.longest if cut else None, verbose=False).input_ids

    def target_ids(self, sentences: Sequence[str]) -> list[list[int]]:
        """With no special token. Of these models, only Marian cuts its targets in another way than its sources."""
        key = "text_target" if self.config.model_type == "marian" else "text"
        texts = [sentence[:_LONGEST_TOKENIZED] for sentence in sentences]
        return self.tokenizer(**{key: texts}, add_special_tokens=False, verbose=False).input_ids

    def search(
        self,
        device: torch.device,
        beam: int,
        quantization: str | None = None,
        dtype: torch.dtype = torch.float32,
        examples: Sequence[str] = (),
    ) -> Search:
        """By CTranslate2, if there is a `quantization` and it translates the `examples` as `transformers` does.

        Otherwise by `transformers`, in `dtype`.
        """
        if quantization and (folder := self._converted(quantization)):
            from dkd.translate.ct2 import Engine

            engine = Engine(folder, torch.get_num_threads())
            if (wrong := self.mistranslated_by(engine, examples)) is None:
                return partial(self._search_by_ct2, engine, beam)
            log.warning(
                f"Under CTranslate2 in {quantization}, {self.name} translates {wrong[:60]!r} otherwise than under "
                "transformers. So transformers runs it, which is slower."
            )
        return partial(self._search_by_transformers, self.load(device, dtype), device, beam)

    def mistranslated_by(self, engine: Any, examples: Sequence[str]) -> str | None:
        """Returns a sentence of the first few for which this conversion of the model is wrong, if there is one."""
        sentences = [sentence for line in examples for sentence in split_sentences(line, self.source)]
        sentences = sentences[:SENTENCES_TO_CHECK] or _EXAMPLES
        sources = self.source_ids(sentences, cut=True)
        limit = min(TOKENS_TO_CHECK, self._limit(sources))
        model = self.load(None)

        def stock_greedy(source: list[int]) -> list[torch.Tensor]:
            output = self._generate(model, {"input_ids": torch.tensor([source])}, 1, limit, output_scores=True)
            return [scores[0] for scores in output.scores[len(self.first_tokens) - 1 :]]

        wrong = find_disagreement(stock_greedy, sources, self._search_by_ct2(engine, 1, sources, limit))
        return None if wrong is None else sentences[wrong]

    def translate(self, search: Search, lines: Sequence[str], counts: Counter[str]) -> list[Translation]:
        """Each sentence of a line is translated by itself. Given several at once, such models often drop some."""
        sentences_by_line = [split_sentences(line, self.source) for line in lines]
        counts["lines of several sentences"] += sum(len(sentences) > 1 for sentences in sentences_by_line)
        translated = iter(self._translate_sentences(search, list(chain.from_iterable(sentences_by_line)), counts))

        space = languages.between_sentences(self.target)
        translations = []
        for sentences in sentences_by_line:
            parts = list(islice(translated, len(sentences)))
            is_whole = all(part.is_whole and part.text for part in parts)
            translations.append(Translation(space.join(part.text for part in parts if part.text), is_whole))
        return translations

    def _translate_sentences(self, search: Search, sentences: list[str], counts: Counter[str]) -> list[Translation]:
        if not sentences:
            return []
        whole_sources = self.source_ids(sentences)
        outputs = search(self.source_ids(sentences, cut=True))

        translations = []
        for sentence, source, ids in zip(sentences, whole_sources, outputs, strict=True):
            faults = {
                "sentences that spell a special token": any(token in sentence for token in self._special_tokens),
                "over-long sentences cut": len(source) > self.longest,
                "translations cut at twice the length": self.tokenizer.eos_token_id not in ids,
                "translations with an unknown piece": self.tokenizer.unk_token_id in ids,
            }
            counts.update(fault for fault, is_there in faults.items() if is_there)
            text = " ".join(self.tokenizer.decode(ids, skip_special_tokens=True).split())
            translations.append(Translation(text, not any(faults.values())))
        return translations

    def _limit(self, sources: list[list[int]]) -> int:
        """Of a translation's tokens, with the decoder's first."""
        most = self.longest if self.is_student else getattr(self.config, "max_position_embeddings", None)
        return min(2 * max(map(len, sources)) + 10, most or 2 * _LONGEST + 10)

    @torch.inference_mode()
    def _search_by_transformers(
        self, model: Any, device: torch.device, beam: int, sources: list[list[int]]
    ) -> list[list[int]]:
        budget = _BATCH_TOKENS_ON_A_CPU if device.type == "cpu" else _BATCH_TOKENS_ON_A_GPU
        first = self.first_tokens
        found: dict[int, list[int]] = {}
        for numbers in by_length(list(map(len, sources)), budget // beam):
            batch = [sources[number] for number in numbers]
            inputs = self.tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(device)
            with tf32(device):
                outputs = self._generate(model, inputs, beam, self._limit(batch)).sequences
            found.update(zip(numbers, outputs[:, len(first) :].tolist(), strict=True))
        return [found[number] for number in range(len(sources))]

    def _generate(self, model: Any, inputs: Mapping[str, torch.Tensor], beam: int, limit: int, **options: Any) -> Any:
        return model.generate(
            **inputs,
            num_beams=beam,
            do_sample=False,
            max_length=limit,
            decoder_start_token_id=self.first_tokens[0],
            forced_bos_token_id=self.direction.forced,
            forced_eos_token_id=None,
            return_dict_in_generate=True,
            **options,
        )

    def _search_by_ct2(
        self, engine: Any, beam: int, sources: list[list[int]], limit: int | None = None
    ) -> list[list[int]]:
        tokens = self.tokenizer.convert_ids_to_tokens
        outputs = engine.generate(
            list(map(tokens, sources)),
            tokens(self.first_tokens),
            beam,
            (limit or self._limit(sources)) - 1,
            suppress_sequences=list(map(tokens, self._suppressed)) or None,
        )
        return list(map(self.tokenizer.convert_tokens_to_ids, outputs))

    @cached_property
    def _special_tokens(self) -> list[str]:
        """Those that its tokenizer finds in a sentence, and that its translation would then lack."""
        return [] if self.tokenizer.split_special_tokens else self.tokenizer.all_special_tokens

    @cached_property
    def _suppressed(self) -> list[list[int]]:
        """What the model's own settings keep it from writing, such as Marian's padding token."""
        settings = GenerationConfig.from_model_config(self.config)
        with suppress(OSError):  # It need not have a generation_config.json.
            settings = GenerationConfig.from_pretrained(hub.locate(self.name))
        return [*(settings.bad_words_ids or ()), *([token] for token in settings.suppress_tokens or ())]

    def _converted(self, quantization: str) -> Path | None:
        """Once for each machine."""
        from dkd.translate.ct2_conversion import convert

        name = f"{hub.source(self.name, required=True).digest}-{quantization}"
        with locked((folder := digests.own_folder() / _CONVERSIONS / name).parent, wait=True):
            try:
                if not folder.exists():
                    with atomic(folder) as scratch:
                        convert(hub.locate(self.name), scratch, quantization)
            except ValueError as error:
                log.info(f"CTranslate2 does not take {self.name} ({first_line(error)}), so transformers runs it.")
                return None
        return folder


def _is_family(code: str) -> bool:
    """Marian names a group of source languages by a code such as `mul` or `roa`, and does not list its members."""
    return not languages.is_code(code) or code in _FAMILIES.split()
