"""Which of the files in a model's folder make up the model. A trainer's logs beside them, for example, do not."""

import json
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

SAFETENSORS = "*.safetensors"
PICKLED = "*pytorch_model*.bin"
CONSOLIDATED = "consolidated*"
"""Mistral's models have their weights a second time under this name, for its own runtime."""
DESCRIPTIONS = ["*.json", "*vocab.txt", "*merges.txt", "*.model", "*.spm"]

_SETTINGS = {
    *("config.json", "generation_config.json", "adapter_config.json", "quantize_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "normalizer.json", "chat_template.json"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("model.safetensors.index.json", "pytorch_model.bin.index.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("dkd.json", "answers.json", "trained_images.json"),
}
"""The JSON files that `transformers`, sentence-transformers or dkd read."""
_VOCABULARIES = {
    *("vocab.txt", "merges.txt", "source.spm", "target.spm"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
}
_CHAT_TEMPLATES = ["chat_template.jinja", "additional_chat_templates/*.jinja"]


def possible_files(folder: Path, *, weights: bool) -> list[str]:
    """Returns every file of a type that a model may have. dkd 0.2 knew a model by all of them."""
    patterns = list(DESCRIPTIONS)
    if weights:
        patterns.append(SAFETENSORS if any(folder.glob(SAFETENSORS)) else PICKLED)
    files = {path for pattern in patterns for where in ("", "*_Dense/") for path in folder.glob(where + pattern)}
    return [path.relative_to(folder).as_posix() for path in sorted(files)]


def loaded_files(folder: Path, *, weights: bool) -> list[str]:
    """Returns the files that loading the model and its tokenizer reads, but for its chat templates."""
    own_weights = weight_files(folder) if weights else []
    possible = possible_files(folder, weights=weights)
    files = [name for name in possible if "/" in name or name in _SETTINGS or name in _VOCABULARIES]
    if not any(name == "tokenizer.json" or name in _VOCABULARIES for name in files):  # It has a name of its own.
        files += [name for name in possible if name.endswith((".txt", ".model", ".spm"))]
    return sorted({*files, *own_weights}, key=Path)


def weight_files(folder: Path) -> list[str]:
    """Returns those that `transformers` would choose. Where it would find none, any that might be weights."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        chosen = [name] if (folder / name).exists() else _shards(folder / f"{name}.index.json")
        if chosen:
            adapters = ["adapter_model.safetensors"] if (folder / "adapter_config.json").exists() else []
            return [file for file in (*chosen, *adapters) if (folder / file).exists()]
    pattern = SAFETENSORS if any(folder.glob(SAFETENSORS)) else PICKLED
    return without_second_copy(sorted(path.name for path in folder.glob(pattern)))


def chat_template_files(folder: Path) -> list[Path]:
    return [path for pattern in _CHAT_TEMPLATES for path in sorted(folder.glob(pattern))]


def without_second_copy(files: list[str]) -> list[str]:
    """Leaves out the consolidated weights, unless there are no others."""
    others = [file for file in files if not fnmatch(file, CONSOLIDATED)]
    has_weights = any(fnmatch(file, pattern) for file in others for pattern in (SAFETENSORS, PICKLED))
    return others if has_weights else files


def _shards(index: Path) -> list[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):  # A damaged index is named when the model is loaded.
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return []
