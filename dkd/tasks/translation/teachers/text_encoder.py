"""Gives the text encoder that a recipe names as `teacher.model`, which NST learns from.

`teacher.model=seeded` is a BERT with random weights, for trials, and has no files of its own. Its tokenizer is made
from the corpus, and kept among the pairs' assets.
"""

from pathlib import Path

import torch
from tokenizers import Tokenizer

from dkd.api import DTYPES, SEEDED, UserError, load_config, load_once
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import encoders

SEEDED_TOKENIZER = "seeded_tokenizer.json"


def refuse_an_unused_decoder(recipe: TranslationRecipe) -> None:
    """Refuses a translation model as `teacher.model` alone. Whoever names one expects its translations to be used."""
    name = recipe.teacher.model
    if not name or name == SEEDED or recipe.teacher.translator:
        return

    config = load_config(name, role=encoders.ROLE)
    if config.is_encoder_decoder and not recipe.teacher.encoder_only:
        raise UserError(
            f"teacher.model is the text encoder for NST, and {name} has a decoder too. To learn from its "
            f"translations, set teacher.translator={name} teacher.model=null loss.nst=0. To use its encoder "
            "alone, set teacher.encoder_only=true."
        )


def seeded_settings(recipe: TranslationRecipe) -> dict[str, int]:
    """Returns the settings that the seeded teacher's weights follow from, together with its tokenizer."""
    settings = {f"teacher.seeded.{key}": value for key, value in recipe.teacher.seeded}
    return settings | {"data.max_tokens": recipe.data.max_tokens}


def teacher_tokenizer(recipe: TranslationRecipe, assets: Path) -> Tokenizer:
    """Loads the text encoder's tokenizer. `assets` is the folder of the pairs' assets."""
    if recipe.teacher.model == SEEDED:
        return Tokenizer.from_file(str(assets / SEEDED_TOKENIZER))
    return encoders.load_encoder_tokenizer(str(recipe.teacher.model))


def teacher_encoder(recipe: TranslationRecipe, assets: Path, device: torch.device | None = None) -> encoders.Encoder:
    """Loads the text encoder on `device`, in `teacher.precision`. With no device, it is on the CPU in fp32."""
    name = str(recipe.teacher.model)
    dtype = DTYPES[recipe.teacher.precision] if device else torch.float32

    if name == SEEDED:
        vocab_size = teacher_tokenizer(recipe, assets).get_vocab_size()
        encoder = encoders.seeded_encoder(recipe.teacher.seeded, vocab_size, recipe.data.max_tokens)
        return encoder.to(device, dtype)
    if device is None:
        return encoders.load_encoder(name)
    return load_once((name, device, dtype), lambda: encoders.load_encoder(name, device, dtype))


def embedding_table(recipe: TranslationRecipe, tokenizer: Tokenizer, teacher: encoders.Encoder) -> torch.Tensor:
    """Returns the table that the student's embedding starts from: `teacher.embedding`'s, or else the teacher's."""
    name = recipe.teacher.embedding
    if name is None or name == recipe.teacher.model:
        return teacher.embedding()

    embedding_vocab = encoders.load_encoder_tokenizer(name).get_vocab(with_added_tokens=False)
    if embedding_vocab != tokenizer.get_vocab(with_added_tokens=False):
        raise UserError(
            f"teacher.embedding ({name}) has another vocabulary than teacher.model ({recipe.teacher.model}). "
            "Name a model with the teacher's vocabulary, or set teacher.embedding=null for the teacher's own."
        )
    return encoders.load_encoder(name).embedding()
