"""Saves models and tokenizers so that `transformers` 4 reads them rightly too, which older GGUF converters pin."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dkd.sdk.models import hub

_LARGEST_FILE = "1GB"
_SENTENCEPIECE_MODEL = "tokenizer.model"

_MODERNBERT_THETA_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_THETA_KEYS_BY_LAYER_TYPE = {
    "gemma3_text": {"sliding_attention": "rope_local_base_freq"},
    "gemma3n_text": {"sliding_attention": "rope_local_base_freq"},
    "modernbert": _MODERNBERT_THETA_KEYS,
    "modernbert-decoder": _MODERNBERT_THETA_KEYS,
}
"""The keys in which version 4 has the base of the rotary positions, for families with one per type of layer."""
_FAMILIES_WITH_A_MAIN_ROPE = ("gemma3_text", "gemma3n_text", "olmo3")
"""These families have RoPE settings for each type of layer.

Version 4 reads the settings of the full-attention layers from its usual keys.
"""


def save_model(model: Any, folder: Path) -> None:
    """Saves a model as `save_pretrained` does, and adds the keys that `transformers` 4 reads to its configuration."""
    model.save_pretrained(folder, max_shard_size=_LARGEST_FILE)
    with _editing_json(folder / "config.json") as config:
        _add_version_4_keys(config)


def save_tokenizer(tokenizer: Any, folder: Path, original: str | None = None) -> None:
    """Saves a fast tokenizer in a form that both versions of `transformers` load.

    Any SentencePiece model is copied too: from where the tokenizer was loaded, or else from the `original` model.
    """
    tokenizer.save_pretrained(folder)
    with _editing_json(folder / "tokenizer_config.json") as settings:
        # Both versions know this class, and it takes tokenizer.json as it is.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        # Version 4 of `transformers` has a list of special tokens under another key.
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")

    source_folders = []
    if tokenizer.name_or_path:
        source_folders.append(Path(tokenizer.name_or_path))
    if original:
        with suppress(hub.NotDownloaded):
            source_folders.append(hub.locate(original))

    for source_folder in source_folders:
        if (source_folder / _SENTENCEPIECE_MODEL).is_file():
            shutil.copyfile(source_folder / _SENTENCEPIECE_MODEL, folder / _SENTENCEPIECE_MODEL)
            if original:  # Only an export has one. A cache's copy of a tokenizer must keep its bytes.
                _list_added_tokens(folder)
            return


def _list_added_tokens(folder: Path) -> None:
    """Repeats the added tokens of `tokenizer.json` in `tokenizer_config.json`, as `transformers` 4 did.

    Beside a SentencePiece model, llama.cpp's converter looks for them only there, and writes padding in their place.
    """
    added_tokens = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    with _editing_json(folder / "tokenizer_config.json") as settings:
        settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in added_tokens}


@contextmanager
def _editing_json(path: Path) -> Iterator[dict[str, Any]]:
    """Yields a JSON file's content, and writes it back after the block, laid out as `transformers` lays it out."""
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def _add_version_4_keys(config: dict[str, Any]) -> None:
    """Repeats settings under the keys that version 4 has for them, in a configuration and in those nested in it.

    Version 4 ignores the keys that it does not know, and takes its own defaults without a word.
    """
    for key, value in config.items():
        if key.endswith("_config") and isinstance(value, dict):
            _add_version_4_keys(value)

    if "tie_word_embeddings" in config and "tie_word_embeddings" in config.get("text_config", {}):
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    if config.get("model_type") == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config["num_local_experts"]
    if config.get("rope_parameters"):
        _add_version_4_rope_keys(config, config["rope_parameters"])


def _add_version_4_rope_keys(config: dict[str, Any], rope: dict[str, Any]) -> None:
    """Spreads version 5's `rope_parameters` over the several keys that version 4 has for rotary positions."""
    family = str(config.get("model_type"))

    is_by_layer_type = "full_attention" in rope or "sliding_attention" in rope
    if is_by_layer_type:
        for layer_type, theta_key in _THETA_KEYS_BY_LAYER_TYPE.get(family, {}).items():
            if rope.get(layer_type):
                config[theta_key] = rope[layer_type]["rope_theta"]
        if family not in _FAMILIES_WITH_A_MAIN_ROPE:
            return
        rope = rope.get("full_attention") or rope["sliding_attention"]
    if "rope_theta" not in rope:
        return

    config["rope_theta"] = rope["rope_theta"]
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope["partial_rotary_factor"]
    if family.startswith("gpt_neox"):
        config["rotary_emb_base"] = rope["rope_theta"]
        config["rotary_pct"] = rope.get("partial_rotary_factor", 1.0)

    rope_type = rope.get("rope_type", "default")
    if family == "phi3" and rope_type == "longrope":
        # Phi-3's configuration refuses any key but these three.
        config["rope_scaling"] = {
            "type": "longrope",
            "short_factor": rope["short_factor"],
            "long_factor": rope["long_factor"],
        }
    elif rope_type != "default" or "mrope_section" in rope:
        unscaled_keys = ("rope_theta", "partial_rotary_factor")
        config["rope_scaling"] = {key: value for key, value in rope.items() if key not in unscaled_keys}
