"""The commands that turn English questions into other languages, and into mixes."""

from collections import Counter
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from dkd.codemix import tools
from dkd.commands.options import AsJson, RankCount, start_ranks
from dkd.commands.output import Result, report, stdout_to_stderr
from dkd.errors import UserError
from dkd.reporting.progress import figure

app = typer.Typer()
_FILE = "A question file, or plain text with a sentence a line."
English = Annotated[Path, typer.Argument(help=f"In English. {_FILE}")]
Work = Annotated[Path, typer.Option(help="Keeps finished pieces, so that the command resumes where it stopped.")]
Force = Annotated[bool, typer.Option("--force", help="Replace an output that has other content.")]
_WORK = Path("caches/languages")


class Aligner(StrEnum):
    AUTO = "auto"
    EFLOMAL = "eflomal"
    BERT = "bert"


@app.command()
def translate(
    english: English,
    out: Annotated[Path, typer.Option(help="For the translations: a file of the same kind.")],
    lang: Annotated[str | None, typer.Option(help="The language to write, such as de.")] = None,
    model: Annotated[
        str | None, typer.Option(help="A hub name, a folder or a dkd student. Default: M2M-100, of 418M.")
    ] = None,
    beam: Annotated[int | None, typer.Option(min=1, help="The beam size. Default: 4.")] = None,
    export: Annotated[bool, typer.Option("--export", help="Write each distinct text for an outside service.")] = False,
    returned: Annotated[Path | None, typer.Option("--import", help="Take that service's translations, by id.")] = None,
    work: Work = _WORK,
    force: Force = False,
    ranks: RankCount = None,
    as_json: AsJson = False,
) -> None:
    """Translate English questions, each distinct one once, with a model or by way of an outside service."""
    from dkd.tasks.vqa.data import sentences

    if sum(map(bool, (export, returned, model))) > 1:
        raise UserError("Give only one of --export, --import and --model.")
    _refuse_inputs([out], [english, returned])
    questions, counts = sentences.read(english), Counter[str]()
    if export:
        _finish({out: sentences.for_a_service(out, questions)}, {"lines": len(questions)}, counts, force, as_json)
        return
    sentences.refuse_two_kinds(english, out)
    if returned:
        written = sentences.from_a_service(returned, questions, english)
    elif lang is None:
        raise UserError("Give the language to write, as --lang de.")
    else:
        tools.require(tools.TO_TRANSLATE)
        from dkd.codemix.settings import Translate
        from dkd.codemix.translators import Model
        from dkd.distributed.ranks import join
        from dkd.distributed.workers import Workers

        options = _given(lang=lang, out=out, model=model, beam=beam, work=work)
        start_ranks(ranks, ["data", "translate", *_flags(options, force, as_json), "--", str(english)])
        translator = Model(lang, Translate(**_given(model=model, beam=beam)))
        with stdout_to_stderr():
            join().on_main(translator.fetch)
            written = translator.translate(sentences.texts(questions), Workers(join()), work, counts)
    counts += sentences.unusual(sentences.texts(questions), written)
    _finish({out: sentences.content(out, questions, written)}, {"lines": len(questions)}, counts, force, as_json)


@app.command()
def codemix(
    english: English,
    other: Annotated[Path, typer.Argument(help="Its translation, by id or line for line.")],
    lang: Annotated[str, typer.Option(help="The translation's language, such as hi.")],
    out: Annotated[Path, typer.Option(help="For the mixed text: a file of the same kind.")],
    aligner: Annotated[Aligner, typer.Option(help="auto chooses by the amount of text.")] = Aligner.AUTO,
    alignments: Annotated[Path | None, typer.Option(help="Ready-made: a Pharaoh file, or what dkd saved.")] = None,
    encoder: Annotated[str | None, typer.Option(help="The bert aligner's model. Default: multilingual BERT.")] = None,
    tagger: Annotated[str | None, typer.Option(help="spaCy's English model. Default: en_core_web_sm.")] = None,
    reference: Annotated[list[Path] | None, typer.Option(help="A person's mix, to score by; may be repeated.")] = None,
    work: Work = _WORK,
    force: Force = False,
    ranks: RankCount = None,
    as_json: AsJson = False,
) -> None:
    """Put English names, noun phrases and adjectives into a translation, and say how mixed it is."""
    tools.require(tools.TO_MIX)
    from dkd.codemix import aligners, links, measures, mixing, notes
    from dkd.codemix.settings import Codemix
    from dkd.distributed.ranks import join
    from dkd.distributed.workers import Workers
    from dkd.tasks.vqa.data import sentences

    options = _given(lang=lang, out=out, aligner=aligner, alignments=alignments, encoder=encoder, tagger=tagger)
    flags = [*_flags(options | {"work": work}, force, as_json), *(f"--reference={path}" for path in reference or [])]
    start_ranks(ranks, ["data", "codemix", *flags, "--", str(english), str(other)])
    _refuse_inputs([out], [english, other, alignments, *(reference or [])])
    _refuse_inputs(list(notes.paths(out)), [english, other, *(reference or [])])
    sentences.refuse_two_kinds(english, other, out, *(reference or []))
    questions, texts = sentences.read_both(english, other, counts := Counter[str]())
    pairs = list(zip(sentences.texts(questions), texts, strict=True))
    if mixing.looks_swapped(pairs):
        raise UserError(f"{other} looks like English, and {english} does not. Give the English file first.")
    references = [sentences.references(path, other, questions) for path in reference or []]
    ready = links.read_alignments(alignments, pairs) if alignments else None
    chosen = "given" if ready else aligners.choose(aligner, pairs)
    settings = Codemix(**_given(aligner=None if ready else str(chosen), encoder=encoder, tagger=tagger))
    with stdout_to_stderr():
        join().on_main(lambda: mixing.fetch(lang, settings, encoder=chosen == Aligner.BERT))
        mixer = mixing.Mixer(lang, settings, Workers(join()), work)
        mixed = mixer.mix(pairs, ready := ready or mixer.align(pairs), counts)
    written = [one.text for one in mixed]
    scores = measures.mixedness([one.tags for one in mixed]) | measures.closeness(written, references)
    files = {out: sentences.content(out, questions, written)}
    files |= notes.contents(out, [question.id for question in questions], pairs, ready, mixed)
    _finish(files, {"lines": len(pairs), "aligner": chosen} | scores, counts, force, as_json)


def _given(**options: object) -> Result:
    return {name: value for name, value in options.items() if value}


def _flags(options: Result, force: bool, as_json: bool) -> list[str]:
    switches = [switch for switch, is_on in (("--force", force), ("--json", as_json)) if is_on]
    return [*(f"--{name}={value}" for name, value in options.items()), *switches]


def _refuse_inputs(outputs: list[Path], inputs: list[Path | None]) -> None:
    for path in outputs:
        if (path.exists() and not path.is_file()) or path.resolve() in {one.resolve() for one in inputs if one}:
            raise UserError(f"{path} is no ordinary file, or is one of the inputs. Give --out another file.")


def _finish(files: dict[Path, bytes], result: Result, counts: Counter[str], force: bool, as_json: bool) -> None:
    from dkd.distributed.ranks import join
    from dkd.io.storage import atomic

    def write() -> None:
        for path, content in files.items():
            if not force and path.exists() and path.read_bytes() not in (b"", content):
                raise UserError(f"{path} exists, with other content. Give --out another file, or add --force.")
        for path, content in files.items():
            with atomic(path.resolve()) as scratch:
                scratch.write_bytes(content)

    with stdout_to_stderr():
        join().on_main(write)
    report(result | {"counts": +counts, "files": list(map(str, files))}, as_json, _describe)


def _describe(result: Result) -> Iterator[str]:
    for name, value in (result | result["counts"]).items():
        if name not in ("counts", "files"):
            yield f"{name}: {value if isinstance(value, str) else figure(value)}"
    yield from result["files"]
