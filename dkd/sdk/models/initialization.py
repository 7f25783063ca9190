"""Gives a new model its first weights: from a fixed seed, or from a pretrained embedding."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def fixed_seed(seed: int) -> Iterator[None]:
    """Draws the block's random numbers on the CPU from `seed`, and then leaves torch's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def init_embedding(embedding: torch.Tensor, pretrained: torch.Tensor) -> None:
    """Fills `embedding`, in place, with the rows of a pretrained table, projected on their principal axes.

    Args:
        embedding: [vocab_size, width]. It gets a standard deviation of width ** -0.5.
        pretrained: [vocab_size, pretrained_width]. A token whose row is all zeros keeps its row of `embedding`.
    """
    width = embedding.shape[1]
    has_row = pretrained.any(dim=1)
    rows = pretrained[has_row].double()
    rows -= rows.mean(dim=0)

    # `eigh` puts the axis of the least variance first.
    eigenvectors = torch.linalg.eigh(rows.T @ rows).eigenvectors
    axes = eigenvectors.flip(1)[:, :width]  # [pretrained_width, at most width]

    # An axis's sign is arbitrary. Making its largest entry positive gives the same result on every machine.
    largest_entries = axes.gather(0, axes.abs().argmax(dim=0, keepdim=True))
    axes *= largest_entries.sign()

    projected = rows @ axes
    embedding[has_row, : axes.shape[1]] = (projected / projected.std() * width**-0.5).float()
