"""Opens an image file as 8-bit RGB, whatever its depth."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError)
_DEEP_COLOUR = re.compile(r"(RGB[AX]?;16)([BLN])")
"""Matches Pillow's names for 16 bits a channel, of which it keeps only the upper 8."""


def read_photograph(path: Path) -> Image.Image:
    """Returns the image upright and in RGB, as a viewer would show it on white."""
    image, values = _read(path)
    # `values` is set only for an image with more than 8 bits a channel, which Pillow would clip or darken.
    if values is not None:
        image_in_8_bits = Image.fromarray(_in_8_bits(values))
        if "A" in image.getbands():
            image_in_8_bits.putalpha(image.getchannel("A"))
        image = image_in_8_bits

    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def is_stretched(path: Path) -> bool:
    """Returns whether `read_photograph` scales the image by its own range of values."""
    try:
        with Image.open(path) as file:
            if not (_is_deep_grey(file) or _is_deep_colour(file)):
                return False
        _, values = _read(path)
        return values is not None and not _fills_16_bits(values)
    except UNREADABLE:  # Such a file is reported when it is opened for use.
        return False


def _read(path: Path) -> tuple[Image.Image, np.ndarray | None]:
    """Returns the upright image and, if it has more than 8 bits a channel, its values at their full depth."""
    _register_heic()
    with Image.open(path) as file:
        has_lower_bytes = _is_deep_colour(file)
        image = ImageOps.exif_transpose(file)
    # Pillow keeps deep grey values whole, but of 16-bit colours it keeps only the upper 8 bits.
    if not has_lower_bytes:
        return image, np.asarray(image) if _is_deep_grey(image) else None

    with Image.open(path) as file:  # This second read swaps the byte order, so that Pillow keeps the lower 8 bits.
        file.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in file.tile]
        lower_bytes = ImageOps.exif_transpose(file)
    values = (np.asarray(image).astype(np.uint16) << 8) | np.asarray(lower_bytes)
    return image, values[:, :, :3]  # Any alpha channel is left out.


@cache
def _register_heic() -> None:
    """Lets Pillow read HEIC, an iPhone's default format, if pillow-heif is installed. An export may lack it."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


def _is_deep_grey(image: Image.Image) -> bool:
    """Returns whether the image is grey with more than 8 bits, which Pillow holds as integers or floats."""
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(file: Any) -> bool:
    """Returns whether an opened file has 16 bits for each colour. Only its decoder's arguments show that."""
    return any(_other_byte_order(tile.args) != tile.args for tile in getattr(file, "tile", ()))


def _other_byte_order(args: Any) -> Any:
    """Returns the arguments of a Pillow decoder, with the byte order swapped in any 16-bit colour mode."""
    if isinstance(args, tuple):
        return tuple(map(_other_byte_order, args))
    if isinstance(args, str):
        # The first group is the mode, such as "RGB;16". The second is its byte order: Big, Little or Native.
        return _DEEP_COLOUR.sub(lambda match: match[1] + ("L" if match[2] == "B" else "B"), args)
    return args


def _fills_16_bits(values: np.ndarray) -> bool:
    """Returns whether the values are unsigned 16-bit integers that span at least half of that range."""
    return values.dtype.kind == "u" and values.dtype.itemsize == 2 and np.ptp(values) >= 1 << 15


def _in_8_bits(values: np.ndarray) -> np.ndarray:
    """Converts deeper values to bytes.

    A file does not say that it uses only 10 or 12 bits, or what its floats mean. So unless it fills 16 bits, its range
    is stretched from black to white.
    """
    if _fills_16_bits(values):
        return (values >> 8).astype(np.uint8)

    finite_values = values[np.isfinite(values)]
    darkest = float(finite_values.min()) if finite_values.size else 0
    brightest = float(finite_values.max()) if finite_values.size else 0
    shares = (values.astype(np.float64) - darkest) / ((brightest - darkest) or 1)
    shares = np.nan_to_num(shares, posinf=1, neginf=0)
    return (255 * shares).round().astype(np.uint8)
