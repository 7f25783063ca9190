"""Opens a user's photograph, or says why it cannot."""

from pathlib import Path

from PIL import Image

from dkd.errors import UserError, first_line
from dkd.standalone.pixels import UNREADABLE, read_photograph


def open_photograph(path: Path) -> Image.Image:
    """Returns the photograph upright and in 8-bit RGB, or raises a `UserError` that names the file."""
    try:
        return read_photograph(path)
    except UNREADABLE as error:
        raise UserError(
            f"{path} is not a photograph that can be read ({first_line(error)}). Copy it again, or save it as JPEG."
        ) from None
