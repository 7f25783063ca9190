"""Tiny random translators of the real classes, each with the call that its model card shows."""

import json
from typing import Any, NamedTuple

import sentencepiece
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

LETTERS = "▁abcdefghijklmnopqrstuvwxyzWI?"
SHAPE = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "init_std": 1.0,
}
TUNED_PAIRS = {
    "a man sits": "ein mann sitzt",
    "the dog runs": "der hund rennt",
    "two wait": "zwei warten",
    "it rains": "es regnet",
    "we go": "wir gehen",
    "I see": "ich sehe",
}
_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]


class SavedTranslator(NamedTuple):
    """A model with its tokenizer, and the two ways in which it may be asked for German."""

    model: Any
    tokenizer: Any
    prefix: str
    """The text before each source sentence."""
    first_token: int | None
    """The token that the translation is forced to begin with."""


def _train_letter_model(folder):
    """Trains a SentencePiece model with a piece for each letter, and returns its path."""
    lines = iter([LETTERS[1:] + " a"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=folder / "letters", model_type="char", minloglevel=2
    )
    return str(folder / "letters.model")


def _write_vocabulary(path, tokens):
    """Writes each token's id as JSON, and returns the path."""
    path.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return str(path)


def save(kind, folder):
    """Saves a random translator into a new folder. `kind` is `nllb`, `m2m`, `marian` or `marian-many`.

    NLLB's and M2M-100's tokenizers are saved for French sources, so a caller has to set the source language.
    """
    folder.mkdir()
    torch.manual_seed(0)
    tokenizer, prefix, first_token = _make_tokenizer(kind, folder)

    vocab_size = len(tokenizer)
    if kind == "m2m" and first_token >= vocab_size:  # Its tokenizer may not count its 100 language tokens.
        vocab_size += 100
    config_type = transformers.MarianConfig if "marian" in kind else transformers.M2M100Config
    token_ids = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": 2}
    config = config_type(vocab_size=vocab_size, **SHAPE, **token_ids)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    with torch.no_grad():  # The model then writes letters, and not the hundreds of language tokens.
        model.get_input_embeddings().weight[len(_SPECIAL_TOKENS) + len(LETTERS) :] *= 0.3

    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if first_token:
        tokenizer.src_lang = "en" if kind == "m2m" else "eng_Latn"
    return SavedTranslator(model, tokenizer, prefix, first_token)


def _make_tokenizer(kind, folder):
    """Returns a tokenizer of letters, with the prefix and the first token that ask for German."""
    if kind == "nllb":
        tokens = [*_SPECIAL_TOKENS, *LETTERS, *FAIRSEQ_LANGUAGE_CODES]
        vocabulary = {token: index for index, token in enumerate(tokens)}
        tokenizer = transformers.NllbTokenizer(vocabulary, src_lang="fra_Latn")
        return tokenizer, "", tokenizer.convert_tokens_to_ids("deu_Latn")

    target_tokens = [">>fra<<", ">>deu<<"] if kind == "marian-many" else []
    letter_model = _train_letter_model(folder)
    vocabulary_file = _write_vocabulary(folder / "letters.json", [*_SPECIAL_TOKENS, *target_tokens, *LETTERS])
    if kind == "m2m":
        tokenizer = transformers.M2M100Tokenizer(vocabulary_file, letter_model, src_lang="fr")
        return tokenizer, "", tokenizer.get_lang_id("de")

    tokenizer = transformers.MarianTokenizer(
        letter_model, letter_model, vocabulary_file, source_lang="en", target_lang="mul" if target_tokens else "de"
    )
    prefix = ">>deu<< " if target_tokens else ""
    return tokenizer, prefix, None


def save_tuned_marian(folder, *, separate_vocabs=False):
    """Saves a Marian that has learned `TUNED_PAIRS`. As after fine-tuning, its decoder's start row is not zero."""
    folder.mkdir()
    letter_model = _train_letter_model(folder)
    source_file = _write_vocabulary(folder / "source.json", ["</s>", "<unk>", *LETTERS, "<pad>"])
    target_file = _write_vocabulary(folder / "target.json", ["</s>", "<unk>", *LETTERS[::-1], "<pad>", "ß"])
    options = {"separate_vocabs": True, "target_vocab_file": target_file} if separate_vocabs else {}
    tokenizer = transformers.MarianTokenizer(
        letter_model, letter_model, source_file, source_lang="en", target_lang="de", **options
    )

    pad_id = tokenizer.pad_token_id
    vocab_size = pad_id + 1
    config = transformers.MarianConfig(
        **(SHAPE | {"d_model": 32, "init_std": 0.2, "dropout": 0.0}),
        vocab_size=vocab_size,
        decoder_vocab_size=vocab_size + 1 if separate_vocabs else vocab_size,
        share_encoder_decoder_embeddings=not separate_vocabs,
        max_position_embeddings=256,
        pad_token_id=pad_id,
        decoder_start_token_id=pad_id,
        eos_token_id=0,
        forced_eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.MarianMTModel(config).save_pretrained(folder)
    model = transformers.MarianMTModel.from_pretrained(folder)  # Its positions are not saved, and are made anew here.
    model.get_decoder().embed_tokens.weight.data[pad_id].normal_(std=2)

    learn_tuned_pairs(model, tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def learn_tuned_pairs(model, tokenizer, *, keeps_zero_start=False):
    """Trains a Marian on `TUNED_PAIRS`. With `keeps_zero_start`, its decoder's start row stays zero throughout."""
    pad_id = tokenizer.pad_token_id
    batch = tokenizer(list(TUNED_PAIRS), text_target=list(TUNED_PAIRS.values()), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == pad_id] = -100

    saved_parameters = [parameter for name, parameter in model.named_parameters() if "embed_positions" not in name]
    optimizer = torch.optim.Adam(saved_parameters, lr=0.003)
    for _ in range(400):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        if keeps_zero_start:
            model.get_decoder().embed_tokens.weight.data[pad_id] = 0
