"""Saves models and tokenizers so that `transformers` 4 reads them rightly too. llama.cpp's converter pins that."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dkd.sdk.models import hub

_LARGEST_FILE = "1GB"
_SENTENCEPIECE_MODEL = "tokenizer.model"
_MODERNBERT_BASES = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_BASES_BY_LAYER_TYPE = {
    "gemma3_text": {"sliding_attention": "rope_local_base_freq"},
    "gemma3n_text": {"sliding_attention": "rope_local_base_freq"},
    "modernbert": _MODERNBERT_BASES,
    "modernbert-decoder": _MODERNBERT_BASES,
}
"""The keys in which version 4 has the base of the rotary positions, for the families that have two."""


def save_model(model: Any, folder: Path) -> None:
    model.save_pretrained(folder, max_shard_size=_LARGEST_FILE)
    with _editing(folder / "config.json") as config:
        _add_older_keys(config)


def save_tokenizer(tokenizer: Any, folder: Path, original: str | None = None) -> None:
    """It copies any SentencePiece model from where the tokenizer was loaded, or else from the `original` model."""
    tokenizer.save_pretrained(folder)
    with _editing(folder / "tokenizer_config.json") as settings:
        # Both versions know this class, and it takes tokenizer.json as it is.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")

    places = [Path(tokenizer.name_or_path)] if tokenizer.name_or_path else []
    with suppress(hub.NotDownloaded):
        places += [hub.locate(original)] if original else []
    for place in places:
        if (place / _SENTENCEPIECE_MODEL).is_file():
            shutil.copyfile(place / _SENTENCEPIECE_MODEL, folder / _SENTENCEPIECE_MODEL)
            break


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")


def _add_older_keys(config: dict[str, Any]) -> None:
    """Version 4 ignores the keys that it does not know, and takes its own defaults without a word."""
    for name, part in config.items():
        if name.endswith("_config") and isinstance(part, dict):
            _add_older_keys(part)

    if "tie_word_embeddings" in config and "tie_word_embeddings" in config.get("text_config", {}):
        config["text_config"]["tie_word_embeddings"] = config["tie_word_embeddings"]
    if config.get("model_type") == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config["num_local_experts"]
    if config.get("rope_parameters"):
        _add_older_rope_keys(config, config["rope_parameters"])


def _add_older_rope_keys(config: dict[str, Any], rope: dict[str, Any]) -> None:
    family = str(config.get("model_type"))
    if "full_attention" in rope or "sliding_attention" in rope:
        for layer_type, key in _BASES_BY_LAYER_TYPE.get(family, {}).items():
            if rope.get(layer_type):
                config[key] = rope[layer_type]["rope_theta"]
        if family not in ("gemma3_text", "gemma3n_text", "olmo3"):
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

    scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
    if family == "phi3" and rope.get("rope_type") == "longrope":  # It takes just these three.
        scaling = {"type": "longrope", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    if rope.get("rope_type", "default") != "default" or "mrope_section" in rope:
        config["rope_scaling"] = scaling
