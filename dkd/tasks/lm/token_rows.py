"""Trains the embedding rows of a few tokens, beside LoRA adapters on a frozen model.

A base model has never seen the tokens of the chat template. Their rows are then all nearly the same, so no adapter
could make it prefer the one that ends a reply.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


class RowChanges(nn.Module):
    """A trainable change to some rows of an embedding or an output layer, which starts at zero."""

    token_ids: torch.Tensor

    def __init__(self, token_ids: Sequence[int], width: int) -> None:
        super().__init__()
        self.register_buffer("token_ids", torch.tensor(token_ids), persistent=False)
        self.changes = nn.Parameter(torch.zeros(len(token_ids), width))  # [rows, width]

    def forward(self, hidden_states: torch.Tensor | None = None, input_ids: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the change to these tokens' logits for `hidden_states`, or else to the embeddings of `input_ids`.

        Both uses go through `forward`, since ZeRO-3 gathers a module's weights only when the module is called.
        """
        if hidden_states is not None:
            return hidden_states @ self.changes.T.to(hidden_states.dtype)  # [..., rows]

        assert input_ids is not None
        one_hot = (input_ids[..., None] == self.token_ids).to(self.changes.dtype)  # [..., rows]
        return one_hot @ self.changes  # [..., width]


class TokenRows(nn.Module):
    """Adds trainable changes to some tokens' rows of a model's embedding and output layer, by forward hooks.

    The names `of_input` and `of_output` are stored in checkpoints. They are one module if the two layers are tied.
    """

    def __init__(self, model: Any, token_ids: Sequence[int]) -> None:
        super().__init__()
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        self.of_output = RowChanges(token_ids, head.weight.shape[1])
        is_tied = embedding.weight is head.weight
        self.of_input = self.of_output if is_tied else RowChanges(token_ids, embedding.weight.shape[1])

        # The hooks are bound methods, so that a copy of the student has hooks on its own rows.
        self._hooks = [
            embedding.register_forward_hook(self._change_embeddings),
            head.register_forward_hook(self._change_logits),
        ]

    @torch.no_grad()
    def merge_into(self, model: Any) -> None:
        """Adds the changes to the model's own weights, and removes the hooks."""
        model.get_output_embeddings().weight[self.of_output.token_ids] += self.of_output.changes
        if self.of_input is not self.of_output:
            model.get_input_embeddings().weight[self.of_input.token_ids] += self.of_input.changes
        self.remove_hooks()

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _change_embeddings(self, embedding: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> Any:
        scale = getattr(embedding, "embed_scale", 1)  # Gemma's embedding scales its rows.
        change = self.of_input(input_ids=inputs[0]) * scale
        return output + change.to(output.dtype)

    def _change_logits(self, head: nn.Module, inputs: tuple[torch.Tensor], logits: torch.Tensor) -> torch.Tensor:
        change = self.of_output(hidden_states=inputs[0])
        return logits.index_add(-1, self.of_output.token_ids, change.to(logits.dtype))
