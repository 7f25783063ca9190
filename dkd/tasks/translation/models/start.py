"""Checks the earlier export that `student.start` names."""

import transformers

from dkd.api import Export, UserError, explain_load_errors
from dkd.tasks.translation.models.vocabulary import Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.translate.line_translator import TranslatorExport, language_token


def check_start_export(recipe: TranslationRecipe) -> None:
    """Refuses a `student.start` that has another shape than the recipe's student, or lacks one of its languages."""
    student = recipe.student
    if not student.start:
        return

    folder = Export.find(student.start)
    TranslatorExport.check_transformers_model(folder)
    with explain_load_errors(str(folder), "an exported student"):
        config = transformers.M2M100Config.from_pretrained(folder)
        vocabulary = Vocabulary.from_export(folder)

    exported_shape = {
        "width": config.d_model,
        "layers": config.encoder_layers,
        "decoder_layers": config.decoder_layers,
        "heads": config.encoder_attention_heads,
        "feed_forward": config.encoder_ffn_dim,
    }
    recipe_shape = {key: getattr(student, key) for key in exported_shape}
    recipe_shape["decoder_layers"] = student.decoder_layers or student.layers
    # These are the overrides that would give the recipe the export's shape, for the message to suggest.
    overrides = [f"student.{key}={size}" for key, size in exported_shape.items() if size != recipe_shape[key]]
    if overrides:
        raise UserError(f"{folder} has another shape than the recipe's student. Set {' '.join(overrides)}.")

    for language in (recipe.data.source, recipe.data.target):
        if vocabulary.tokenizer.token_to_id(language_token(language)) is None:
            raise UserError(f"{folder} was not trained on {language}. Set student.start to a student that was.")
