"""Translates English with a Hugging Face model, or with a dkd student."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from dkd.codemix import codes
from dkd.codemix.settings import Translate
from dkd.distributed.workers import Work, Worker, Workers
from dkd.errors import UserError
from dkd.models import hub
from dkd.models.exports import DESCRIPTION
from dkd.models.pretrained import load_weights, loading
from dkd.models.shapes import by_length
from dkd.models.translator import Translator, language_token

_AT_A_TIME = 256
_BATCH_TOKENS_ON_A_CPU, _BATCH_TOKENS_ON_A_GPU = 2048, 16384  # Over all beams.
_LONGEST = 250
"""In tokens. No model here was trained on much longer sentences, and twice as many fit in its positions."""


@dataclass(frozen=True)
class Direction:
    """How a model is told which language to write."""

    prefix: str = ""
    source: str | None = None
    first_token: int | None = None


@dataclass(frozen=True)
class Model:
    language: str
    settings: Translate

    @property
    def name(self) -> str:
        return self.settings.place

    def fetch(self) -> None:
        """Refuses a language that the model does not write."""
        codes.check(self.language)
        hub.fetch(self.name)
        if self._is_student():
            self._student(torch.device("cpu"))
        else:
            self._direction(*self._described())

    def translate(self, sentences: Sequence[str], workers: Workers, folder: Path, counts: Counter[str]) -> list[str]:
        """Each distinct sentence once. An empty one stays empty."""
        distinct = sorted(set(filter(None, sentences)), key=lambda sentence: (len(sentence), sentence))
        shaped_by = [hub.source(self.name, required=True).digest, self.language, self.settings.beam]
        work = Work("translate", "sentences", shaped_by, _AT_A_TIME, self._start)
        found = dict(zip(distinct, workers.map(work, distinct, folder, counts), strict=True))
        counts["distinct sentences"] += len(distinct)
        return [unicodedata.normalize("NFC", found.get(sentence, "")) for sentence in sentences]

    def _is_student(self) -> bool:
        return (hub.locate(self.name) / DESCRIPTION).exists()

    def _student(self, device: torch.device) -> Translator:
        student = Translator.load(hub.locate(self.name), device)
        if language_token("en") not in student.tokenizer.get_vocab():
            raise UserError(f"The student {self.name} does not read English. Give one with data.source=en.")
        student.search_with(self.settings.beam, student.model.generation_config.length_penalty)
        return student.into(self.language)

    def _described(self) -> tuple[Any, Any]:
        folder = hub.locate(self.name)
        with loading(self.name, "a translation model"):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            if not config.is_encoder_decoder:
                raise ValueError(f"a {config.model_type} has no encoder and decoder")
            return config, AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    def _start(self, device: torch.device) -> Worker:
        if self._is_student():
            return self._student(device).translate
        config, tokenizer = self._described()
        direction = self._direction(config, tokenizer)
        if direction.source:
            tokenizer.src_lang = direction.source
        with loading(self.name, "a translation model"):
            model = load_weights(AutoModelForSeq2SeqLM, hub.locate(self.name), config, "embed_positions")
        return partial(_generate, model.to(device).eval(), tokenizer, direction, self.settings.beam)

    def _direction(self, config: Any, tokenizer: Any) -> Direction:
        if tasks := getattr(config, "task_specific_params", None):  # T5
            start = "translation_en_to_"
            prefixes = {task.removeprefix(start): one.get("prefix", "") for task, one in tasks.items() if start in task}
            return Direction(prefixes[self._among(list(prefixes))])
        if config.model_type == "marian":
            if tokenizer.source_lang and not codes.among("en", tokenizer.source_lang.split("+")):
                raise UserError(f"{self.name} translates from {tokenizer.source_lang}. Choose one from English.")
            if marks := [mark.strip("<>") for mark in tokenizer.supported_language_codes]:
                return Direction(f">>{self._among(marks)}<< ")
            self._among([tokenizer.target_lang or self.language])
            return Direction()
        if hasattr(tokenizer, "src_lang"):  # NLLB has deu_Latn, M2M-100 __de__ and mBART de_DE.
            added = tokenizer.get_added_vocab()
            ids = getattr(tokenizer, "lang_code_to_id", None) or {mark: added[mark] for mark in added if "_" in mark}
            return Direction("", codes.among("en", ids), ids[self._among(sorted(ids))])
        self._refuse([])

    def _among(self, offered: list[str]) -> str:
        return codes.among(self.language, offered) or self._refuse(codes.related(self.language, offered) or offered)

    def _refuse(self, offered: list[str]) -> NoReturn:
        listed = ", ".join([*offered[:12], "…"] if len(offered) > 12 else offered) or "no language"
        raise UserError(
            f"{self.name} does not write {self.language}: its files name {listed}. Give one, or another model."
        )


@torch.inference_mode()
def _generate(
    model: Any, tokenizer: Any, direction: Direction, beam: int, sentences: Sequence[str], counts: Counter[str]
) -> list[str]:
    texts = [direction.prefix + sentence for sentence in sentences]
    counts["over-long sentences cut"] += sum(len(ids) > _LONGEST for ids in tokenizer(texts, verbose=False).input_ids)
    encoded = tokenizer(texts, truncation=True, max_length=_LONGEST).input_ids
    translations: dict[int, str] = {}
    budget = _BATCH_TOKENS_ON_A_CPU if model.device.type == "cpu" else _BATCH_TOKENS_ON_A_GPU
    for numbers in by_length(list(map(len, encoded)), budget // beam):
        batch = tokenizer.pad({"input_ids": [encoded[number] for number in numbers]}, return_tensors="pt")
        limit = 2 * batch.input_ids.shape[1] + 10
        outputs = model.generate(
            **batch.to(model.device),
            num_beams=beam,
            do_sample=False,
            max_length=limit,
            forced_bos_token_id=direction.first_token,
            forced_eos_token_id=None,
        )[:, 1:]
        counts["translations cut at twice the length"] += int((outputs != tokenizer.eos_token_id).all(dim=1).sum())
        counts["translations with an unknown piece"] += int((outputs == tokenizer.unk_token_id).any(dim=1).sum())
        written = outputs[:, direction.first_token is not None :]
        translations.update(zip(numbers, tokenizer.batch_decode(written, skip_special_tokens=True), strict=True))
    return [" ".join(translations[number].split()) for number in range(len(sentences))]
