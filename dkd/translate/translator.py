"""Runs a student under `transformers`, with stock `generate`, and saves it as an export."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForSeq2SeqLM

from dkd.distributed.devices import local_device
from dkd.sdk.generation.batches import generate_in_batches
from dkd.sdk.generation.outputs import Generation
from dkd.sdk.models.loading import load_model, load_tokenizer
from dkd.sdk.models.saving import save_model, save_tokenizer
from dkd.sdk.scored_models import ModelInfo
from dkd.translate.line_translator import LineTranslator, TranslatorExport, language_token
from dkd.weights.placement import place

# The source tokens in a batch, counted once for each beam.
_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 32768


class Translator(LineTranslator):
    """A student as a `transformers` model with its tokenizer."""

    @classmethod
    def load(cls, folder: Path, device: torch.device | None = None, *, is_teacher: bool = False) -> Self:
        """Loads an export, in the dtype that it was saved in. The default device is this process's own.

        A teacher follows any `cache.device_map`.
        """
        TranslatorExport.check_transformers_model(folder)
        description = TranslatorExport.of(folder)
        device = device or local_device()

        role = "an exported student"
        model = load_model(
            AutoModelForSeq2SeqLM, folder, dtype="auto", device=device if is_teacher else None, role=role
        )
        tokenizer = load_tokenizer(folder, role=role)
        return cls(place(model, device), tokenizer, description.targets, folder=folder)

    def save(self, folder: Path) -> None:
        save_model(self.model, folder)
        save_tokenizer(self.tokenizer, folder)
        TranslatorExport(targets=self.targets).save(folder)

    @property
    def info(self) -> ModelInfo:
        """The student's size and runtime, for the table that ends a run."""
        info = ModelInfo.of(self.model, self.folder)
        return replace(info, runtime=f"{info.runtime}, beam {self.model.generation_config.num_beams or 1}")

    @property
    def max_tokens(self) -> int:
        return self.tokenizer.model_max_length

    @property
    def backend(self) -> Any:
        return self.tokenizer.backend_tokenizer

    def set_search(self, beam: int, length_penalty: float | None = None) -> None:
        config = self.model.generation_config
        config.num_beams = beam
        if beam > 1:
            config.early_stopping = True
            if length_penalty is not None:
                config.length_penalty = length_penalty
        else:
            # transformers refuses to save these two beside a greedy search.
            config.early_stopping = None
            config.length_penalty = None

    def _generate(self, parts: list[list[int]]) -> list[Generation]:
        start_token_id = self.tokenizer.convert_tokens_to_ids(language_token(self.targets[0]))

        def generate_batch(input_ids: torch.Tensor, attention_mask: torch.Tensor, indices: list[int]) -> torch.Tensor:
            output_ids = self.model.generate(
                **self._model_inputs(input_ids, attention_mask, indices),
                attention_mask=attention_mask,
                decoder_start_token_id=start_token_id,
            )
            return output_ids[:, 1:]  # The start token is left out.

        device = self.model.device
        # The limit counts each source token once for each beam.
        batch_tokens = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
        return generate_in_batches(
            parts,
            generate_batch,
            device=device,
            batch_tokens=batch_tokens // self.model.generation_config.num_beams,
            stop_token_ids=[self.tokenizer.eos_token_id],
        )

    def _model_inputs(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, indices: Sequence[int]
    ) -> dict[str, Any]:
        """Returns the source's arguments for `generate`, for the batch of the parts with these `indices`.

        A subclass overrides this to run the encoder itself.
        """
        return {"input_ids": input_ids}

    def _decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=True)
