"""Tiny teachers of the real classes, in folders that stock `save_pretrained` wrote."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from dkd.tasks.translation.recipe import SeededTeacher
from dkd.tasks.translation.teachers.encoders import seeded_tokenizer

WIDTH = 24
PROJECTED_WIDTH = 10
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TOKENIZER_KINDS = {"xlm-roberta": "Unigram", "t5": "Unigram", "roberta": "BPE", "clip": "BPE"}
"""The families that are not listed have WordPiece."""


def tokenizer_of(kind, lines):
    """Trains a WordPiece, Unigram or BPE tokenizer on the lines.

    It knows more words than the lines have, and, like multilingual BERT, no German quotation marks.
    """
    lines = [line.replace("„", "").replace("“", "") for line in lines]
    lines += ["Zebras graze by Жирафы near exquisite jacaranda"] * 99
    if kind == "WordPiece":
        return seeded_tokenizer(SeededTeacher(), lines)

    special_tokens = ["<s>", "<pad>", "</s>", "<unk>"]
    if kind == "Unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        tokenizer.decoder = decoders.Metaspace()
        trainer = trainers.UnigramTrainer(
            vocab_size=150, special_tokens=special_tokens, unk_token="<unk>", show_progress=False
        )
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=450, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
        )

    tokenizer.train_from_iterator(lines, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    return tokenizer


def save_teacher(folder, family, lines, seed=0):
    """Saves a text encoder of this family, and returns it as a function from a sentence to its token states.

    The function has no dkd in it, so it shows what a cache should hold.
    """
    torch.manual_seed(seed)
    tokenizer = tokenizer_of(TOKENIZER_KINDS.get(family, "WordPiece"), lines)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    vocab_size = tokenizer.get_vocab_size()

    projection = torch.nn.Identity()
    if family == "clip":
        config = transformers.CLIPConfig(
            text_config=SIZES | {"vocab_size": vocab_size, "bos_token_id": 0, "eos_token_id": 2},
            vision_config=SIZES | {"image_size": 8, "patch_size": 4},
            projection_dim=PROJECTED_WIDTH,
        )
        model = transformers.CLIPModel(config)
        encoder = model.text_model
        projection = model.text_projection
    elif family == "t5":
        config = transformers.T5Config(vocab_size=vocab_size, d_model=WIDTH, d_kv=8, d_ff=32, num_layers=1)
        model = transformers.T5ForConditionalGeneration(config)
        encoder = model.encoder
    else:
        config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, **SIZES)
        model = transformers.AutoModel.from_config(config)
        encoder = model
    model.eval().save_pretrained(folder)

    if family == "distilbert":
        projection = save_dense_layer(folder)

    @torch.no_grad()
    def token_states(text):
        input_ids = torch.tensor([tokenizer.encode(text).ids])
        return projection(encoder(input_ids).last_hidden_state[0])

    return token_states


def save_dense_layer(folder):
    """Adds a projection to the model in `folder`, as sentence-transformers stores one, and returns it."""
    projection = torch.nn.Linear(WIDTH, PROJECTED_WIDTH, bias=False)
    config = {
        "in_features": WIDTH,
        "out_features": PROJECTED_WIDTH,
        "bias": False,
        "activation_function": "torch.nn.Identity",
    }
    (folder / "2_Dense").mkdir()
    save_file({"linear.weight": projection.weight}, folder / "2_Dense/model.safetensors")
    (folder / "2_Dense/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text('[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]')
    return projection
