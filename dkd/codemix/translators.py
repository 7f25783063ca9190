"""Translates English with a Hugging Face model, or with a dkd student."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dkd.codemix import codes
from dkd.codemix.settings import Translate
from dkd.config import languages
from dkd.distributed.workers import Work, Worker, Workers
from dkd.sdk.models import hub
from dkd.translate.seq2seq import Seq2Seq
from dkd.translate.translator import Translator

_AT_A_TIME = 256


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
        Seq2Seq(self.name, "en", self.language).check()

    def translate(self, sentences: Sequence[str], workers: Workers, folder: Path, counts: Counter[str]) -> list[str]:
        """Each distinct sentence once. An empty one stays empty."""
        distinct = sorted(set(filter(None, sentences)), key=lambda sentence: (len(sentence), sentence))
        shaped_by = [hub.source(self.name, required=True).digest, self.language, self.settings.beam, "by sentence"]
        work = Work("translate", "sentences", shaped_by, _AT_A_TIME, self._start)
        found = dict(zip(distinct, workers.map(work, distinct, folder, counts), strict=True))
        counts["distinct sentences"] += len(distinct)
        return [unicodedata.normalize("NFC", found.get(sentence, "")) for sentence in sentences]

    def _start(self, device: torch.device) -> Worker:
        model = Seq2Seq(self.name, "en", self.language)
        if model.is_student:  # It translates a long line in parts.
            student = Translator.load(hub.locate(self.name), device)
            student.search_with(self.settings.beam)
            return student.into(languages.among(self.language, student.targets) or self.language).translate
        search = model.search(device, self.settings.beam)
        return lambda sentences, counts: [one.text for one in model.translate(search, sentences, counts)]
