"""Writes and reads text files by line."""

from pathlib import Path


def write(name, lines):
    """Writes a file that has these lines."""
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def lines(name):
    """Returns a file's lines. Unlike `splitlines`, it splits only at a line feed."""
    return Path(name).read_text().split("\n")[:-1]
