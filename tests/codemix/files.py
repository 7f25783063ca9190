from pathlib import Path


def write(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def lines(name):
    return Path(name).read_text().split("\n")[:-1]
