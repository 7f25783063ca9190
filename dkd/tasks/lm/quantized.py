"""Defines a student that trains through the grid of Q4_0, and is exported as a GGUF file of exactly those weights."""

from pathlib import Path
from typing import Any

import torch

from dkd.api import Q4_0_BLOCK_SIZE, UserError, round_to_q4_0, train_through_q4_0
from dkd.tasks.lm.llama_cpp.errors import Unwritable
from dkd.tasks.lm.student_model import LmStudent
from dkd.tasks.lm.tokens import Encoder

GGUF_NAME = "student-q4_0.gguf"
"""The name of the 4-bit file, inside the export."""


class QuantizedLmStudent(LmStudent):
    """Trains with rounded weights. Validation and the export get the weights that were rounded once, beforehand."""

    predicts_with_16_bit_weights = False  # bf16 cannot hold a scale times a level.

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        train_through_q4_0(self.network)

    def stored_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """Rounds a vector to bf16 too, since validation sees no more of it in a run in bf16."""
        return round_to_q4_0(weight) if weight.ndim > 1 else weight.bfloat16().float()

    def export(self, folder: Path) -> None:
        from dkd.tasks.lm.llama_cpp.export import export_gguf  # It needs the `gguf` package.

        super().export(folder)
        export_gguf(folder, folder / GGUF_NAME)


def check_quantizable(model: Any, encoder: Encoder, name: str) -> None:
    """Refuses a student, which may be on the meta device, that no Q4_0 file could hold as it is trained."""
    # These need the `gguf` package.
    from dkd.tasks.lm.llama_cpp.architectures import Architecture
    from dkd.tasks.lm.llama_cpp.prompting import Prompting
    from dkd.tasks.lm.llama_cpp.vocabulary import Vocabulary

    try:
        Architecture.of(model.config)
        Prompting.of(encoder, Vocabulary.of(encoder.tokenizer, len(encoder.tokenizer)))
    except Unwritable as reason:
        raise UserError(f"student.quantize makes a GGUF file, which {name} cannot be: {reason}.") from None
    if model.config.get_text_config() is not model.config:
        raise UserError(f"student.quantize takes a model that reads only text, and {name} reads images too.")

    for weight_name, weight in model.named_parameters():
        if weight.ndim > 1 and weight.shape[-1] % Q4_0_BLOCK_SIZE:
            raise UserError(
                f"Q4_0 needs rows of a multiple of {Q4_0_BLOCK_SIZE} weights, and the student's {weight_name} has "
                f"{weight.shape[-1]}. Choose another shape, or unset student.quantize."
            )
