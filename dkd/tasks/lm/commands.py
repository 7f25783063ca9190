"""What the task of language models adds to the command line."""

from pathlib import Path

from dkd.commands.plugin import Commands


def _write_sample(folder: Path) -> list[Path]:
    from dkd.tasks.lm import sample

    return sample.write(folder)


commands = Commands(write_sample=_write_sample)
