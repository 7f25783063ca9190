"""Loads or builds the stock models that a network is made of: tokenizers, text encoders and LXMERTs.

The name `seeded` stands for a small model with random weights from a fixed seed, which needs no download.
"""

import copy
import math
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from transformers import LxmertConfig, LxmertForQuestionAnswering

from dkd.api import (
    SEEDED,
    Model,
    UserError,
    explain_load_errors,
    fixed_seed,
    init_embedding,
    load_config,
    load_model,
    load_tokenizer,
)
from dkd.images.model_names import is_seeded
from dkd.images.regions import FeatureKind
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, read_answers
from dkd.tasks.vqa.models.answer_layer import init_answer_layer
from dkd.tasks.vqa.recipe import VqaRecipe, VqaTeacherConfig

_TEXT_ENCODER_TYPES = ("bert", "distilbert", "roberta", "xlm-roberta")
_SPECIAL_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_BYTE_VOCABULARY = [*_SPECIAL_TOKENS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]


# Any model


def model_type(name: str) -> str:
    """Returns the `model_type` in a teacher's configuration, even if `transformers` does not know that type."""
    with explain_load_errors(name, "a teacher"):
        config, _ = transformers.PreTrainedConfig.get_config_dict(Model(name, needs_tokenizer=False).locate())
        return config["model_type"]


def models_to_fetch(*names: str | None, needs_tokenizer: bool = True) -> list[Model]:
    """Returns the named models that have files. An unset name, or a model with random weights, is left out."""
    return [Model(name, needs_tokenizer) for name in names if name and not is_seeded(name)]


def check_feature_size(name: str, feature_size: int, kind: FeatureKind) -> None:
    """Refuses a pretrained model that reads region features of another size than the data's."""
    if feature_size != kind.size:
        raise UserError(f"{name} reads features of size {feature_size}, not {kind}. Give it its own kind.")


def check_loss_layers_and_heads(recipe: VqaRecipe, num_layers: int, num_heads: int) -> None:
    """Refuses a recipe whose loss names a cross-modal layer or a head that the model does not have."""
    try:
        recipe.loss.refuse_out_of_range(num_layers, num_heads)
    except ValueError as error:
        raise UserError(f"{recipe.teacher.model}: {error}.") from None


# Tokenizers


def load_text_tokenizer(name: str) -> Any:
    """Loads a model's tokenizer. A model with random weights (`seeded`) gets a token for each byte."""
    if not is_seeded(name):
        return load_tokenizer(name)

    vocabulary = {token: token_id for token_id, token in enumerate(_BYTE_VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", vocabulary["[SEP]"]), ("[CLS]", vocabulary["[CLS]"]))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_SPECIAL_TOKENS)


def load_lxmert_tokenizer(name: str, lxmert: Any) -> Any:
    """Loads the tokenizer of the model `name`, and refuses it if it has more tokens than the LXMERT's embedding."""
    tokenizer = load_text_tokenizer(name)
    if len(tokenizer) > lxmert.config.vocab_size:
        raise UserError(
            f"The tokenizer of {name} has {len(tokenizer):,} pieces, and the LXMERT reads "
            f"{lxmert.config.vocab_size:,}. Set teacher.tokenizer to the one that it was trained with."
        )
    return tokenizer


def tokenize_answers(tokenizer: Any, answers: list[str]) -> list[list[int]]:
    """Returns each answer's token ids, with no special tokens."""
    return [tokenizer.encode(answer, add_special_tokens=False) for answer in answers]


# Text encoders


def text_encoder_config(name: str, num_layers: int | None = None) -> Any:
    """Returns the configuration of a text encoder that keeps its first `num_layers`, or all of them."""
    # PyTorch's fused attention has a slow backward pass on the CPU in bf16.
    attn_implementation = "sdpa" if torch.cuda.is_available() else "eager"
    if name == SEEDED:
        return transformers.BertConfig(
            vocab_size=len(_BYTE_VOCABULARY),
            num_hidden_layers=num_layers or 2,
            hidden_size=40,
            num_attention_heads=2,
            intermediate_size=80,
            initializer_range=0.1,
            attn_implementation=attn_implementation,
        )

    config = load_config(
        name, model_types=_TEXT_ENCODER_TYPES, role="a text encoder", attn_implementation=attn_implementation
    )
    if num_layers:
        if num_layers > config.num_hidden_layers:
            raise UserError(
                f"student.text_layers is {num_layers}, and {name} has {config.num_hidden_layers}. Lower it."
            )
        config.num_hidden_layers = num_layers
    return config


def load_text_encoder(name: str, num_layers: int | None = None) -> Any:
    """Loads a text encoder with its first `num_layers`, or all of them, and with no pooler."""
    config = text_encoder_config(name, num_layers)
    if name == SEEDED:
        with fixed_seed(0):
            return transformers.BertModel(config, add_pooling_layer=False)

    encoder = load_model(transformers.AutoModel, name, config=config, new="pooler", role="a text encoder")
    encoder.pooler = None
    return encoder


def load_word_embeddings(name: str) -> torch.Tensor:
    """Loads a text encoder's table of word embeddings, of shape [vocabulary, width].

    No layer is used, so it loads only one.
    """
    return load_text_encoder(name, num_layers=1).get_input_embeddings().weight.data


# LXMERT. Each `lxmert` here is a stock `LxmertForQuestionAnswering`.


def lxmert_config(name: str) -> Any:
    return load_config(name, model_types=["lxmert"], role="an LXMERT")


def load_lxmert(name: str, *, needs_head: bool = True) -> Any:
    """Loads a pretrained LXMERT. Unless it `needs_head`, a checkpoint with no answer head gets a random one."""
    new_weights = None if needs_head else "answer_head"
    return load_model(LxmertForQuestionAnswering, name, config=lxmert_config(name), new=new_weights, role="an LXMERT")


def new_lxmert(config: Any) -> Any:
    """Builds an LXMERT with random weights."""
    lxmert = LxmertForQuestionAnswering(config)
    init_answer_layer(lxmert.answer_head.logit_fc[-1])
    return lxmert


def seeded_lxmert_config(teacher: VqaTeacherConfig, **settings: int) -> Any:
    """Returns the configuration that the keys under `teacher.seeded` describe, with any further `settings`."""
    shape = teacher.seeded
    return LxmertConfig(
        vocab_size=len(load_text_tokenizer(teacher.tokenizer or SEEDED)),
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        intermediate_size=shape.feed_forward,
        l_layers=shape.language_layers,
        r_layers=shape.object_layers,
        x_layers=shape.cross_layers,
        initializer_range=0.02 * math.sqrt(768 / shape.width),  # The stock 0.02 suits only the full width of 768.
        **settings,
    )


def seeded_lxmert(teacher: VqaTeacherConfig, kind: FeatureKind, num_answers: int) -> Any:
    """Builds the LXMERT with random weights that `teacher.model=seeded` stands for."""
    config = seeded_lxmert_config(teacher, visual_feat_dim=kind.size, num_qa_labels=num_answers)
    with fixed_seed(teacher.seed):
        lxmert = new_lxmert(config)

    if teacher.tokenizer and teacher.seeded.pretrained_embedding:
        word_embeddings = load_word_embeddings(teacher.tokenizer)[: config.vocab_size]
        init_embedding(lxmert.get_input_embeddings().weight.data, word_embeddings)
    return lxmert


def lxmert_for_training(
    teacher: VqaTeacherConfig, kind: FeatureKind, answers: list[str], *, answers_are_from_file: bool
) -> Any:
    """Returns `teacher.model`, ready to be trained on these answers. Its head is replaced unless the head fits them.

    Where a checkpoint does not say what its head's answers are, a user's file of the right length is trusted.
    """
    if teacher.model == SEEDED:
        return seeded_lxmert(teacher, kind, len(answers))

    lxmert = load_lxmert(teacher.model, needs_head=False)
    head_answers = checkpoint_answers(teacher.model)
    check_feature_size(teacher.model, lxmert.config.visual_feat_dim, kind)

    if head_answers is None:
        head_fits = answers_are_from_file and lxmert.config.num_qa_labels == len(answers)
    else:
        head_fits = head_answers == answers
    if not head_fits:
        lxmert.config.num_qa_labels = lxmert.num_qa_labels = len(answers)
        lxmert.answer_head = type(lxmert.answer_head)(lxmert.config, len(answers))
        init_answer_layer(lxmert.answer_head.logit_fc[-1])
    return lxmert


def checkpoint_answers(name: str) -> list[str] | None:
    """Returns the answers that a checkpoint says its head gives, or None. The public checkpoints do not say."""
    path = Model(name, needs_tokenizer=False).locate() / ANSWERS_FILE
    return read_answers(path) if path.exists() else configured_labels(name)


def configured_labels(name: str) -> list[str] | None:
    """Returns the answers in an LXMERT's `id2label`, or None for any other kind of model.

    It is None too if the labels are not as many as the head's outputs, or are the placeholders `LABEL_0` and so on.
    """
    if model_type(name) != "lxmert":
        return None

    config = lxmert_config(name)
    labels = [str(label) for label in (config.id2label or {}).values()]
    if len(labels) != config.num_qa_labels or all(label.startswith("LABEL_") for label in labels):
        return None
    return read_answers(Model(name, needs_tokenizer=False).locate() / "config.json")


def without_language_encoder(config: Any) -> Any:
    """Returns a copy of an LXMERT's configuration that has no language layers, and the smallest embeddings."""
    config = copy.deepcopy(config)
    config.update({"l_layers": 0, "vocab_size": 1, "max_position_embeddings": 1})
    return config


def drop_language_encoder(lxmert: Any) -> None:
    """Removes an LXMERT's language layers and word embeddings, for a student whose text encoder replaces them."""
    lxmert.config = lxmert.lxmert.config = without_language_encoder(lxmert.config)
    lxmert.lxmert.embeddings = type(lxmert.lxmert.embeddings)(lxmert.config)
    lxmert.lxmert.encoder.layer = nn.ModuleList()


def object_encoder(lxmert: Any) -> nn.ModuleDict:
    """Returns the modules that encode an image's regions, as one module whose weights can be saved or loaded."""
    encoder = lxmert.lxmert.encoder
    return nn.ModuleDict({"visn_fc": encoder.visn_fc, "r_layers": encoder.r_layers})
