"""Loads a Hugging Face text encoder with its CLIP projection, or builds a seeded one for trials."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import nn

from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import load_weights, loading, seeded
from dkd.tasks.translation.recipe import SeededTeacher

_BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]")


class Encoder(nn.Module):
    def __init__(self, model: Any, projection: nn.Module | None = None) -> None:
        super().__init__()
        self.model, self.projection = model, projection or nn.Identity()
        self.eval().requires_grad_(False)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """sentences × tokens → sentences × tokens × width"""
        return self.projection(self.model(input_ids=ids, attention_mask=mask).last_hidden_state)

    def shape(self) -> tuple[int, float]:
        """The width of its outputs, and its `max_tokens`."""
        widths = [layer.out_features for layer in self.projection.modules() if isinstance(layer, nn.Linear)]
        return widths[-1] if widths else self.model.config.hidden_size, self.max_tokens()

    def embedding(self) -> torch.Tensor:
        return self.model.get_input_embeddings().weight

    def max_tokens(self) -> float:
        positions = getattr(self.model.config, "max_position_embeddings", float("inf"))
        # RoBERTa's positions start after its padding id.
        padding = getattr(getattr(self.model, "embeddings", None), "padding_idx", None)
        return positions if padding is None else positions - padding - 1


def load_encoder(name: str, device: torch.device | None = None, dtype: torch.dtype = torch.float32) -> Encoder:
    folder = hub.locate(name)
    with loading(name, "a text encoder"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type in ("clip", "clip_text_model"):
            has_projection = config.architectures != ["CLIPTextModel"]
            if config.model_type == "clip":
                config.text_config.projection_dim, config = config.projection_dim, config.text_config
            if has_projection:
                clip = load_weights(
                    transformers.CLIPTextModelWithProjection, folder, config, dtype=dtype, device=device
                )
                return Encoder(clip.text_model, clip.text_projection)
        encodes = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        kind = transformers.AutoModelForTextEncoding if encodes else transformers.AutoModel
        model = load_weights(kind, folder, config, dtype=dtype, device=device)
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        return Encoder(model, _dense_layers(folder).to(device, dtype))


def load_tokenizer(name: str) -> Tokenizer:
    folder = hub.locate(name)
    with loading(name, "a text encoder"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer
    tokenizer.no_padding()  # A saved tokenizer keeps the settings of its last call.
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True  # A `[SEP]` in a user's sentence is text.
    return tokenizer


def unknown_id(tokenizer: Tokenizer) -> int:
    """-1 where it has no unknown token."""
    model = json.loads(tokenizer.to_str())["model"]
    found = model.get("unk_id", tokenizer.token_to_id(model.get("unk_token") or ""))
    return -1 if found is None else found


def _dense_layers(folder: Path) -> nn.Sequential:
    """The layers that sentence-transformers puts after pooling. Here they take each token."""
    listing = folder / "modules.json"
    layers = nn.Sequential()
    for module in json.loads(listing.read_bytes()) if listing.exists() else ():
        if module["type"].endswith(".Dense"):
            place = folder / module["path"]
            config = json.loads((place / "config.json").read_bytes())
            if (place / "model.safetensors").exists():
                weights = load_file(place / "model.safetensors")
            else:
                weights = torch.load(place / "pytorch_model.bin", map_location="cpu", weights_only=True)
            linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
            linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
            layers.extend([linear, getattr(nn, config["activation_function"].rpartition(".")[2])()])
    return layers


def seeded_encoder(settings: SeededTeacher, pieces: int, max_tokens: int) -> Encoder:
    config = transformers.BertConfig(
        vocab_size=pieces,
        hidden_size=settings.width,
        num_hidden_layers=settings.layers,
        num_attention_heads=1 if settings.width % 64 else settings.width // 64,
        intermediate_size=4 * settings.width,
        max_position_embeddings=max_tokens,
    )
    with seeded(0):
        return Encoder(transformers.BertModel(config, add_pooling_layer=False))


def seeded_tokenizer(settings: SeededTeacher, lines: Iterable[str]) -> Tokenizer:
    """BERT's kind of tokenizer, with the text's commonest words and all of its characters."""
    normalizer, splitter = normalizers.BertNormalizer(lowercase=False), pre_tokenizers.BertPreTokenizer()
    words = Counter(word for line in lines for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(line)))
    characters = sorted({character for word in words for character in word})
    common = [word for word, _ in words.most_common(settings.words)]
    pieces = dict.fromkeys([*_BERT_SPECIALS, *characters, *(f"##{c}" for c in characters), *common])
    tokenizer = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer
