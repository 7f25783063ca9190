"""Turns a recipe's precision into the number type that this device computes in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from dkd.errors import UserError

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose(wanted: Precision | Literal["auto"], device: torch.device) -> Precision:
    """`auto` is bf16 where the hardware has it, since emulated bf16 is slower than fp32."""
    if wanted == "auto":
        return "bf16" if _has_bf16(device) else "fp32"
    if wanted == "fp16" and device.type != "cuda":
        raise UserError("train.precision=fp16 needs a GPU, and this job has none. Use bf16, fp32 or auto.")
    return wanted


@contextmanager
def tf32(device: torch.device, *, enabled: bool = True) -> Iterator[None]:
    """In this block a GPU may multiply fp32 matrices on its tensor cores, which is several times as fast."""
    if device.type == "cpu" or not enabled:
        yield
        return
    was_allowed = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = was_allowed


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def row_multiple(wanted: str) -> int:
    """With AMX, oneDNN takes longer to make a kernel for a new number of rows than to run it. So keep those few."""
    uses_amx = wanted in ("auto", "bf16") and not torch.cuda.is_available() and torch.cpu._is_amx_tile_supported()
    return 64 if uses_amx else 1
