"""Tells which of the files in a model's folder make up the model. A trainer's logs beside them, for example, do not."""

import json
from fnmatch import fnmatch
from pathlib import Path

SAFETENSORS = "*.safetensors"
PICKLED = "*pytorch_model*.bin"
CONSOLIDATED = "consolidated*"
"""Mistral's models have their weights a second time under this name, for Mistral's own runtime."""
SMALL_FILES = ["*.json", "*vocab.txt", "*merges.txt", "*.model", "*.spm"]
"""The patterns of a model's settings and vocabularies."""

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
    """Returns every file of a type that a model may have. The digests of dkd 0.2 covered all of them."""
    patterns = list(SMALL_FILES)
    if weights:
        patterns.append(_weights_pattern(folder))

    paths: set[Path] = set()
    for pattern in patterns:
        paths.update(folder.glob(pattern))
        paths.update(folder.glob(f"*_Dense/{pattern}"))  # sentence-transformers keeps its projections there.
    return [path.relative_to(folder).as_posix() for path in sorted(paths)]


def loaded_files(folder: Path, *, weights: bool) -> list[str]:
    """Returns the files that loading the model and its tokenizer reads, apart from its chat templates."""
    candidates = possible_files(folder, weights=weights)
    # The only candidates in a subfolder are the files of a sentence-transformers projection, which all count.
    files = {name for name in candidates if "/" in name or name in _SETTINGS or name in _VOCABULARIES}

    has_usual_vocabulary = "tokenizer.json" in files or not files.isdisjoint(_VOCABULARIES)
    if not has_usual_vocabulary:
        files.update(name for name in candidates if name.endswith((".txt", ".model", ".spm")))
    if weights:
        files.update(weight_files(folder))
    return sorted(files, key=Path)


def weight_files(folder: Path) -> list[str]:
    """Returns the weights files that `transformers` would load, or failing that, every file that might be weights."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        files = [name] if (folder / name).exists() else _shards_listed_in(folder / f"{name}.index.json")
        if not files:
            continue
        if (folder / "adapter_config.json").exists():
            files.append("adapter_model.safetensors")
        return [file for file in files if (folder / file).exists()]

    return without_second_copy(sorted(path.name for path in folder.glob(_weights_pattern(folder))))


def chat_template_files(folder: Path) -> list[Path]:
    """Returns the file of the default chat template, if it has one, and then those of the named templates."""
    paths = []
    for pattern in _CHAT_TEMPLATES:
        paths += sorted(folder.glob(pattern))
    return paths


def without_second_copy(files: list[str]) -> list[str]:
    """Leaves out the consolidated weights, unless the model has no other weights."""
    remaining_files = [file for file in files if not fnmatch(file, CONSOLIDATED)]
    has_weights = any(fnmatch(file, SAFETENSORS) or fnmatch(file, PICKLED) for file in remaining_files)
    return remaining_files if has_weights else files


def _weights_pattern(folder: Path) -> str:
    return SAFETENSORS if any(folder.glob(SAFETENSORS)) else PICKLED


def _shards_listed_in(index: Path) -> list[str]:
    try:
        weight_map = json.loads(index.read_bytes())["weight_map"]
        return sorted(set(weight_map.values()))
    except (OSError, ValueError, KeyError, TypeError):
        return []  # A damaged index is reported when the model is loaded.
