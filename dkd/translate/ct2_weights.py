"""Counts the parameters of a CTranslate2 model. CTranslate2 has no call for that, so this reads its file's headers."""

import math
import os
import struct
from pathlib import Path
from typing import BinaryIO

WEIGHTS_FILE = "model.bin"
_FORMAT_VERSION = 6
_NOT_LEARNED = ("_scale", "/position_encodings/encodings")
"""The endings of the names of the quantization's scales, and of a student's sinusoidal positions."""


def count_parameters(folder: Path) -> int | None:
    """Returns the number of a converted student's parameters, or None if its file has an unknown format or is cut off.

    Tied weights are stored once, and so count once.
    """
    with (folder / WEIGHTS_FILE).open("rb") as file:
        try:
            return _count_in(file)
        except struct.error:
            return None


def _count_in(file: BinaryIO) -> int | None:
    if _read_number(file, "I") != _FORMAT_VERSION:
        return None
    _read_name(file)  # The kind of model.
    _read_number(file, "I")  # Its revision.

    total = 0
    for _ in range(_read_number(file, "I")):
        name = _read_name(file)
        shape = [_read_number(file, "I") for _ in range(_read_number(file, "B"))]
        _read_number(file, "B")  # The type of the values.
        file.seek(_read_number(file, "I"), os.SEEK_CUR)

        # A variable with no dimensions is a setting, such as the number of heads.
        if shape and not name.endswith(_NOT_LEARNED):
            total += math.prod(shape)

    _read_number(file, "I")  # The number of tied names follows the last variable, unless the file is cut off.
    return total


def _read_number(file: BinaryIO, code: str) -> int:
    """Reads one number whose type has this `struct` code."""
    (number,) = struct.unpack(code, file.read(struct.calcsize(code)))
    return number


def _read_name(file: BinaryIO) -> str:
    """Reads a string, which has its length before it and a NUL at its end."""
    return file.read(_read_number(file, "H"))[:-1].decode(errors="replace")
