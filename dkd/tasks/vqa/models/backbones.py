"""Loads or builds the stock models that a network is made of, and their tokenizers."""

import copy
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn
from transformers import LxmertConfig, LxmertForQuestionAnswering

from dkd.config.recipe import SEEDED, is_seeded
from dkd.errors import UserError
from dkd.images.regions import FeatureKind
from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import load_weights, loading, seeded, start_embedding
from dkd.tasks.vqa.data.questions.answers import ANSWERS, read_answers
from dkd.tasks.vqa.recipe import VqaRecipe, VqaTeacherConfig

_TEXT_ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta")
_SPECIALS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_BYTES = [*_SPECIALS.values(), *sorted(pre_tokenizers.ByteLevel.alphabet())]


def load_tokenizer(name: str) -> Any:
    if is_seeded(name):
        bytewise = Tokenizer(models.BPE({piece: number for number, piece in enumerate(_BYTES)}, []))
        bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        bytewise.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, **_SPECIALS)
    return tokenizer_in(hub.locate(name))


def tokenizer_in(folder: Path) -> Any:
    with loading(str(folder), "a tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.backend_tokenizer.no_padding()  # A saved tokenizer keeps the settings of its last call.
        tokenizer.backend_tokenizer.no_truncation()
        return tokenizer


def teacher_tokenizer(name: str, lxmert: Any) -> Any:
    tokenizer = load_tokenizer(name)
    if len(tokenizer) > lxmert.config.vocab_size:
        raise UserError(
            f"The tokenizer of {name} has {len(tokenizer):,} pieces, and the LXMERT reads "
            f"{lxmert.config.vocab_size:,}. Set teacher.tokenizer to the one that it was trained with."
        )
    return tokenizer


def text_encoder_config(name: str, layers: int | None = None) -> Any:
    # PyTorch's fused attention has a slow backward pass on the CPU in bf16.
    attention = {"attn_implementation": "sdpa" if torch.cuda.is_available() else "eager"}
    if name == SEEDED:
        sizes = {"hidden_size": 40, "num_attention_heads": 2, "intermediate_size": 80, "initializer_range": 0.1}
        return transformers.BertConfig(vocab_size=len(_BYTES), num_hidden_layers=layers or 2, **sizes, **attention)

    folder = hub.locate(name, tokenizer=False)
    with loading(name, "a text encoder"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **attention)
        if config.model_type not in _TEXT_ENCODERS:
            raise ValueError(f"it is a {config.model_type}, and none of {', '.join(_TEXT_ENCODERS)}")
    if (layers or 0) > config.num_hidden_layers:
        raise UserError(f"student.text_layers is {layers}, and {name} has {config.num_hidden_layers}. Lower it.")
    config.num_hidden_layers = layers or config.num_hidden_layers
    return config


def load_text_encoder(name: str, layers: int | None = None) -> Any:
    config = text_encoder_config(name, layers)
    if name == SEEDED:
        with seeded(0):
            return transformers.BertModel(config, add_pooling_layer=False)
    with loading(name, "a text encoder"):
        encoder = load_weights(transformers.AutoModel, hub.locate(name, tokenizer=False), config)
    encoder.pooler = None
    return encoder


def model_type(name: str) -> str:
    with loading(name, "a teacher"):
        config, _ = transformers.PreTrainedConfig.get_config_dict(hub.locate(name, tokenizer=False))
        return config["model_type"]


def lxmert_config(name: str) -> Any:
    with loading(name, "an LXMERT"):
        config = transformers.AutoConfig.from_pretrained(hub.locate(name, tokenizer=False), trust_remote_code=False)
        if config.model_type != "lxmert":
            raise ValueError(f"it is a {config.model_type}")
        return config


def load_lxmert(name: str, *, needs_head: bool = True) -> Any:
    folder, config = hub.locate(name, tokenizer=False), lxmert_config(name)
    with loading(name, "an LXMERT"):
        return load_weights(LxmertForQuestionAnswering, folder, config, None if needs_head else "answer_head")


def listed_answers(name: str) -> list[str] | None:
    """What a checkpoint says its head's outputs mean. The public ones do not say."""
    path = hub.locate(name, tokenizer=False) / ANSWERS
    return read_answers(path) if path.exists() else configured_labels(name)


def configured_labels(name: str) -> list[str] | None:
    """An LXMERT's `id2label`, unless that is what transformers fills in."""
    if model_type(name) != "lxmert":
        return None
    config = lxmert_config(name)
    labels = [str(label) for _, label in sorted((config.id2label or {}).items())]
    if len(labels) != config.num_qa_labels or all(label.startswith("LABEL_") for label in labels):
        return None
    return read_answers(hub.locate(name, tokenizer=False) / "config.json")


def base_lxmert(teacher: VqaTeacherConfig, kind: FeatureKind, answers: list[str], *, from_file: bool) -> Any:
    """`teacher.model`, ready to be trained: it has a new head, unless its own is for these answers."""
    if teacher.model == SEEDED:
        return seeded_lxmert(teacher, kind, len(answers))
    lxmert, listed = load_lxmert(teacher.model, needs_head=False), listed_answers(teacher.model)
    refuse_other_size(teacher.model, lxmert.config, kind)
    if listed != answers and not (listed is None and from_file and lxmert.config.num_qa_labels == len(answers)):
        lxmert.config.num_qa_labels = lxmert.num_qa_labels = len(answers)
        lxmert.answer_head = type(lxmert.answer_head)(lxmert.config, len(answers))
        start_output(lxmert.answer_head.logit_fc[-1])
    return lxmert


def refuse_other_size(name: str, config: Any, kind: FeatureKind) -> None:
    if config.visual_feat_dim != kind.size:
        raise UserError(f"{name} reads features of size {config.visual_feat_dim}, not {kind}. Give it its own kind.")


def seeded_lxmert_config(teacher: VqaTeacherConfig, **settings: int) -> Any:
    shape = teacher.seeded
    return LxmertConfig(
        vocab_size=len(load_tokenizer(teacher.tokenizer or SEEDED)),
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        intermediate_size=shape.feed_forward,
        l_layers=shape.language_layers,
        r_layers=shape.object_layers,
        x_layers=shape.cross_layers,
        initializer_range=initializer_range(shape.width),
        **settings,
    )


def seeded_lxmert(teacher: VqaTeacherConfig, kind: FeatureKind, answers: int) -> Any:
    shape = teacher.seeded
    config = seeded_lxmert_config(teacher, visual_feat_dim=kind.size, num_qa_labels=answers)
    with seeded(teacher.seed):
        lxmert = new_lxmert(config)
    if teacher.tokenizer and shape.pretrained_embedding:
        table = _embedding_of(teacher.tokenizer)
        start_embedding(lxmert.get_input_embeddings().weight.data, table[: config.vocab_size])
    return lxmert


def initializer_range(width: int) -> float:
    """The stock 0.02 suits only the full width."""
    return 0.02 * math.sqrt(768 / width)


def _embedding_of(name: str) -> torch.Tensor:
    return load_text_encoder(name, 1).get_input_embeddings().weight.data


def new_lxmert(config: Any) -> Any:
    lxmert = LxmertForQuestionAnswering(config)
    start_output(lxmert.answer_head.logit_fc[-1])
    return lxmert


def start_output(last: nn.Linear) -> None:
    """One likely answer in all. From a half each, the first steps would learn only to say no to everything."""
    nn.init.normal_(last.weight, std=0.02)
    nn.init.constant_(last.bias, -math.log(last.out_features))


def start_answers(last: nn.Linear, width: int, answers: list[str], name: str) -> None:
    """Like answers start with like rows, on the axes of a seeded LXMERT's embedding of that width."""
    table = _embedding_of(name)
    start_embedding(words := torch.zeros(len(table), width), table)
    pieces = load_tokenizer(name)(answers, add_special_tokens=False)["input_ids"]
    rows = torch.stack([words[ids].sum(dim=0) / max(1, len(ids)) for ids in pieces])
    rows = nn.functional.normalize(rows - rows.mean(dim=0))
    last.weight.data.copy_(rows.repeat(1, last.in_features // width))


def untrained(bottom: list[nn.Module], layers: Any, trained: int | None) -> list[nn.Module]:
    """What lies under the top so many layers of a stack. None trains it all."""
    return [] if trained is None else [*bottom, *layers[: max(0, len(layers) - trained)]]


def drop_language_encoder(lxmert: Any) -> Any:
    lxmert.config = lxmert.lxmert.config = without_language_encoder(lxmert.config)
    lxmert.lxmert.embeddings = type(lxmert.lxmert.embeddings)(lxmert.config)
    lxmert.lxmert.encoder.layer = nn.ModuleList()
    return lxmert


def without_language_encoder(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.update({"l_layers": 0, "vocab_size": 1, "max_position_embeddings": 1})
    return config


def object_encoder(lxmert: Any) -> nn.ModuleDict:
    encoder = lxmert.lxmert.encoder
    return nn.ModuleDict({"visn_fc": encoder.visn_fc, "r_layers": encoder.r_layers})


def name_answers(config: Any, answers: list[str]) -> None:
    config.id2label = dict(enumerate(answers))
    config.label2id = {answer: place for place, answer in enumerate(answers)}


def read_config(folder: Path) -> Any:
    return LxmertConfig.from_pretrained(folder)


def refuse_out_of_range(recipe: VqaRecipe, layers: int, heads: int) -> None:
    try:
        recipe.loss.refuse_out_of_range(layers, heads)
    except ValueError as error:
        raise UserError(f"{recipe.teacher.model}: {error}.") from None
