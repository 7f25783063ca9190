"""Trains the embedding rows of a few tokens, beside LoRA adapters on a frozen model.

A base model has never seen the tokens of the chat template. Their rows are then all nearly the same, so no adapter
could make it prefer the one that ends a reply.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


class RowChanges(nn.Module):
    """What is added to some rows of a matrix."""

    token_ids: torch.Tensor

    def __init__(self, token_ids: Sequence[int], width: int) -> None:
        super().__init__()
        self.register_buffer("token_ids", torch.tensor(token_ids), persistent=False)
        self.changes = nn.Parameter(torch.zeros(len(token_ids), width))

    def forward(self, states: torch.Tensor | None = None, input_ids: torch.Tensor | None = None) -> torch.Tensor:
        """Returns the change to these tokens' logits for the `states`, or else to the embeddings of the `input_ids`."""
        if states is not None:
            return states @ self.changes.T.to(states.dtype)
        assert input_ids is not None
        return (input_ids[..., None] == self.token_ids).to(self.changes.dtype) @ self.changes


class TokenRows(nn.Module):
    def __init__(self, model: Any, token_ids: Sequence[int]) -> None:
        super().__init__()
        embedding = model.get_input_embeddings()
        head = model.get_output_embeddings()
        self.of_output = RowChanges(token_ids, head.weight.shape[1])
        is_tied = embedding.weight is head.weight
        self.of_input = self.of_output if is_tied else RowChanges(token_ids, embedding.weight.shape[1])

        # Bound methods, so that a copy of the student has hooks on its own rows.
        self._hooks = [
            embedding.register_forward_hook(self._change_embeddings),
            head.register_forward_hook(self._change_logits),
        ]

    @torch.no_grad()
    def merge_into(self, model: Any) -> None:
        model.get_output_embeddings().weight[self.of_output.token_ids] += self.of_output.changes
        if self.of_input is not self.of_output:
            model.get_input_embeddings().weight[self.of_input.token_ids] += self.of_input.changes
        self.remove_hooks()

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _change_embeddings(self, embedding: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> Any:
        scale = getattr(embedding, "embed_scale", 1)  # Gemma's embedding scales its rows.
        return output + (self.of_input(input_ids=inputs[0]) * scale).to(output.dtype)

    def _change_logits(self, head: nn.Module, inputs: tuple[torch.Tensor], logits: torch.Tensor) -> torch.Tensor:
        return logits.index_add(-1, self.of_output.token_ids, self.of_output(inputs[0]).to(logits.dtype))
