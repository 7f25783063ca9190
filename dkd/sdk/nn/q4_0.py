"""Trains a model through llama.cpp's Q4_0 grid, so that storing it in 4 bits changes nothing more.

Q4_0 cuts each row of a matrix into blocks of 32. A block has one scale in fp16, and an integer from −8 to 7 for each
weight. The forward pass uses those rounded weights, and the gradient passes straight through to the unrounded ones.
"""

import torch
from torch import nn

from dkd.sdk.targets.output_layer import FusedOutputLayer

Q4_0_BLOCK_SIZE = 32


def round_to_q4_0(weight: torch.Tensor) -> torch.Tensor:
    """Returns the weights that a Q4_0 file gives back, in fp32. Quantizing those again changes none of them.

    They are rounded to bf16 first. A pass in bf16 sees no more of them, and must find the grid that the export gets.
    """
    blocks = weight.detach().bfloat16().float().unflatten(-1, (-1, Q4_0_BLOCK_SIZE))
    extremes = blocks.gather(-1, blocks.abs().argmax(dim=-1, keepdim=True))
    scales = extremes / -8
    inverse_scales = torch.where(scales == 0, 0, 1 / scales)
    levels = (blocks * inverse_scales + 8.5).trunc().clamp(0, 15) - 8
    return (levels * scales.half().float()).flatten(-2)


def _straight_through(weight: torch.Tensor) -> torch.Tensor:
    """Returns the rounded weights, with the gradient of the unrounded ones."""
    return round_to_q4_0(weight).to(weight.dtype) + (weight - weight.detach())


class _RoundingLinear(nn.Linear):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        weight = _straight_through(self.weight) if self.training else self.weight
        return nn.functional.linear(inputs, weight, self.bias)


class _RoundingEmbedding(nn.Embedding):
    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        rows = super().forward(input_ids)
        if self.training:  # No block spans two rows, so only the rows that are read need rounding.
            rows = _straight_through(rows)
        scale = getattr(self, "embed_scale", None)  # Gemma's embedding scales its rows.
        return rows if scale is None else rows * scale.to(rows.dtype)


def train_through_q4_0(model: nn.Module) -> None:
    """Has each linear layer, embedding and fused output layer round its weight while the model is in training mode.

    Outside training they take their weights as they are. Round those once, in `StudentModel.stored_weight`.
    """
    for module in model.modules():
        if isinstance(module, FusedOutputLayer):
            module.training_weight = _straight_through
        elif isinstance(module, nn.Linear):
            module.__class__ = _RoundingLinear
        elif isinstance(module, nn.Embedding):
            module.__class__ = _RoundingEmbedding
