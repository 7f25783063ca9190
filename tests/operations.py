"""Counts a student's operations with PyTorch's own counter, to check the student's formula against."""

import torch
from torch.utils.flop_counter import FlopCounterMode


def counted_by_pytorch(student, batch):
    """Returns the FLOPs of the products with weight matrices, in one forward and backward pass.

    Attention's products are batched, and so are left out.
    """
    aten = torch.ops.aten
    with FlopCounterMode(display=False, custom_mapping={aten.addmm_: _in_place_addmm_flops}) as counter:
        sum(student(batch).values()).backward()

    flops_by_operation = counter.get_flop_counts()["Global"]
    return sum(flops_by_operation.get(operation, 0) for operation in (aten.mm, aten.addmm, aten.addmm_))


def _in_place_addmm_flops(input_shape, left_shape, right_shape, **_):
    """Counts `addmm_`, for which PyTorch has no formula."""
    rows, inner_size = left_shape
    return 2 * rows * inner_size * right_shape[1]
