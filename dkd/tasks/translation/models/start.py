"""Checks an earlier export that a student starts from."""

import transformers

from dkd.errors import UserError
from dkd.sdk.models.exports import find_export
from dkd.sdk.models.pretrained import loading
from dkd.tasks.translation.models.vocabulary import Vocabulary
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.translate.line_translator import Description, language_token


def refuse_other_student(recipe: TranslationRecipe) -> None:
    if not (settings := recipe.student).start:
        return
    Description.of_stock(folder := find_export(settings.start))
    with loading(str(folder), "an exported student"):
        config, vocabulary = transformers.M2M100Config.from_pretrained(folder), Vocabulary.of_export(folder)
    shape = {
        "width": (settings.width, config.d_model),
        "layers": (settings.layers, config.encoder_layers),
        "decoder_layers": (settings.decoder_layers or settings.layers, config.decoder_layers),
        "heads": (settings.heads, config.encoder_attention_heads),
        "feed_forward": (settings.feed_forward, config.encoder_ffn_dim),
    }
    if others := [f"student.{key}={theirs}" for key, (ours, theirs) in shape.items() if ours != theirs]:
        raise UserError(f"{folder} has another shape than the recipe's student. Set {' '.join(others)}.")
    for language in (recipe.data.source, recipe.data.target):
        if vocabulary.tokenizer.token_to_id(language_token(language)) is None:
            raise UserError(f"{folder} was not trained on {language}. Set student.start to a student that was.")
