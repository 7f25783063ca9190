"""Turns a recipe's precision into the dtype that this device computes in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from dkd.errors import UserError
from dkd.torch_internals import cpu_has_amx, cpu_has_bf16

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
"""Maps the name of a precision, as a recipe gives it, to torch's dtype."""

_AMX_TOKEN_MULTIPLE = 64


def choose_precision(requested: Precision | Literal["auto"], device: torch.device) -> Precision:
    """Returns the precision to compute in on this device, or refuses one that the device cannot use.

    `auto` is bf16 only where the hardware has it, since emulated bf16 is slower than fp32.
    """
    if requested == "auto":
        return "bf16" if _has_bf16(device) else "fp32"
    if requested == "fp16" and device.type != "cuda":
        raise UserError("train.precision=fp16 needs a GPU, and this job has none. Use bf16, fp32 or auto.")
    return requested


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return cpu_has_bf16()


@contextmanager
def tf32(device: torch.device, *, enabled: bool = True) -> Iterator[None]:
    """Lets a GPU multiply fp32 matrices on its tensor cores inside the block, which is several times as fast."""
    if device.type == "cpu" or not enabled:
        yield
        return

    was_allowed = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = was_allowed


def token_count_multiple(precision: Precision | Literal["auto"]) -> int:
    """Returns the number that a packed batch's token count should be a multiple of on this machine.

    On a CPU with AMX, oneDNN takes longer to make a bf16 kernel for a new number of rows than to run it. Rounding the
    count up keeps those kernels few.
    """
    uses_amx = precision in ("auto", "bf16") and not torch.cuda.is_available() and cpu_has_amx()
    return _AMX_TOKEN_MULTIPLE if uses_amx else 1
