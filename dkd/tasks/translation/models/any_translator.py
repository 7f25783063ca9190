"""Loads any translator to score it: a pretrained model, an export of dkd's, or an export's CTranslate2 conversion."""

from pathlib import Path

import torch

from dkd.api import DTYPES, Predictor, UserError, resolve_model
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.translate.ct2_weights import WEIGHTS_FILE
from dkd.translate.directions import DirectionFinder, names_languages
from dkd.translate.line_translator import LineTranslator, TranslatorExport, languages_in
from dkd.translate.seq2seq import Seq2Seq
from dkd.translate.stock_translator import StockTranslator
from dkd.translate.translator import Translator


def load_translator(
    name: str, recipe: TranslationRecipe, device: torch.device, beam: int, length_penalty: float | None
) -> Predictor:
    """Loads a model by its hub name or its folder, to translate in the recipe's direction.

    Without a `length_penalty`, the model has its own.
    """
    name = resolve_model(name)
    folder = Path(name)
    if folder.is_file():
        raise UserError(f"{name} is a file. Give the folder of a translation model, or its name on the hub.")

    data = recipe.data
    teacher = recipe.teacher
    is_teacher = teacher.translator is not None and name == resolve_model(teacher.translator)

    if TranslatorExport.exists_in(folder):
        translator = _in_direction(_load_export(folder, device, is_teacher=is_teacher), name, recipe)
        translator.set_search(beam, length_penalty)
        return translator

    if (folder / WEIGHTS_FILE).is_file():
        raise UserError(
            f"{name} is a CTranslate2 model that `dkd export` did not write, so it does not say how to tokenize or "
            "which languages it has. Give the model that it was converted from."
        )

    model = Seq2Seq(name, data.source, data.target)
    # The recipe's prefix is its teacher's. Another model gets it only for want of one of its own.
    if is_teacher or not names_languages(model.config, model.tokenizer):
        model = Seq2Seq(name, data.source, data.target, teacher.prefix)
    model.check()

    dtype = DTYPES[teacher.precision] if is_teacher else torch.float32
    return StockTranslator.load(model, device, dtype, beam, length_penalty)


def _load_export(folder: Path, device: torch.device, *, is_teacher: bool) -> LineTranslator:
    """Loads an export with the runtime that it names."""
    runtime = TranslatorExport.of(folder).runtime
    if runtime == "retrieval":
        raise UserError(f"{folder} reads an image bank, so only its own run can score it. Give that run's folder.")
    if runtime == "ctranslate2":
        from dkd.translate.ct2 import Ct2Translator  # Only this runtime needs CTranslate2.

        return Ct2Translator.load(folder, threads=torch.get_num_threads())
    return Translator.load(folder, device, is_teacher=is_teacher)


def _in_direction(translator: LineTranslator, name: str, recipe: TranslationRecipe) -> LineTranslator:
    """Sets an export to the recipe's target language, and refuses one that lacks either of the recipe's languages."""
    added_tokens = translator.backend.get_added_tokens_decoder().values()
    known_languages = languages_in(token.content for token in added_tokens)
    finder = DirectionFinder(name, recipe.data.source, recipe.data.target)
    return translator.for_language(finder.student_target(known_languages, translator.targets))
