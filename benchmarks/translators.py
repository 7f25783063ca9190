"""A teacher that translates beside its students: BLEU, size and speed, on one core, from English into German.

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

TEACHER, TESTS = "google-t5/t5-base", ("test_2016_flickr", "test_2017_flickr")
app = typer.Typer(callback=on_one_core)


def sides(root: Path, split: str) -> list[list[str]]:
    corpus = Corpus(root, "en", "de", "Run `dkd data get multi30k DIR`.")
    return [list(corpus.lines(split, language)) for language in ("en", "de")]


def teachers_translations(name: str, sources: list[str], beam: int) -> tuple[list[str], float]:
    """By CTranslate2 in int8, with the sentences a second."""
    model = Seq2Seq(resolve_model(name), "en", "de")
    search, started = model.search(torch.device("cpu"), beam, "int8"), time.perf_counter()
    texts = [one.text for one in model.translate(search, sources, Counter())]
    return texts, len(texts) / (time.perf_counter() - started)


def whole_command(model: Path, sources: list[str], beam: int) -> tuple[list[str], float]:
    """With its seconds."""
    command, started = [sys.executable, "-m", "dkd", "translate", str(model), f"--beam={beam}"], time.perf_counter()
    said = subprocess.run(command, input="\n".join(sources), capture_output=True, text=True, check=True).stdout
    return said.splitlines(), time.perf_counter() - started


def megabytes(folder: Path) -> float:
    return (folder / "model.bin").stat().st_size / 1e6


@app.command()
def teacher(root: Path, name: str = TEACHER, beam: int = 5, split: list[str] = list(TESTS)) -> None:  # noqa: B006
    for one in split:
        sources, references = sides(root, one)
        texts, rate = teachers_translations(name, sources, beam)
        print(json.dumps({"split": one, "sentences a second": rate} | score(texts, references, "de")), flush=True)


@app.command()
def speed(root: Path, runs: list[Path], name: str = TEACHER, beam: int = 5, split: str = TESTS[0]) -> None:
    """The teacher is timed on every fifth sentence."""
    sources, references = sides(root, split)
    with TemporaryDirectory() as scratch:
        convert(hub.locate(resolve_model(name)), converted := Path(scratch, "teacher"), "int8")
        _, rate = teachers_translations(name, sources[::5], beam)
        print(json.dumps({"model": name, "int8 MB": megabytes(converted), "sentences a second": rate}), flush=True)
        for number, run in enumerate(runs):
            stock, fp32, int8 = Export.find(run), Path(scratch, f"{number}-fp32"), Path(scratch, f"{number}-int8")
            export(stock, fp32, "float32")
            export(stock, int8, "int8")
            greedy = zip(*(whole_command(model, sources, 1)[0] for model in (stock, fp32)), strict=True)
            row = {"model": str(run), "int8 MB": megabytes(int8), "same in fp32": sum(a == b for a, b in greedy)}
            for kind, model in {"transformers": stock, "int8": int8}.items():
                texts, row[f"{kind} seconds"] = whole_command(model, sources, beam)
                row[f"{kind} BLEU"] = score(texts, references, "de")["bleu_lc_tok"]
            (student := Ct2Translator.load(int8)).search_with(beam)
            started = time.perf_counter()
            student.translate(sources, Counter())
            print(json.dumps(row | {"sentences a second": len(sources) / (time.perf_counter() - started)}), flush=True)


if __name__ == "__main__":
    app()
