"""Defines the module that is trained: its loss terms, its batches, and how it is exported."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dkd.api import Collator, ModelInfo, StudentModel, save_model, save_tokenizer
from dkd.tasks.lm.batch import Batch, PackingCollator, UnpackedCollator
from dkd.tasks.lm.loading import Description
from dkd.tasks.lm.network import CausalModel, decoder_of
from dkd.tasks.lm.predictor import LmPredictor
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.start import merge_adapters
from dkd.tasks.lm.token_rows import TokenRows

_log = logging.getLogger("dkd")


class LmStudent(StudentModel):
    """Trains a causal model on the labels, with cross-entropy, and on the teacher's targets, with KL divergence."""

    predicts_with_16_bit_weights = True

    def __init__(
        self,
        recipe: LmRecipe,
        network: CausalModel,
        tokenizer: Any,
        token_rows: TokenRows | None = None,
        mean_reply_tokens: int = 0,
        new_ids: torch.Tensor | None = None,
    ) -> None:
        """`mean_reply_tokens` is the length of the validation set's own replies, which sets the cost of writing one.

        `new_ids` has the student's id for each of the cache's, if its vocabulary is trimmed.
        """
        super().__init__()
        self.recipe = recipe
        self.network = network
        self.tokenizer = tokenizer
        self.token_rows = token_rows
        self.mean_reply_tokens = mean_reply_tokens
        self.new_ids = new_ids
        self._flops_per_token = _training_flops(self._layer_matrices())
        self._flops_per_label = _training_flops([network.model.get_output_embeddings().weight])

    def _layer_matrices(self) -> list[nn.Parameter]:
        """Returns the matrices that every token is multiplied by: all but the embeddings and the output layer."""
        model = self.network.model
        excluded_ids = {id(module.weight) for module in self.modules() if isinstance(module, nn.Embedding)}
        excluded_ids.add(id(model.get_output_embeddings().weight))
        matrices = [parameter for parameter in decoder_of(model).parameters() if parameter.ndim > 1]
        return [matrix for matrix in matrices if id(matrix) not in excluded_ids]

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        hidden_states = self.network.hidden_states(batch.rows)  # [labels, width]

        # The fused output layer reads the weight directly, so the hook that adds the trainable changes never runs.
        added_logits = None
        if self.token_rows:
            output_rows = self.token_rows.of_output
            added_logits = (output_rows.token_ids, output_rows(hidden_states))

        loss = self.recipe.loss
        return self.network.output(
            hidden_states,
            batch.rows.labels,
            batch.teacher,
            ce=loss.ce,
            kl=loss.kl,
            temperature=loss.temperature,
            rest=batch.tail_mass,
            added_logits=added_logits,
            keeps_weights=True,
        )

    def match_checkpoint(self, names: Collection[str]) -> None:
        """Drops the trainable token rows if the checkpoint, whose tensors have these `names`, has none."""
        if self.token_rows and not any(name.startswith("token_rows.") for name in names):
            _log.warning(
                "dkd 0.2 began this run with the rows of the chat template's tokens frozen, so its student may never "
                "end a reply. It resumes as it was. A new run trains those rows."
            )
            self.token_rows.remove_hooks()
            self.token_rows = None

    def flops(self, batch: Batch) -> int:
        return self._flops_per_token * batch.rows.token_count + self._flops_per_label * batch.rows.label_count

    def collator(self) -> Collator:
        if self.network.is_packed:
            return PackingCollator(self.recipe.loss, self._flops_per_token, self._flops_per_label, self.new_ids)
        return UnpackedCollator(self.recipe.loss, self.new_ids)

    def predictor(self) -> LmPredictor:
        info = ModelInfo.of(self.network.model)
        predictor = LmPredictor.of_student(self.network.eval(), "the student", self.tokenizer, self.recipe, info)
        return replace(predictor, mean_reply_tokens=self.mean_reply_tokens)

    def export(self, folder: Path) -> None:
        merge_adapters(self.network.model)
        if self.token_rows:
            self.token_rows.merge_into(self.network.model)
        save_model(self.network.model, folder)
        is_trimmed = self.new_ids is not None
        save_tokenizer(self.tokenizer, folder, original=None if is_trimmed else self.recipe.teacher.model)
        Description(as_chat=self.recipe.data.as_chat, quantization=self.recipe.student.quantize).save(folder)


def _training_flops(matrices: Sequence[torch.Tensor]) -> int:
    """Counts the FLOPs of one token's forward and backward pass. A frozen matrix needs no gradient of its own."""
    flops = 0
    for matrix in matrices:
        products = 3 if matrix.requires_grad else 2  # The output, the input's gradient and the matrix's gradient.
        flops += products * 2 * matrix.numel()  # A product multiplies and adds once for each element.
    return flops
