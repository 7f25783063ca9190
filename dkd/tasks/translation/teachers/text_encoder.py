"""A recipe's text encoder, which NST learns from."""

from functools import partial
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer

from dkd.config.recipe import SEEDED
from dkd.errors import UserError
from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import loading
from dkd.sdk.nn.precision import DTYPES
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import encoders
from dkd.weights.placement import once

SEEDED_TOKENIZER = "seeded_tokenizer.json"


def refuse_an_unused_decoder(recipe: TranslationRecipe) -> None:
    """Someone who names a translation model expects its translations to be used."""
    if (name := recipe.teacher.model) and name != SEEDED and not recipe.teacher.translator:
        with loading(name, "a text encoder"):
            config = transformers.AutoConfig.from_pretrained(hub.locate(name), trust_remote_code=False)
        if config.is_encoder_decoder and not recipe.teacher.encoder_only:
            raise UserError(
                f"teacher.model is the text encoder for NST, and {name} has a decoder too. To learn from its "
                f"translations, set teacher.translator={name} teacher.model=null loss.nst=0. To use its encoder "
                "alone, set teacher.encoder_only=true."
            )


def teacher_tokenizer(recipe: TranslationRecipe, assets: Path) -> Tokenizer:
    if recipe.teacher.model == SEEDED:
        return Tokenizer.from_file(str(assets / SEEDED_TOKENIZER))
    return encoders.load_tokenizer(str(recipe.teacher.model))


def teacher_encoder(recipe: TranslationRecipe, assets: Path, device: torch.device | None = None) -> encoders.Encoder:
    """On a device, it is in `teacher.precision`."""
    name, dtype = str(recipe.teacher.model), DTYPES[recipe.teacher.precision] if device else torch.float32
    if name != SEEDED:
        load = partial(encoders.load_encoder, name, device, dtype)
        return once((name, device, dtype), load) if device else load()
    pieces = Tokenizer.from_file(str(assets / SEEDED_TOKENIZER)).get_vocab_size()
    return encoders.seeded_encoder(recipe.teacher.seeded, pieces, recipe.data.max_tokens).to(device, dtype)


def embedding_table(recipe: TranslationRecipe, tokenizer: Tokenizer, teacher: encoders.Encoder) -> torch.Tensor:
    name = recipe.teacher.embedding
    if name is None or name == recipe.teacher.model:
        return teacher.embedding()
    if encoders.load_tokenizer(name).get_vocab(False) != tokenizer.get_vocab(False):
        raise UserError(
            f"teacher.embedding ({name}) has another vocabulary than teacher.model ({recipe.teacher.model}). "
            "Name a model with the teacher's vocabulary, or set teacher.embedding=null for the teacher's own."
        )
    return encoders.load_encoder(name).embedding()
