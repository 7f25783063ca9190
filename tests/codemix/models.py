"""Tiny random translators of the real classes, each with the call that its model card shows."""

import json

import sentencepiece
import torch
import transformers
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES

LETTERS = "▁abcdefghijklmnopqrstuvwxyzWI?"
SHAPE = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
SHAPE |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "init_std": 1.0}
TUNED_PAIRS = {"a man sits": "ein mann sitzt", "the dog runs": "der hund rennt", "two wait": "zwei warten"}
TUNED_PAIRS |= {"it rains": "es regnet", "we go": "wir gehen", "I see": "ich sehe"}


def _vocabulary(folder, specials):
    lines = iter([LETTERS[1:] + " a"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=folder / "letters", model_type="char", minloglevel=2
    )
    (folder / "letters.json").write_text(json.dumps({piece: n for n, piece in enumerate([*specials, *LETTERS])}))
    return str(folder / "letters.json"), str(folder / "letters.model")


def save(kind, folder):
    """Returns the model, its tokenizer, and the prefix and the first token that ask it for German."""
    folder.mkdir()
    torch.manual_seed(0)
    specials, prefix, first = ["<s>", "<pad>", "</s>", "<unk>"], "", None
    if kind == "nllb":
        pieces = [*specials, *LETTERS, *FAIRSEQ_LANGUAGE_CODES]
        tokenizer = transformers.NllbTokenizer({piece: n for n, piece in enumerate(pieces)}, src_lang="fra_Latn")
        first = tokenizer.convert_tokens_to_ids("deu_Latn")
    elif kind == "m2m":
        tokenizer = transformers.M2M100Tokenizer(*_vocabulary(folder, specials), src_lang="fr")
        first = tokenizer.get_lang_id("de")
    else:
        marks = [">>fra<<", ">>deu<<"] * (kind == "marian-many")
        vocabulary, pieces = _vocabulary(folder, specials + marks)
        target, prefix = ("mul", ">>deu<< ") if marks else ("de", "")
        tokenizer = transformers.MarianTokenizer(pieces, pieces, vocabulary, source_lang="en", target_lang=target)
    ids = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "forced_eos_token_id": 2}
    config_type = transformers.MarianConfig if "marian" in kind else transformers.M2M100Config
    size = len(tokenizer) + 100 * (kind == "m2m" and first >= len(tokenizer))
    model = transformers.AutoModelForSeq2SeqLM.from_config(config_type(vocab_size=size, **SHAPE, **ids)).eval()
    with torch.no_grad():  # So that it writes letters, and not the hundreds of marks of languages.
        model.get_input_embeddings().weight[4 + len(LETTERS) :] *= 0.3
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if first:
        tokenizer.src_lang = "en" if kind == "m2m" else "eng_Latn"
    return model, tokenizer, prefix, first


def save_tuned_marian(folder, *, separate_vocabs=False):
    """As after fine-tuning, the row that its decoder starts from is not zero. It has learned `TUNED_PAIRS`."""
    folder.mkdir()
    specials = ["</s>", "<unk>"]
    _, pieces = _vocabulary(folder, specials)
    vocabularies = {"source": [*specials, *LETTERS, "<pad>"], "target": [*specials, *LETTERS[::-1], "<pad>", "ß"]}
    for side, tokens in vocabularies.items():
        (folder / f"{side}.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    two = {"separate_vocabs": True, "target_vocab_file": str(folder / "target.json")} if separate_vocabs else {}
    languages = {"source_lang": "en", "target_lang": "de"}
    tokenizer = transformers.MarianTokenizer(pieces, pieces, str(folder / "source.json"), **languages, **two)

    pad = tokenizer.pad_token_id
    sizes = {"vocab_size": pad + 1, "decoder_vocab_size": pad + 1 + separate_vocabs, "max_position_embeddings": 256}
    ids = {"pad_token_id": pad, "decoder_start_token_id": pad, "eos_token_id": 0, "forced_eos_token_id": 0}
    shape = SHAPE | {"d_model": 32, "init_std": 0.2, "dropout": 0.0}
    torch.manual_seed(0)
    model = transformers.MarianMTModel(
        transformers.MarianConfig(**shape, **sizes, **ids, share_encoder_decoder_embeddings=not separate_vocabs)
    )
    model.save_pretrained(folder)
    model = transformers.MarianMTModel.from_pretrained(folder)  # Its positions are not saved, and are made anew here.
    model.get_decoder().embed_tokens.weight.data[pad].normal_(std=2)

    learn_tuned_pairs(model, tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def learn_tuned_pairs(model, tokenizer, *, keeps_zero_start=False):
    pad = tokenizer.pad_token_id
    batch = tokenizer(list(TUNED_PAIRS), text_target=list(TUNED_PAIRS.values()), padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == pad] = -100
    saved = [weight for name, weight in model.named_parameters() if "embed_positions" not in name]
    optimizer = torch.optim.Adam(saved, 0.003)
    for _ in range(400):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        if keeps_zero_start:
            model.get_decoder().embed_tokens.weight.data[pad] = 0
