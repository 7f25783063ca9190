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
"""Pillow's names for 16 bits a channel, of which it keeps only the upper 8."""


def read_photograph(path: Path) -> Image.Image:
    """Upright and in RGB, as a viewer would show it on white."""
    image, values = _read(path)
    if values is not None:
        narrowed = Image.fromarray(_in_8_bits(values))
        if "A" in image.getbands():
            narrowed.putalpha(image.getchannel("A"))
        image = narrowed
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def is_stretched(path: Path) -> bool:
    """Whether it is scaled by its own range. One that cannot be read is named when it is opened."""
    try:
        with Image.open(path) as file:
            is_deep = _is_deep_grey(file) or _is_deep_colour(file)
        return is_deep and (values := _read(path)[1]) is not None and not _fills_16_bits(values)
    except UNREADABLE:
        return False


def _read(path: Path) -> tuple[Image.Image, np.ndarray | None]:
    """The upright image, and its whole values if they have more than 8 bits."""
    _register_heic()
    with Image.open(path) as file:
        has_lower_bytes, image = _is_deep_colour(file), ImageOps.exif_transpose(file)
    if not has_lower_bytes:
        return image, np.asarray(image) if _is_deep_grey(image) else None
    with Image.open(path) as file:  # Read in the other byte order, the lower bytes are the ones that Pillow keeps.
        file.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in file.tile]
        lower = ImageOps.exif_transpose(file)
    return image, (np.asarray(image).astype(np.uint16) << 8 | np.asarray(lower))[:, :, :3]


@cache
def _register_heic() -> None:
    """HEIC is an iPhone's default format. An export that runs without dkd reads it if pillow-heif is installed."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(file: Any) -> bool:
    return any(_other_byte_order(tile.args) != tile.args for tile in getattr(file, "tile", ()))


def _other_byte_order(args: Any) -> Any:
    if isinstance(args, tuple):
        return tuple(map(_other_byte_order, args))
    return _DEEP_COLOUR.sub(lambda m: m[1] + ("L" if m[2] == "B" else "B"), args) if isinstance(args, str) else args


def _fills_16_bits(values: np.ndarray) -> bool:
    return values.dtype.kind == "u" and values.dtype.itemsize == 2 and np.ptp(values) >= 1 << 15


def _in_8_bits(values: np.ndarray) -> np.ndarray:
    """A file does not say that it uses only 10 or 12 bits, or what its floats mean. So its range is stretched."""
    if _fills_16_bits(values):
        return (values >> 8).astype(np.uint8)
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 0)
    shares = np.nan_to_num((values.astype(np.float64) - low) / ((high - low) or 1), posinf=1, neginf=0)
    return (255 * shares).round().astype(np.uint8)
