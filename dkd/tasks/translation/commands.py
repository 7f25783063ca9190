"""The commands of the translation task: `dkd translate`, `dkd score translation`, and its part of `dkd export`.

Every `dkd` command imports this module, so it imports whatever is slow inside its functions.
"""

import unicodedata
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dkd.api import Commands, JsonFlag, PublicCorpus, UserError, print_answers, print_result, read_line_pairs

if TYPE_CHECKING:
    from dkd.translate.line_translator import LineTranslator

app = typer.Typer()
score = typer.Typer()


@app.command()
def translate(
    model: Annotated[Path, typer.Argument(help="An exported student, its run's folder, or its CTranslate2 folder.")],
    file: Annotated[Path | None, typer.Argument(help="The text to translate. Default: standard input.")] = None,
    to: Annotated[str | None, typer.Option(help="The language to write. Default: the recipe's target.")] = None,
    beam: Annotated[int | None, typer.Option(min=1, help="The beam size. Default: the recipe's.")] = None,
    split: Annotated[bool, typer.Option(help="Translate each sentence of a line by itself.")] = True,
    given: Annotated[
        Path | None, typer.Option(help="A file that names each line's images, for student.retrieval=given.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(help="The folder of the images that --given names, or their stored features.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Translate text, one line out for each line in. A pipe's lines are answered as they come."""
    from dkd.translate.input_lines import open_input_lines

    translator = _load_translator(model)
    if to:
        translator = translator.for_language(to)
    if beam:
        translator.set_search(beam)
    if given or images:
        translator = _with_images(translator, file, given, images)

    answer = partial(translator.translate, by_sentence=split)
    with open_input_lines(file) as lines:
        print_answers(lines.chunks, lines.total, answer, title="translate", result_name="translations", as_json=as_json)


def _load_translator(model: Path) -> "LineTranslator":
    """Loads a student with the runtime that its export names. For CTranslate2, that imports no torch."""
    from dkd.translate.line_translator import TranslatorExport

    folder = TranslatorExport.find(model)
    runtime = TranslatorExport.of(folder).runtime

    if runtime == "ctranslate2":
        from dkd.translate.ct2 import Ct2Translator

        return Ct2Translator.load(folder)

    if runtime == "retrieval":
        from dkd.tasks.translation.retrieval.translator import RetrievingTranslator

        return RetrievingTranslator.load(folder)

    from dkd.translate.translator import Translator

    return Translator.load(folder)


def _with_images(
    translator: "LineTranslator", file: Path | None, given: Path | None, images: Path | None
) -> "LineTranslator":
    """Returns a copy of the translator that reads each line of `file` together with that line's images.

    `given` is the file that names each line's images, and `images` has the photographs or their stored features.
    """
    from dkd.tasks.translation.retrieval.files import read_image_lists
    from dkd.tasks.translation.retrieval.translator import RetrievingTranslator
    from dkd.translate.input_lines import count_lines

    if not (isinstance(translator, RetrievingTranslator) and translator.bank.way == "given"):
        raise UserError("Only a student that was trained with student.retrieval=given takes --given and --images.")
    if not (file and file.is_file() and given and images):
        raise UserError("Give a file of sentences, and both --given and --images.")

    image_lists = read_image_lists(given, count_lines(file))
    return translator.with_images(image_lists, images)


def _convert_for_ctranslate2(export: Path, out: Path | None, quantization: str | None) -> Path:
    if not out:
        raise UserError("Give --out a new folder for the converted translator.")
    if quantization not in (None, "int8"):
        raise UserError(f"--quantize is {quantization}. For CTranslate2, give int8, or leave it out for fp32.")

    from dkd.translate import ct2_export

    ct2_export.export(export, out.resolve(), quantization or "float32")
    return out


@score.command()
def translation(
    hypotheses: Annotated[Path, typer.Argument(metavar="HYP", help="The translations to score, one a line.")],
    references: Annotated[Path, typer.Argument(metavar="REF", help="The reference translations, one a line.")],
    lang: Annotated[str, typer.Option(help="The language of both files, such as de, zh-CN or jpn_Jpan.")],
    as_json: JsonFlag = False,
) -> None:
    """Score translations: cased sacreBLEU with its signature, lower-cased tokenised BLEU, and chrF."""
    from dkd.tasks.translation.metrics import bleu

    hypothesis_lines = []
    reference_lines = []
    for hypothesis, reference in read_line_pairs(hypotheses, references):
        hypothesis_lines.append(unicodedata.normalize("NFC", hypothesis))
        reference_lines.append(unicodedata.normalize("NFC", reference))

    bleu.warn_if_tokenised(hypothesis_lines, hypotheses)
    bleu.warn_if_tokenised(reference_lines, references)
    print_result(bleu.score(hypothesis_lines, reference_lines, lang), as_json=as_json)


def _write_sample(folder: Path) -> list[Path]:
    from dkd.tasks.translation.data import sample

    return sample.write(folder)


def _corpora() -> Mapping[str, PublicCorpus]:
    from dkd.tasks.translation.data import public

    return public.CORPORA


commands = Commands(
    main=app,
    score=score,
    write_sample=_write_sample,
    corpora=_corpora,
    converters={"ctranslate2": _convert_for_ctranslate2},
)
