"""Finds pretrained models on this machine. Only `fetch` asks the Hugging Face hub for anything."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download, list_repo_files, metadata_load, snapshot_download
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from safetensors import safe_open
from yaml import YAMLError

from dkd.errors import UserError, first_line
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.paths import expanded
from dkd.reporting.progress import log

_DESCRIPTIONS = ["*.json", "*vocab.txt", "*merges.txt", "*.model", "*.spm"]
_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"]
_CONSOLIDATED = "consolidated*"
"""Mistral's models have their weights a second time under this name, for its own runtime."""
_SAFETENSORS, _PICKLED = "*.safetensors", "*pytorch_model*.bin"
_VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json", "*.model"]
_CARD = "README.md"
_CHAT_TEMPLATES = "*.jinja"
_LOOKED_FOR = ["config.json", "modules.json", *_VOCABULARIES]
_is_of_earlier_release = ContextVar("is_of_earlier_release", default=False)


class Model(NamedTuple):
    """A Hugging Face model that a recipe needs, by hub name or folder."""

    name: str
    needs_tokenizer: bool = True


class NotDownloaded(UserError):
    pass


def locate(name: str, *, tokenizer: bool = True) -> Path:
    """The folder of a model, given by path or by hub name, that holds its weights and any `tokenizer`."""
    is_path = is_folder(name)
    remedy = "Save the model and its tokenizer there." if is_path else "Run `dkd fetch RECIPE` while online."
    try:
        folder = expanded(name) if is_path else _downloaded(name)
    except (LocalEntryNotFoundError, HFValidationError):
        raise NotDownloaded(f"The model {name} is not a folder, and is not downloaded whole. {remedy}") from None
    if not folder.is_dir():
        raise NotDownloaded(f"The model folder {name} does not exist. Check the path.")
    needs = {"configuration": ["config.json"], "weights": [_SAFETENSORS, _PICKLED]}
    if tokenizer:
        needs["tokenizer"] = _VOCABULARIES
    if name.startswith("sentence-transformers/") and not is_path:
        needs["projection"] = ["modules.json"]  # `AutoModel` downloads these models without it.
    for part, patterns in needs.items():
        # Without its files, transformers builds a tokenizer of five pieces, and every word is unknown.
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            raise NotDownloaded(f"The model {name} lacks its {part} ({' or '.join(patterns)}). {remedy}")
    return folder


def fetch(name: str, *, tokenizer: bool = True) -> None:
    try:
        locate(name, tokenizer=tokenizer)
        return
    except NotDownloaded:
        if is_folder(name):
            raise
    log.info(f"Downloading {name}")
    try:
        files = list_repo_files(name)
        files = _without_second_copy(list(filter_repo_objects(files, ignore_patterns=_OTHER_RUNTIMES)))
        weights = _SAFETENSORS if any(fnmatch(file, _SAFETENSORS) for file in files) else _PICKLED
        wanted = filter_repo_objects(files, allow_patterns=[*_DESCRIPTIONS, _CHAT_TEMPLATES, weights, _CARD])
        # File by file, as transformers does, which more mirrors serve than a snapshot. What `locate` looks for comes
        # last, so that a download that was cut off does not pass for a whole one.
        for file in sorted(wanted, key=lambda file: any(fnmatch(file, last) for last in _LOOKED_FOR)):
            hf_hub_download(name, file)
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise UserError(
            f"Could not download the model {name} ({first_line(error)}). "
            "Check the name and the network, or give a folder that holds the model."
        ) from None
    locate(name, tokenizer=tokenizer)


def source(name: str, *, required: bool, tokenizer: bool = True, weights: bool = True) -> Source:
    """The model's part in a cache's fingerprint: its weights, configuration and tokenizer."""
    portable = None if is_folder(name) else name
    try:
        folder = locate(name, tokenizer=tokenizer)
    except NotDownloaded:
        if required:
            raise
        return Source(None, portable)
    patterns = list(_DESCRIPTIONS)
    if weights:
        patterns.append(_SAFETENSORS if any(folder.glob(_SAFETENSORS)) else _PICKLED)
    files = {path for pattern in patterns for where in ("", "*_Dense/") for path in folder.glob(where + pattern)}
    names = [path.relative_to(folder).as_posix() for path in sorted(files)]
    if not _is_of_earlier_release.get():
        kept = _without_second_copy([path.name for path in folder.iterdir()])
        names = [name for name in names if "/" in name or name in kept]
    return Source(digests.of_values((name, digests.remembered(folder / name)) for name in names), portable)


@contextmanager
def earlier_digests() -> Iterator[None]:
    """In this block, `source` gives the digest that dkd 0.2 and earlier stored, which covered more files."""
    token = _is_of_earlier_release.set(True)
    try:
        yield
    finally:
        _is_of_earlier_release.reset(token)


def _without_second_copy(files: list[str]) -> list[str]:
    """Leaves out the consolidated weights, unless there are no others."""
    others = [file for file in files if not fnmatch(file, _CONSOLIDATED)]
    has_weights = any(fnmatch(file, pattern) for file in others for pattern in (_SAFETENSORS, _PICKLED))
    return others if has_weights else files


def template_digests(name: str) -> list[str]:
    """Of its chat templates that have files of their own, which `source` leaves out."""
    return [digests.of_file(path) for path in sorted(locate(name, tokenizer=False).glob(_CHAT_TEMPLATES))]


def count_weights(name: str) -> int:
    """From the files' headers. A pickled file is taken to be in fp32."""
    folder, total = locate(name, tokenizer=False), 0
    for file_name in _without_second_copy([path.name for path in folder.glob(_SAFETENSORS)]):
        with safe_open(folder / file_name, "np") as file:
            total += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    return total or sum(path.stat().st_size for path in folder.glob(_PICKLED)) // 4


def licence(name: str) -> str | None:
    """As the model's card names it, if that is on this machine."""
    with suppress(NotDownloaded, OSError, ValueError, YAMLError):
        return str((metadata_load(locate(name, tokenizer=False) / _CARD) or {}).get("license", "")) or None
    return None


def is_folder(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or Path(name).is_dir()


def _downloaded(name: str) -> Path:
    unused = [*_OTHER_RUNTIMES, _CONSOLIDATED]
    return Path(snapshot_download(name, allow_patterns=_DESCRIPTIONS, ignore_patterns=unused, local_files_only=True))
