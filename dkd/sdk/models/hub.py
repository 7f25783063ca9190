"""Finds pretrained models on this machine. Only `fetch` asks the Hugging Face hub for anything."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download, list_repo_files, metadata_load, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from safetensors import safe_open
from yaml import YAMLError

from dkd.errors import UserError, first_line
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.paths import expanded
from dkd.reporting.progress import log
from dkd.sdk.models import model_files
from dkd.sdk.models.model_files import CONSOLIDATED, DESCRIPTIONS, PICKLED, SAFETENSORS, without_second_copy

_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"]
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
    needs = {"configuration": ["config.json"], "weights": [SAFETENSORS, PICKLED]}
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
        files = without_second_copy(list(filter_repo_objects(files, ignore_patterns=_OTHER_RUNTIMES)))
        weights = SAFETENSORS if any(fnmatch(file, SAFETENSORS) for file in files) else PICKLED
        wanted = filter_repo_objects(files, allow_patterns=[*DESCRIPTIONS, _CHAT_TEMPLATES, weights, _CARD])
        # File by file, as transformers does, which more mirrors serve than a snapshot. What `locate` looks for comes
        # last, so that a download that was cut off does not pass for a whole one.
        for file in sorted(wanted, key=lambda file: any(fnmatch(file, last) for last in _LOOKED_FOR)):
            hf_hub_download(name, file)
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, GatedRepoError) or status in (401, 403):
            raise UserError(
                f"The hub refuses to give {name} ({first_line(error)}). Check the name. If the model is gated or "
                "private, accept its terms on its page, and set HF_TOKEN to a token of yours that may read it."
            ) from None
        raise UserError(
            f"Could not download the model {name} ({first_line(error)}). "
            "Check the name and the network, or give a folder that holds the model."
        ) from None
    locate(name, tokenizer=tokenizer)


def source(
    name: str, *, required: bool, tokenizer: bool = True, weights: bool = True, other_files: bool = False
) -> Source:
    """The model's part in a cache's fingerprint: its weights, configuration and tokenizer.

    `other_files` is for a model that a user's own code loads, which may read any JSON or weights in its folder.
    """
    portable = None if is_folder(name) else name
    try:
        folder = locate(name, tokenizer=tokenizer)
    except NotDownloaded:
        if required:
            raise
        return Source(None, portable)

    if _is_of_earlier_release.get():
        files = model_files.possible_files(folder, weights=weights)
    elif other_files:
        files = without_second_copy(model_files.possible_files(folder, weights=weights))
    else:
        files = model_files.loaded_files(folder, weights=weights)
    return Source(digests.of_values((file, digests.remembered(folder / file)) for file in files), portable)


@contextmanager
def earlier_digests() -> Iterator[None]:
    """In this block, a model has the digest that dkd 0.2 and earlier stored, which covered other files."""
    token = _is_of_earlier_release.set(True)
    try:
        yield
    finally:
        _is_of_earlier_release.reset(token)


def has_digest(stored: str | None, compute: Callable[[], str | None]) -> bool:
    """Whether some models still have the digest that this or an earlier release stored."""
    if stored == compute():
        return True
    with earlier_digests():
        return stored == compute()


def template_digests(name: str) -> list[str]:
    """Of its chat templates that have files of their own, which `source` leaves out."""
    folder = locate(name, tokenizer=False)
    if _is_of_earlier_release.get():
        return [digests.of_file(path) for path in sorted(folder.glob(_CHAT_TEMPLATES))]
    return [
        digests.of_file(path) if path.parent == folder else f"{path.name} {digests.of_file(path)}"
        for path in model_files.chat_template_files(folder)
    ]


def count_weights(name: str) -> int:
    """From the files' headers. A pickled file is taken to be in fp32."""
    folder, total = locate(name, tokenizer=False), 0
    for file_name in without_second_copy([path.name for path in folder.glob(SAFETENSORS)]):
        with safe_open(folder / file_name, "np") as file:
            total += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
    return total or sum(path.stat().st_size for path in folder.glob(PICKLED)) // 4


def licence(name: str) -> str | None:
    """As the model's card names it, if that is on this machine."""
    with suppress(NotDownloaded, OSError, ValueError, YAMLError):
        return str((metadata_load(locate(name, tokenizer=False) / _CARD) or {}).get("license", "")) or None
    return None


def is_folder(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or Path(name).is_dir()


def _downloaded(name: str) -> Path:
    unused = [*_OTHER_RUNTIMES, CONSOLIDATED]
    return Path(snapshot_download(name, allow_patterns=DESCRIPTIONS, ignore_patterns=unused, local_files_only=True))
