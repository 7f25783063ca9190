"""Resolves paths as users type them."""

import os.path
from pathlib import Path


def expand_user(path: str | Path) -> Path:
    """Returns the path with a leading `~` or `~name` replaced by that home folder.

    As in a shell, `~name` is an ordinary name if there is no such user. `Path.expanduser` raises an error there.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111
