"""Loads a Hugging Face text encoder with any projection that it has, or builds a random BERT for trials."""

import json
import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import nn

from dkd.api import Model, explain_load_errors, fixed_seed, load_config, load_model, load_tokenizer
from dkd.tasks.translation.recipe import SeededTeacher

ROLE = "a text encoder"
"""What an error message says that the model could not be loaded as."""
_BERT_SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")
_HEAD_WIDTH = 64


class Encoder(nn.Module):
    """A frozen text encoder, followed by a projection that is applied to each token's state."""

    def __init__(self, model: Any, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.model = model
        self.projection = projection or nn.Identity()
        self.eval()
        self.requires_grad_(False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """Maps token ids, [sentences, tokens], to their projected states, [sentences, tokens, width]."""
        hidden_states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.projection(hidden_states)

    def width(self) -> int:
        """Returns the width of the outputs, after any projection."""
        linear_layers = [layer for layer in self.projection.modules() if isinstance(layer, nn.Linear)]
        return linear_layers[-1].out_features if linear_layers else self.model.config.hidden_size

    def embedding(self) -> torch.Tensor:
        """Returns the table of token embeddings, [vocab_size, hidden_size]."""
        return self.model.get_input_embeddings().weight

    def max_tokens(self) -> float:
        """Returns the most tokens in a sentence. It is infinite for a model with relative positions, such as T5."""
        max_positions = getattr(self.model.config, "max_position_embeddings", math.inf)

        # RoBERTa's positions start after its padding id.
        embeddings = getattr(self.model, "embeddings", None)
        padding_id = getattr(embeddings, "padding_idx", None)
        return max_positions if padding_id is None else max_positions - padding_id - 1


def load_encoder(name: str, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Encoder:
    """Loads the text side of a CLIP, the encoder of an encoder-decoder, or any other model that encodes text."""
    folder = Model(name).locate()
    config = load_config(name, role=ROLE)

    def load(model_class: Any, config: Any) -> Any:
        # `new` lets the files lack a pooler, whose output is never used.
        return load_model(model_class, name, config=config, new="pooler", dtype=dtype, device=device, role=ROLE)

    if config.model_type in ("clip", "clip_text_model"):
        has_projection = config.architectures != ["CLIPTextModel"]
        # A whole CLIP keeps the projection's size outside the configuration of its text side.
        if config.model_type == "clip":
            config.text_config.projection_dim = config.projection_dim
            config = config.text_config
        if has_projection:
            clip = load(transformers.CLIPTextModelWithProjection, config)
            return Encoder(clip.text_model, clip.text_projection)

    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        model = load(transformers.AutoModelForTextEncoding, config)
    else:
        model = load(transformers.AutoModel, config)

    with explain_load_errors(name, ROLE):
        if model.config.is_encoder_decoder:
            model = model.get_encoder()
        return Encoder(model, _load_dense_layers(folder).to(device, dtype))


def _load_dense_layers(folder: Path) -> nn.Sequential:
    """Loads the layers that sentence-transformers puts after pooling. Here they are applied to each token."""
    layers = nn.Sequential()
    modules_file = folder / "modules.json"
    if not modules_file.exists():
        return layers

    for module in json.loads(modules_file.read_bytes()):
        if not module["type"].endswith(".Dense"):
            continue
        module_folder = folder / module["path"]
        config = json.loads((module_folder / "config.json").read_bytes())
        if (module_folder / "model.safetensors").exists():
            weights = load_file(module_folder / "model.safetensors")
        else:
            weights = torch.load(module_folder / "pytorch_model.bin", map_location="cpu", weights_only=True)

        linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
        linear.load_state_dict({key.removeprefix("linear."): weight for key, weight in weights.items()})
        activation_name = config["activation_function"].split(".")[-1]  # Such as `torch.nn.modules.activation.Tanh`.
        layers.extend([linear, getattr(nn, activation_name)()])
    return layers


def load_encoder_tokenizer(name: str) -> Tokenizer:
    """Returns an encoder's tokenizer as a `tokenizers.Tokenizer`, which gives each token's offsets in the text."""
    with explain_load_errors(name, ROLE):  # Some models' tokenizers have no such backend.
        tokenizer = load_tokenizer(name, role=ROLE).backend_tokenizer
    tokenizer.encode_special_tokens = True  # A `[SEP]` in a user's sentence is text.
    return tokenizer


def unknown_id(tokenizer: Tokenizer) -> int:
    """Returns the id of a tokenizer's unknown token, or -1 if it has none."""
    model = json.loads(tokenizer.to_str())["model"]
    # A unigram model stores the id, and the other kinds store the token.
    token_id = model["unk_id"] if "unk_id" in model else tokenizer.token_to_id(model.get("unk_token") or "")
    return -1 if token_id is None else token_id


def seeded_encoder(settings: SeededTeacher, vocab_size: int, max_tokens: int) -> Encoder:
    """Builds the teacher of `teacher.model=seeded`: a BERT with random weights, drawn from a fixed seed."""
    config = transformers.BertConfig(
        vocab_size=vocab_size,
        hidden_size=settings.width,
        num_hidden_layers=settings.layers,
        # A width that cannot be divided into heads of the usual size gets a single head.
        num_attention_heads=1 if settings.width % _HEAD_WIDTH else settings.width // _HEAD_WIDTH,
        intermediate_size=4 * settings.width,
        max_position_embeddings=max_tokens,
    )
    with fixed_seed(0):
        return Encoder(transformers.BertModel(config, add_pooling_layer=False))


def seeded_tokenizer(settings: SeededTeacher, lines: Iterable[str]) -> Tokenizer:
    """Builds the tokenizer of `seeded_encoder`: WordPiece, with the text's commonest words and all its characters."""
    normalizer = normalizers.BertNormalizer(lowercase=False)
    pre_tokenizer = pre_tokenizers.BertPreTokenizer()

    word_counts = Counter[str]()
    for line in lines:
        word_counts.update(word for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(line)))

    characters = sorted(set("".join(word_counts)))
    continuations = [f"##{character}" for character in characters]
    common_words = [word for word, _ in word_counts.most_common(settings.words)]
    pieces = dict.fromkeys([*_BERT_SPECIAL_TOKENS, *characters, *continuations, *common_words])
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}

    tokenizer = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", vocab["[SEP]"]), ("[CLS]", vocab["[CLS]"]))
    return tokenizer
