"""A trained translator: stock `generate` over lines of text, and the export that it is saved as."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from dkd.errors import UserError
from dkd.models.exports import DESCRIPTION, Export
from dkd.models.pretrained import loading
from dkd.models.shapes import by_length, pad

CHUNK = 256
"""Lines that are sorted by length together."""
_BATCH_TOKENS_ON_A_CPU, _BATCH_TOKENS_ON_A_GPU = 2048, 32768  # Over all beams.
_LINE_BREAKS = re.compile(r"[\n\r\0]+")  # With NUL, which no reader of text takes.


def language_token(language: str) -> str:
    """The decoder's first token, which says what language to write."""
    return f"<2{language}>"


class Description(Export):
    task: str = "translation"
    targets: list[str]
    """The languages that the student learned to write. Stock `generate` writes the first."""


@dataclass(frozen=True)
class Translator:
    model: Any
    tokenizer: Any
    targets: list[str]
    """It writes the first."""

    def search_with(self, beam: int, length_penalty: float) -> None:
        config = self.model.generation_config
        config.num_beams = beam
        # transformers refuses to save these beside a greedy search.
        config.length_penalty, config.early_stopping = (length_penalty, True) if beam > 1 else (None, None)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        Description(targets=self.targets).write(folder / DESCRIPTION)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        targets = Description.of(folder).targets
        with loading(str(folder), "an exported student"):
            model = AutoModelForSeq2SeqLM.from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
            return cls(model.to(device), AutoTokenizer.from_pretrained(folder, trust_remote_code=False), targets)

    def into(self, language: str) -> Self:
        if language not in self.targets:
            raise UserError(f"This student does not write {language}. Ask it for {' or '.join(self.targets)}.")
        return replace(self, targets=[language])

    def predict(self, records: Sequence[dict[str, Any]], counts: Counter[str]) -> list[str]:
        return self.translate([record["source"] for record in records], counts)

    def translate(self, lines: Sequence[str], counts: Counter[str]) -> list[str]:
        """One line out for each line in."""
        parts = [self._parts(line.strip()) for line in lines]
        sentences = [part for line in parts for part in line]
        counts["empty lines"] += sum(not line for line in parts)
        counts["long lines translated in parts"] += sum(len(line) > 1 for line in parts)
        counts["unknown tokens"] += sum(sentence.count(self.tokenizer.unk_token_id) for sentence in sentences)
        outputs = iter(self._generate(sentences, counts))
        return [_LINE_BREAKS.sub(" ", " ".join(islice(outputs, len(line)))).strip() for line in parts]

    def _parts(self, line: str) -> list[list[int]]:
        """A line that is too long is halved until its parts fit, at the end of a sentence where one is near."""
        ids = self.tokenizer(line, verbose=False).input_ids
        if len(ids) <= self.tokenizer.model_max_length or len(line) == 1:
            return [ids] if len(ids) > 2 else []
        start, end = len(line) // 4, 3 * len(line) // 4
        found = (line.rfind(boundary, start, end) for boundary in (". ", "? ", "! ", "。", " "))
        cut = next((place + 1 for place in found if place >= 0), len(line) // 2)
        return self._parts(line[:cut].strip()) + self._parts(line[cut:].strip())

    @torch.inference_mode()
    def _generate(self, sentences: list[list[int]], counts: Counter[str]) -> list[str]:
        start = self.tokenizer.convert_tokens_to_ids(language_token(self.targets[0]))
        budget = _BATCH_TOKENS_ON_A_CPU if self.model.device.type == "cpu" else _BATCH_TOKENS_ON_A_GPU
        budget //= self.model.generation_config.num_beams
        texts: dict[int, str] = {}
        for numbers in by_length([len(sentence) for sentence in sentences], budget):
            ids, mask = (tensor.to(self.model.device) for tensor in pad([sentences[number] for number in numbers]))
            outputs = self.model.generate(input_ids=ids, attention_mask=mask.long(), decoder_start_token_id=start)
            is_cut = (outputs != self.tokenizer.eos_token_id).all(dim=1)
            counts["translations that reached data.max_tokens and were cut"] += int(is_cut.sum())
            texts.update(zip(numbers, self.tokenizer.batch_decode(outputs, skip_special_tokens=True), strict=True))
        return [texts[number] for number in range(len(sentences))]
