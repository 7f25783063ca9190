"""The commands that turn English questions into other languages, and into mixes of those languages with English."""

from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from dkd.api import JsonFlag, RanksOption, UserError, format_number, print_result, start_ranks, stdout_to_stderr
from dkd.codemix import tools

app = typer.Typer()

EnglishArgument = Annotated[
    Path, typer.Argument(help="The English text: a question file, or plain text with a sentence a line.")
]
WorkOption = Annotated[
    Path, typer.Option(help="The folder that keeps finished work, so that the command resumes where it stopped.")
]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace an output that has other content.")]
_DEFAULT_WORK_FOLDER = Path("caches/languages")


class Aligner(StrEnum):
    """The values of `--aligner`, which are those of the key `codemix.aligner`."""

    AUTO = "auto"
    EFLOMAL = "eflomal"
    BERT = "bert"


@app.command()
def translate(
    english: EnglishArgument,
    out: Annotated[Path, typer.Option(help="The file to write, which is of the same kind as ENGLISH.")],
    lang: Annotated[str | None, typer.Option(help="The language to write, such as de.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The translator: a hub name, a folder or a dkd student. Default: M2M-100 418M.")
    ] = None,
    beam: Annotated[int | None, typer.Option(min=1, help="The beam size. Default: 4.")] = None,
    export: Annotated[bool, typer.Option("--export", help="Write each distinct text for an outside service.")] = False,
    service_file: Annotated[
        Path | None, typer.Option("--import", help="Take the translations, by id, from a file that a service wrote.")
    ] = None,
    work: WorkOption = _DEFAULT_WORK_FOLDER,
    force: ForceFlag = False,
    ranks: RanksOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Translate English questions, each distinct one once, with a model or by way of an outside service."""
    from dkd.tasks.vqa.data import sentences

    if sum(bool(option) for option in (export, service_file, model)) > 1:
        raise UserError("Give only one of --export, --import and --model.")
    _refuse_overwriting_inputs([out], [english, service_file])
    questions = sentences.read_sentences(english)
    english_texts = sentences.texts_of(questions)

    counts: Counter[str] = Counter()
    if export:
        content = sentences.encode_for_service(out, questions)
    else:
        sentences.refuse_two_kinds(english, out)
        if service_file:
            translations = sentences.read_from_service(service_file, questions, english)
        elif lang is None:
            raise UserError("Give the language to write, as --lang de.")
        else:
            tools.require(tools.TRANSLATION_LIBRARIES)
            start_ranks(ranks)
            translations = _translate_with_model(english_texts, lang, model, beam, work, counts)
        counts += sentences.count_untranslated(english_texts, translations)
        content = sentences.encode_questions(out, questions, translations)

    files = {out: content}
    _write_files(files, force=force)
    _print_summary({"lines": len(questions)}, counts, list(files), as_json=as_json)


def _translate_with_model(
    english: list[str], language: str, model: str | None, beam: int | None, work_folder: Path, counts: Counter[str]
) -> list[str]:
    """Downloads the translator if need be, and returns the translation of each English text.

    A `model` or `beam` of None takes the recipe's default. The translator adds what was unusual to `counts`.
    """
    from dkd.api import run_on_main_process
    from dkd.codemix.settings import Translate
    from dkd.codemix.translators import SentenceTranslator

    translator = SentenceTranslator(language, Translate(**_without_unset(model=model, beam=beam)))
    with stdout_to_stderr():
        run_on_main_process(translator.fetch)
        return translator.translate(english, work_folder, counts)


@app.command()
def codemix(
    english: EnglishArgument,
    other: Annotated[Path, typer.Argument(help="The translation of ENGLISH, by id or line for line.")],
    lang: Annotated[str, typer.Option(help="The translation's language, such as hi.")],
    out: Annotated[Path, typer.Option(help="The file to write, which is of the same kind as ENGLISH.")],
    aligner: Annotated[Aligner, typer.Option(help="The word aligner. auto goes by the amount of text.")] = Aligner.AUTO,
    alignments: Annotated[
        Path | None, typer.Option(help="Use these alignments: a Pharaoh file, or one that dkd saved.")
    ] = None,
    encoder: Annotated[str | None, typer.Option(help="The bert aligner's model. Default: multilingual BERT.")] = None,
    tagger: Annotated[str | None, typer.Option(help="spaCy's English model. Default: en_core_web_sm.")] = None,
    reference: Annotated[
        list[Path] | None, typer.Option(help="A person's mix of the same text, to score against. It may be repeated.")
    ] = None,
    work: WorkOption = _DEFAULT_WORK_FOLDER,
    force: ForceFlag = False,
    ranks: RanksOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Put English names, noun phrases and adjectives into a translation, and say how mixed it is."""
    tools.require(tools.MIXING_LIBRARIES)
    start_ranks(ranks)

    from dkd.api import run_on_main_process
    from dkd.codemix import measures, notes
    from dkd.codemix.aligners import choose_aligner
    from dkd.codemix.links import read_alignments
    from dkd.codemix.mixing import Mixer, looks_swapped
    from dkd.codemix.settings import Codemix
    from dkd.tasks.vqa.data import sentences

    reference_paths = reference or []
    text_paths = [english, other, *reference_paths]
    _refuse_overwriting_inputs([out], [*text_paths, alignments])
    # --alignments may be the file that an earlier run saved beside the same output.
    _refuse_overwriting_inputs([notes.tags_path(out), notes.alignments_path(out)], text_paths)
    sentences.refuse_two_kinds(english, other, out, *reference_paths)

    counts: Counter[str] = Counter()
    questions, translations = sentences.read_parallel_text(english, other, counts)
    pairs = list(zip(sentences.texts_of(questions), translations, strict=True))
    if looks_swapped(pairs):
        raise UserError(f"{other} looks like English, and {english} does not. Give the English file first.")
    references = [sentences.read_references(path, other, questions) for path in reference_paths]
    given_links = read_alignments(alignments, pairs) if alignments else None

    aligner_name = None if given_links else choose_aligner(aligner.value, pairs)
    mixer = Mixer(lang, Codemix(**_without_unset(aligner=aligner_name, encoder=encoder, tagger=tagger)))
    with stdout_to_stderr():
        run_on_main_process(lambda: mixer.fetch(with_encoder=aligner_name == Aligner.BERT))
        links = given_links or mixer.align(pairs, work)
        mixes = mixer.mix(pairs, links, work, counts)

    texts = [mix.text for mix in mixes]
    figures: dict[str, Any] = {"lines": len(pairs), "aligner": aligner_name or "given"}
    figures |= measures.mixedness([mix.tags for mix in mixes])
    figures |= measures.closeness(texts, references)

    files = {out: sentences.encode_questions(out, questions, texts)}
    files |= notes.encode_notes(out, [question.id for question in questions], pairs, links, mixes)
    _write_files(files, force=force)
    _print_summary(figures, counts, list(files), as_json=as_json)


def _without_unset(**options: object) -> dict[str, Any]:
    """Returns the options that were given, so that the others get the defaults of their recipe keys."""
    return {name: value for name, value in options.items() if value}


def _refuse_overwriting_inputs(outputs: Sequence[Path], inputs: Sequence[Path | None]) -> None:
    """Refuses an output that is also an input, or is a folder or a device. An input that was not given is None."""
    input_paths = {path.resolve() for path in inputs if path}
    for path in outputs:
        is_special = path.exists() and not path.is_file()
        if is_special or path.resolve() in input_paths:
            raise UserError(f"{path} is no ordinary file, or is one of the inputs. Give --out another file.")


def _write_files(files: dict[Path, bytes], *, force: bool) -> None:
    """Has one rank write the files. Without `force`, it writes none if any of them exists with other content."""
    from dkd.api import atomic_write, run_on_main_process

    def write() -> None:
        for path, content in files.items():
            if not force and path.exists() and path.read_bytes() not in (b"", content):
                raise UserError(f"{path} exists, with other content. Give --out another file, or add --force.")
        for path, content in files.items():
            with atomic_write(path.resolve()) as scratch:
                scratch.write_bytes(content)

    with stdout_to_stderr():
        run_on_main_process(write)


def _print_summary(figures: dict[str, Any], counts: Counter[str], paths: list[Path], *, as_json: bool) -> None:
    """Prints the figures, the counts that are not zero, and the files that were written."""
    nonzero_counts = +counts  # The + drops the counts of 0.
    file_names = [str(path) for path in paths]

    lines = []
    for name, value in (figures | nonzero_counts).items():
        lines.append(f"{name}: {value if isinstance(value, str) else format_number(value)}")

    result = figures | {"counts": nonzero_counts, "files": file_names}
    print_result(result, "\n".join(lines + file_names), as_json=as_json)
