"""Times `dkd cache` with a real teacher, and again after the corpus has changed a little.

python benchmarks/second_job.py translation MULTI30K [--rows N] [KEY=VALUE]...
python benchmarks/second_job.py vqa XGQA [--rows N] [KEY=VALUE]...

Between the two jobs the corpus is shuffled, 1% of it is edited, 1% deleted and 1% added. Each job has one core, and
the times are those of the whole commands.
"""

import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

import typer
from speed.setting import hardware

from dkd import api

Row = dict[str, Any]


@dataclass
class Corpus:
    rows: list[Row]
    text_column: str
    """The column that the teacher reads, and that is edited."""
    file_name: str
    arguments: list[str]
    """The recipe, and its overrides."""


def multi30k(root: Path) -> Corpus:
    folder = api.CorpusFolder(root)
    pairs = zip(api.read_lines(folder.file("train.en")), api.read_lines(folder.file("train.de")), strict=True)
    rows = [{"en": english, "de": german} for english, german in pairs]
    return Corpus(rows, "en", "train.jsonl", ["translation/sequence-level", "teacher.translator=google-t5/t5-small"])


def xgqa(root: Path) -> Corpus:
    questions = api.read_json(api.CorpusFolder(root).file("testdev_en_lxmert.json"))
    questions.sort(key=lambda question: question["img_id"])  # So the first rows are about few photographs.
    rows = [
        {
            "id": question["question_id"],
            "image": question["img_id"],
            "question": question["sent"],
            "answer": next(iter(question["label"])),
        }
        for question in questions
    ]
    arguments = ["vqa/photos", "data.train=questions.jsonl", f"data.images={root / 'images'}", "data.languages=en"]
    return Corpus(rows, "question", "questions.jsonl", arguments)


CORPORA: dict[str, Callable[[Path], Corpus]] = {"translation": multi30k, "vqa": xgqa}


def time_job(corpus: Corpus, rows: list[Row], folder: Path, overrides: list[str]) -> dict[str, Any]:
    """Writes the rows as the corpus, and returns the cache job's seconds and what it says that it reused."""
    (folder / corpus.file_name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [*corpus.arguments, f"data.root={folder}", *overrides]
    subprocess.run([sys.executable, "-m", "dkd", "fetch", *arguments], cwd=folder, check=True, stdout=sys.stderr)

    start_time = time.perf_counter()
    cpu_seconds_before = _cpu_seconds_of_children()
    command = [sys.executable, "-m", "dkd", "cache", *arguments, "--ranks=1"]
    job = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - start_time
    print(job.stderr, file=sys.stderr)
    if job.returncode:
        sys.exit("The cache job failed.")
    return {
        "seconds": round(seconds, 1),
        "cpu_seconds": round(_cpu_seconds_of_children() - cpu_seconds_before, 1),
        "columns": re.findall(r".+\(reused [\d,]+, computed [\d,]+\)", job.stderr),
    }


def _cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def main(
    task: Literal["translation", "vqa"],
    root: Path,
    overrides: Annotated[list[str] | None, typer.Argument()] = None,
    rows: Annotated[int | None, typer.Option(help="Use only so many of the corpus's rows.")] = None,
) -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    corpus = CORPORA[task](root.resolve())
    generator = random.Random(1)
    all_rows = corpus.rows[:rows]
    generator.shuffle(all_rows)

    one_percent = len(all_rows) // 100
    added_rows = all_rows[:one_percent]
    first_rows = all_rows[one_percent:]
    column = corpus.text_column
    edited_rows = [row | {column: f"Now, {row[column]}"} for row in first_rows[:one_percent]]
    # The next 1% after the edited rows is deleted.
    second_rows = [*added_rows, *edited_rows, *first_rows[2 * one_percent :]]
    generator.shuffle(second_rows)

    with TemporaryDirectory() as scratch:
        first = time_job(corpus, first_rows, Path(scratch), overrides or [])
        second = time_job(corpus, second_rows, Path(scratch), overrides or [])

    share = round(second["seconds"] / first["seconds"], 3)
    print(
        json.dumps(
            {"rows": len(first_rows), "first": first, "second": second, "share": share, "hardware": hardware("cpu")}
        )
    )


if __name__ == "__main__":
    typer.run(main)
