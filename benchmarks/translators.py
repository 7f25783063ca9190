"""Compares a teacher that translates with its students, by BLEU, size and speed: English into German, on one core.

python benchmarks/translators.py teacher MULTI30K
python benchmarks/translators.py speed MULTI30K RUN...
"""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import typer
from speed.one_core import on_one_core

from dkd.sdk.models import hub
from dkd.sdk.models.exports import Export, resolve_model
from dkd.tasks.translation.data.corpus import Corpus
from dkd.tasks.translation.metrics.bleu import score
from dkd.translate.ct2 import Ct2Translator
from dkd.translate.ct2_conversion import convert
from dkd.translate.ct2_export import export
from dkd.translate.seq2seq import Seq2Seq

TEACHER = "google-t5/t5-base"
TEST_SPLITS = ("test_2016_flickr", "test_2017_flickr")

app = typer.Typer(callback=on_one_core)


class TimedTranslations(NamedTuple):
    texts: list[str]
    seconds: float

    @property
    def sentences_a_second(self) -> float:
        return len(self.texts) / self.seconds


def read_split(root: Path, split: str) -> tuple[list[str], list[str]]:
    """Returns a split's English sources and German references."""
    corpus = Corpus.in_folder(root, "en", "de")
    return list(corpus.lines(split, "en")), list(corpus.lines(split, "de"))


def translate_with_teacher(name: str, sources: list[str], beam: int) -> TimedTranslations:
    """Translates with CTranslate2 in int8. Loading the model is not timed."""
    model = Seq2Seq(resolve_model(name), "en", "de")
    search = model.search(torch.device("cpu"), beam, "int8")
    start_time = time.perf_counter()
    texts = [translation.text for translation in model.translate(search, sources, Counter())]
    return TimedTranslations(texts, time.perf_counter() - start_time)


def translate_with_command(model: Path, sources: list[str], beam: int) -> TimedTranslations:
    """Translates with `dkd translate`. The whole command is timed, with its start."""
    command = [sys.executable, "-m", "dkd", "translate", str(model), f"--beam={beam}"]
    start_time = time.perf_counter()
    process = subprocess.run(command, input="\n".join(sources), capture_output=True, text=True, check=True)
    return TimedTranslations(process.stdout.splitlines(), time.perf_counter() - start_time)


def megabytes(ct2_folder: Path) -> float:
    return (ct2_folder / "model.bin").stat().st_size / 1e6


def measure_student(run: Path, sources: list[str], references: list[str], beam: int, scratch: Path) -> dict[str, Any]:
    """Returns a student's size, BLEU and speed, and how many greedy translations CTranslate2 leaves unchanged."""
    stock_model = Export.find(run)
    fp32_model = scratch / "fp32"
    int8_model = scratch / "int8"
    export(stock_model, fp32_model, "float32")
    export(stock_model, int8_model, "int8")

    stock_texts = translate_with_command(stock_model, sources, beam=1).texts
    fp32_texts = translate_with_command(fp32_model, sources, beam=1).texts
    num_same = sum(stock == converted for stock, converted in zip(stock_texts, fp32_texts, strict=True))
    row: dict[str, Any] = {"model": str(run), "int8 MB": megabytes(int8_model), "same in fp32": num_same}

    for runtime, model in {"transformers": stock_model, "int8": int8_model}.items():
        translations = translate_with_command(model, sources, beam)
        row[f"{runtime} seconds"] = translations.seconds
        row[f"{runtime} BLEU"] = score(translations.texts, references, "de")["bleu_lc_tok"]

    student = Ct2Translator.load(int8_model)
    student.set_search(beam)
    start_time = time.perf_counter()
    student.translate(sources, Counter())
    row["sentences a second"] = len(sources) / (time.perf_counter() - start_time)
    return row


@app.command()
def teacher(root: Path, name: str = TEACHER, beam: int = 5, split: list[str] = list(TEST_SPLITS)) -> None:  # noqa: B006
    """Score and time the teacher on each split."""
    for split_name in split:
        sources, references = read_split(root, split_name)
        translations = translate_with_teacher(name, sources, beam)
        row = {"split": split_name, "sentences a second": translations.sentences_a_second}
        print(json.dumps(row | score(translations.texts, references, "de")), flush=True)


@app.command()
def speed(root: Path, runs: list[Path], name: str = TEACHER, beam: int = 5, split: str = TEST_SPLITS[0]) -> None:
    """Time the teacher on every fifth sentence, and score and time each run's student on all of them."""
    sources, references = read_split(root, split)
    with TemporaryDirectory() as scratch:
        int8_teacher = Path(scratch, "teacher")
        convert(hub.locate(resolve_model(name)), int8_teacher, "int8")
        rate = translate_with_teacher(name, sources[::5], beam).sentences_a_second
        print(json.dumps({"model": name, "int8 MB": megabytes(int8_teacher), "sentences a second": rate}), flush=True)

    for run in runs:
        with TemporaryDirectory() as scratch:
            print(json.dumps(measure_student(run, sources, references, beam, Path(scratch))), flush=True)


if __name__ == "__main__":
    app()
