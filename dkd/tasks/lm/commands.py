"""Declares what the language-model task adds to the command line."""

from pathlib import Path

from dkd.api import Commands


def _write_sample(folder: Path) -> list[Path]:
    from dkd.tasks.lm import sample  # It imports torch, and every `dkd` command imports this module.

    return sample.write(folder)


commands = Commands(write_sample=_write_sample)
