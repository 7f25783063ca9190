"""The commands of the translation task."""

import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from dkd.commands.options import AsJson
from dkd.commands.output import describe_scores, report, stdout_to_stderr
from dkd.commands.plugin import Commands
from dkd.errors import UserError
from dkd.io.download import Public
from dkd.io.lines import arriving_lines, opened, read_lines
from dkd.reporting.progress import Progress, log

if TYPE_CHECKING:
    from dkd.translate.line_translator import LineTranslator

app = typer.Typer()
score = typer.Typer()


@app.command()
def translate(
    model: Annotated[Path, typer.Argument(help="An exported student, its run's folder, or its CTranslate2 folder.")],
    file: Annotated[Path | None, typer.Argument(help="A sentence a line. Default: standard input.")] = None,
    to: Annotated[str | None, typer.Option(help="The language to write. Default: the recipe's target.")] = None,
    beam: Annotated[int | None, typer.Option(min=1, help="The beam size. Default: the recipe's.")] = None,
    split: Annotated[bool, typer.Option(help="Translate each sentence of a line by itself.")] = True,
    given: Annotated[Path | None, typer.Option(help="For student.retrieval=given: each line's images.")] = None,
    images: Annotated[Path | None, typer.Option(help="Their folder, or their stored features.")] = None,
    as_json: AsJson = False,
) -> None:
    """Translate text, one line out for each line in. A pipe's lines are answered as they come."""
    from dkd.translate.line_translator import CHUNK

    translator = _translator(model).into(to) if to else _translator(model)
    if beam:
        translator.search_with(beam)
    if given or images:
        translator = _with_images(translator, file, given, images)
    counts, translations = Counter[str](), list[str]()
    with ExitStack() as held:
        if file and file.is_file():  # A fault anywhere in it is found before any output.
            lines, total = read_lines(file), sum(1 for _ in read_lines(file))
            ready: Iterator[list[str]] = iter(lambda: list(islice(lines, CHUNK)), [])
        elif file and file != Path("-"):
            ready, total = arriving_lines(held.enter_context(opened(file)), str(file)), None
        else:
            ready, total = arriving_lines(sys.stdin.buffer, "standard input"), None
        progress = held.enter_context(Progress("translate", "lines", total, bar=not sys.stdout.isatty()))
        for chunk in (block[start : start + CHUNK] for block in ready for start in range(0, len(block), CHUNK)):
            done = translator.translate(chunk, counts, by_sentence=split)
            if as_json:
                translations += done
            else:
                print(*done, sep="\n", flush=True)
            progress.advance(len(chunk))
    for what, number in (+counts).items():
        log.info(f"{what}: {number:,}")
    if as_json:
        report({"translations": translations, "counts": +counts}, as_json, describe_scores)


def _translator(model: Path) -> "LineTranslator":
    from dkd.sdk.models.exports import find_export
    from dkd.translate.line_translator import Description

    if (runtime := Description.of(folder := find_export(model)).runtime) == "ctranslate2":
        from dkd.translate.ct2 import Ct2Translator

        return Ct2Translator.load(folder)
    from dkd.distributed.devices import local_device
    from dkd.translate.translator import Translator

    if runtime == "retrieval":
        from dkd.tasks.translation.retrieval.translator import RetrievingTranslator

        return RetrievingTranslator.load(folder, local_device())
    return Translator.load(folder, local_device())


def _with_images(
    translator: "LineTranslator", file: Path | None, given: Path | None, images: Path | None
) -> "LineTranslator":
    from dkd.tasks.translation.retrieval.files import read_image_lists
    from dkd.tasks.translation.retrieval.translator import RetrievingTranslator

    if not (isinstance(translator, RetrievingTranslator) and translator.bank.way == "given"):
        raise UserError("Only a student that was trained with student.retrieval=given takes --given and --images.")
    if not (file and file.is_file() and given and images):
        raise UserError("Give a file of sentences, and both --given and --images.")
    return translator.with_images(read_image_lists(given, sum(1 for _ in read_lines(file))), images)


class Format(StrEnum):
    CTRANSLATE2 = "ctranslate2"


class Quantization(StrEnum):
    INT8 = "int8"


@app.command()
def export(
    model: Annotated[Path, typer.Argument(help="An exported translator, or its run's folder.")],
    out: Annotated[Path, typer.Option(help="A new folder.")],
    form: Annotated[Format, typer.Option("--format", help="The runtime to convert it for.")] = Format.CTRANSLATE2,
    quantize: Annotated[Quantization | None, typer.Option(help="The weights' type. Default: fp32.")] = None,
    as_json: AsJson = False,
) -> None:
    """Convert a translator for CTranslate2, which is several times as fast. `dkd translate` takes the result."""
    from dkd.sdk.models.exports import find_export
    from dkd.translate import ct2_export

    with stdout_to_stderr():
        ct2_export.export(find_export(model), out.resolve(), quantize or "float32")
    size = sum(path.stat().st_size for path in out.iterdir())
    report({"model": str(out), "format": form, "bytes": size}, as_json, lambda _: iter([f"{out}: {decimal(size)}"]))


@score.command()
def translation(
    hypotheses: Annotated[Path, typer.Argument(metavar="HYP", help="Translations, one a line.")],
    references: Annotated[Path, typer.Argument(metavar="REF", help="References, one a line.")],
    lang: Annotated[str, typer.Option(help="Their language, such as de, zh-CN or jpn_Jpan.")],
    as_json: AsJson = False,
) -> None:
    """Cased sacreBLEU with its signature, lower-cased tokenised BLEU, and chrF."""
    from dkd.io.lines import read_parallel
    from dkd.tasks.translation.metrics import bleu

    sides = zip(*read_parallel(hypotheses, references), strict=True)
    said, wanted = ([unicodedata.normalize("NFC", line) for line in lines] for lines in sides)
    bleu.warn_if_tokenised(said, hypotheses)
    bleu.warn_if_tokenised(wanted, references)
    report(bleu.score(said, wanted, lang), as_json, describe_scores)


def _write_sample(folder: Path) -> list[Path]:
    from dkd.tasks.translation.data import sample

    return sample.write(folder)


def _corpora() -> Mapping[str, Public]:
    from dkd.tasks.translation.data import public

    return public.CORPORA


commands = Commands(main=app, score=score, write_sample=_write_sample, corpora=_corpora)
