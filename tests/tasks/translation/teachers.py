"""Tiny teachers of the real classes, in folders that stock `save_pretrained` wrote."""

import json

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from dkd.tasks.translation.recipe import SeededTeacher
from dkd.tasks.translation.teachers.encoders import seeded_tokenizer

SIZES = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def tokenizer_of(kind, lines):
    """It knows more words than `lines` has, and, as multilingual BERT, no German quotation marks."""
    lines = [line.translate({ord("„"): "", ord("“"): ""}) for line in lines]
    lines += ["Zebras graze by Жирафы near exquisite jacaranda"] * 99
    if kind == "WordPiece":
        return seeded_tokenizer(SeededTeacher(), lines)
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    if kind == "Unigram":
        tokenizer = Tokenizer(models.Unigram())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        trainer = trainers.UnigramTrainer(
            vocab_size=150, special_tokens=specials, unk_token="<unk>", show_progress=False
        )
    else:
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=450, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
        )
    tokenizer.train_from_iterator(lines, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    return tokenizer


def save_teacher(folder, family, lines, seed=0):
    """Returns the teacher as a function from a sentence to its token states, with no dkd in it."""
    torch.manual_seed(seed)
    kind = {"xlm-roberta": "Unigram", "t5": "Unigram", "roberta": "BPE", "clip": "BPE"}.get(family, "WordPiece")
    tokenizer = tokenizer_of(kind, lines)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = SIZES | {"vocab_size": tokenizer.get_vocab_size()}
    projection = torch.nn.Identity()
    if family == "clip":
        vision = SIZES | {"image_size": 8, "patch_size": 4}
        text = sizes | {"bos_token_id": 0, "eos_token_id": 2}
        model = transformers.CLIPModel(
            transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=10)
        )
        encoder, projection = model.text_model, model.text_projection
    elif family == "t5":
        config = transformers.T5Config(vocab_size=sizes["vocab_size"], d_model=24, d_kv=8, d_ff=32, num_layers=1)
        model = transformers.T5ForConditionalGeneration(config)
        encoder = model.encoder
    else:
        model = encoder = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.eval().save_pretrained(folder)
    if family == "distilbert":
        projection = torch.nn.Linear(24, 10, bias=False)
        (folder / "2_Dense").mkdir()
        save_file({"linear.weight": projection.weight}, folder / "2_Dense/model.safetensors")
        dense = {"in_features": 24, "out_features": 10, "bias": False, "activation_function": "torch.nn.Identity"}
        (folder / "2_Dense/config.json").write_text(json.dumps(dense))
        (folder / "modules.json").write_text('[{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]')
    return torch.no_grad()(lambda text: projection(encoder(torch.tensor([tokenizer.encode(text).ids]))[0][0]))
