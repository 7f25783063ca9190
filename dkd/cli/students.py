"""The commands that use and score a trained student."""

import sys
import unicodedata
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from dkd.cli.options import AsJson, Overrides
from dkd.cli.report import describe_evaluation, describe_scores, report, stdout_to_stderr
from dkd.io.lines import decode_lines, read_lines
from dkd.reporting.progress import Progress, log

app = typer.Typer()
score = typer.Typer(no_args_is_help=True, help="Score predictions against references.")


@app.command()
def evaluate(
    run: Annotated[Path, typer.Argument(help="A finished run's folder.")],
    overrides: Overrides = None,
    split: Annotated[list[str] | None, typer.Option(help="Only this split of the corpus; may be repeated.")] = None,
    out: Annotated[Path | None, typer.Option(help="For the predictions and scores. Default: RUN/evaluation.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score an exported student again, or on other test sets. The run's own results stay as they are."""
    from dkd.distributed.ranks import join
    from dkd.training.rescoring import rescore

    with stdout_to_stderr():
        results = rescore(run, overrides or [], split or [], out or run / "evaluation", join())
    report(results, as_json, describe_evaluation)


@app.command()
def translate(
    model: Annotated[Path, typer.Argument(help="An exported student, or its run's folder.")],
    file: Annotated[Path | None, typer.Argument(help="A sentence a line. Default: standard input.")] = None,
    to: Annotated[str | None, typer.Option(help="The language to write. Default: the recipe's target.")] = None,
    beam: Annotated[int | None, typer.Option(min=1, help="The beam size. Default: the recipe's.")] = None,
    as_json: AsJson = False,
) -> None:
    """Translate text, one line out for each line in."""
    from dkd.distributed.devices import local_device
    from dkd.models.exports import find_export
    from dkd.models.translator import CHUNK, Translator

    translator = Translator.load(find_export(model), local_device())
    if to:
        translator = translator.into(to)
    if beam:
        translator.search_with(beam, translator.model.generation_config.length_penalty)
    if file and file != Path("-"):
        # A fault anywhere in a real file is found before any output. A pipe can be read only once.
        lines, total = read_lines(file), sum(1 for _ in read_lines(file)) if file.is_file() else None
    else:
        lines, total = decode_lines(sys.stdin.buffer, "standard input"), None
    counts: Counter[str] = Counter()
    translations: list[str] = []
    with Progress("translate", "lines", total, bar=not sys.stdout.isatty()) as progress:
        while chunk := list(islice(lines, CHUNK if total or not sys.stdin.isatty() else 1)):
            done = translator.translate(chunk, counts)
            if as_json:
                translations += done
            else:
                print(*done, sep="\n", flush=True)
            progress.advance(len(chunk))
    for what, number in (+counts).items():
        log.info(f"{what}: {number:,}")
    if as_json:
        report({"translations": translations, "counts": +counts}, as_json, describe_scores)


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
