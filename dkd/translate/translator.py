"""A student under `transformers`: stock `generate`, and the export that it is saved as."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from dkd.sdk.batching.shapes import by_length, pad
from dkd.sdk.models.exports import DESCRIPTION
from dkd.sdk.models.pretrained import loading
from dkd.sdk.models.saving import save_model, save_tokenizer
from dkd.translate.line_translator import CUT, Description, LineTranslator, language_token
from dkd.weights.placement import place

_BATCH_TOKENS_ON_A_CPU, _BATCH_TOKENS_ON_A_GPU = 2048, 32768  # Over all beams.


class Translator(LineTranslator):
    @property
    def max_tokens(self) -> int:
        return self.tokenizer.model_max_length

    @property
    def backend(self) -> Any:
        return self.tokenizer.backend_tokenizer

    def search_with(self, beam: int, length_penalty: float | None = None) -> None:
        config = self.model.generation_config
        config.num_beams, penalty = beam, config.length_penalty if length_penalty is None else length_penalty
        # transformers refuses to save these beside a greedy search.
        config.length_penalty, config.early_stopping = (penalty, True) if beam > 1 else (None, None)

    def save(self, folder: Path) -> None:
        save_model(self.model, folder)
        save_tokenizer(self.tokenizer, folder)
        Description(targets=self.targets).write(folder / DESCRIPTION)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Self:
        description = Description.of_stock(folder)
        with loading(str(folder), "an exported student"):
            model = AutoModelForSeq2SeqLM.from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            return cls(place(model, device), tokenizer, description.targets)

    @torch.inference_mode()
    def _generate(self, sentences: list[list[int]], counts: Counter[str]) -> list[str]:
        start = self.tokenizer.convert_tokens_to_ids(language_token(self.targets[0]))
        budget = _BATCH_TOKENS_ON_A_CPU if self.model.device.type == "cpu" else _BATCH_TOKENS_ON_A_GPU
        budget //= self.model.generation_config.num_beams
        texts: dict[int, str] = {}
        for numbers in by_length([len(sentence) for sentence in sentences], budget):
            ids, mask = (tensor.to(self.model.device) for tensor in pad([sentences[number] for number in numbers]))
            inputs = self._inputs(ids, mask, numbers)
            outputs = self.model.generate(**inputs, attention_mask=mask.long(), decoder_start_token_id=start)
            is_cut = (outputs != self.tokenizer.eos_token_id).all(dim=1)
            counts[CUT] += int(is_cut.sum())
            texts.update(zip(numbers, self.tokenizer.batch_decode(outputs, skip_special_tokens=True), strict=True))
        return [texts[number] for number in range(len(sentences))]

    def _inputs(self, ids: torch.Tensor, mask: torch.Tensor, numbers: Sequence[int]) -> dict[str, Any]:
        """For `generate`, of the sentences with these numbers."""
        return {"input_ids": ids}
