"""Paths as users type them."""

import os.path
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """As in a shell, `~name` is an ordinary name if there is no such user. `Path.expanduser` raises there."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
