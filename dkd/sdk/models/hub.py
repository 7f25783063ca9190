"""Finds pretrained models on this machine, and gives their digests. Only `fetch` contacts the Hugging Face hub.

A model's name is a hub name, such as `google-t5/t5-small`, or the path of a folder.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple, TypeVar

from huggingface_hub import hf_hub_download, list_repo_files, metadata_load, snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects
from safetensors import safe_open
from yaml import YAMLError

from dkd.errors import UserError, first_line
from dkd.io import digests
from dkd.io.digests import Source
from dkd.io.paths import expand_user
from dkd.reporting.progress import log
from dkd.sdk.models import model_files
from dkd.sdk.models.model_files import CONSOLIDATED, PICKLED, SAFETENSORS, SMALL_FILES, without_second_copy

T = TypeVar("T")

_OTHER_RUNTIMES = ["onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"]
_VOCABULARIES = ["tokenizer.json", "vocab.txt", "vocab.json", "*.model"]
_CARD = "README.md"
_FP32_BYTES = 4
_CHAT_TEMPLATES = "*.jinja"
_DOWNLOADED_LAST = ["config.json", "modules.json", *_VOCABULARIES]
"""`locate` looks for these files. They come last, so that a download that was cut off does not pass for a whole one."""

_uses_earlier_digests = ContextVar("uses_earlier_digests", default=False)


class NotDownloaded(UserError):
    """A model, or a part of it, is not on this machine."""


class Model(NamedTuple):
    """A Hugging Face model that a recipe needs, by hub name or folder."""

    name: str
    needs_tokenizer: bool = True

    def locate(self) -> Path:
        """Returns the model's folder on this machine. Raises `NotDownloaded` if the model is not whole there."""
        return locate(self.name, tokenizer=self.needs_tokenizer)

    def fetch(self) -> None:
        """Downloads the model, unless it is on this machine already."""
        fetch(self.name, tokenizer=self.needs_tokenizer)

    def source(self, *, required: bool) -> Source:
        """Returns the model's part in a column's fingerprint. Unlike `source_of_model`, it leaves out chat templates.

        A model that is not on this machine is an error if it is `required`, and otherwise has no digest.
        """
        return source(self.name, required=required, tokenizer=self.needs_tokenizer)


def is_folder(name: str) -> bool:
    """Returns whether a model's name is a path, and not a hub name."""
    return name.startswith(("/", ".", "~")) or Path(name).is_dir()


def locate(name: str, *, tokenizer: bool = True) -> Path:
    """Returns the folder that holds a model's configuration and weights, and its tokenizer if that is asked for."""
    is_path = is_folder(name)
    remedy = "Save the model and its tokenizer there." if is_path else "Run `dkd fetch RECIPE` while online."

    try:
        folder = expand_user(name) if is_path else _folder_in_hub_cache(name)
    except (LocalEntryNotFoundError, HFValidationError):
        raise NotDownloaded(f"The model {name} is not a folder, and is not downloaded whole. {remedy}") from None
    if not folder.is_dir():
        raise NotDownloaded(f"The model folder {name} does not exist. Check the path.")

    patterns_by_part = {"configuration": ["config.json"], "weights": [SAFETENSORS, PICKLED]}
    if tokenizer:
        # Without these files, transformers builds a tokenizer of five pieces, to which every word is unknown.
        patterns_by_part["tokenizer"] = _VOCABULARIES
    if name.startswith("sentence-transformers/") and not is_path:
        # `AutoModel` downloads these models without their projection.
        patterns_by_part["projection"] = ["modules.json"]

    for part, patterns in patterns_by_part.items():
        if not any(any(folder.glob(pattern)) for pattern in patterns):
            raise NotDownloaded(f"The model {name} lacks its {part} ({' or '.join(patterns)}). {remedy}")
    return folder


def _folder_in_hub_cache(name: str) -> Path:
    """Returns a model's folder in the hub's local cache. Nothing is downloaded."""
    unused_files = [*_OTHER_RUNTIMES, CONSOLIDATED]
    folder = snapshot_download(name, allow_patterns=SMALL_FILES, ignore_patterns=unused_files, local_files_only=True)
    return Path(folder)


def fetch(name: str, *, tokenizer: bool = True) -> None:
    """Downloads a model into the hub's cache, unless it is on this machine already."""
    try:
        locate(name, tokenizer=tokenizer)
        return
    except NotDownloaded:
        if is_folder(name):  # A folder cannot be downloaded.
            raise

    log.info(f"Downloading {name}")
    try:
        # More mirrors serve single files, which is how transformers downloads, than serve a snapshot.
        for file in _files_to_download(name):
            hf_hub_download(name, file)
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        raise _download_error(name, error) from None

    locate(name, tokenizer=tokenizer)  # This refuses a model whose repository lacks one of its parts.


def _files_to_download(name: str) -> list[str]:
    """Returns the files of a hub repository that dkd needs, with one copy of the weights, in the order to get them."""
    files = list(filter_repo_objects(list_repo_files(name), ignore_patterns=_OTHER_RUNTIMES))
    files = without_second_copy(files)

    has_safetensors = any(fnmatch(file, SAFETENSORS) for file in files)
    weights_pattern = SAFETENSORS if has_safetensors else PICKLED
    needed_files = filter_repo_objects(files, allow_patterns=[*SMALL_FILES, _CHAT_TEMPLATES, weights_pattern, _CARD])
    # The files that `locate` looks for come last, so that an interrupted download does not pass for a whole one.
    return sorted(needed_files, key=lambda file: any(fnmatch(file, pattern) for pattern in _DOWNLOADED_LAST))


def _download_error(name: str, error: Exception) -> UserError:
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None)
    if isinstance(error, GatedRepoError) or status in (401, 403):
        return UserError(
            f"The hub refuses to give {name} ({first_line(error)}). Check the name. If the model is gated or "
            "private, accept its terms on its page, and set HF_TOKEN to a token of yours that may read it."
        )
    return UserError(
        f"Could not download the model {name} ({first_line(error)}). "
        "Check the name and the network, or give a folder that holds the model."
    )


def source(
    name: str, *, required: bool, tokenizer: bool = True, weights: bool = True, other_files: bool = False
) -> Source:
    """Returns a model's part in a cache's fingerprint, which covers its weights, configuration and tokenizer.

    Args:
        required: Whether a model that is not on this machine is an error. Otherwise its source has no digest.
        tokenizer: Whether the model counts as missing where it has no tokenizer.
        weights: Whether the digest covers the weights.
        other_files: Whether the digest covers every JSON or weights file in the folder. That is for a model that a
            user's own code loads, which may read any of them.
    """
    portable_name = None if is_folder(name) else name  # A folder's path means nothing on another machine.
    try:
        folder = locate(name, tokenizer=tokenizer)
    except NotDownloaded:
        if required:
            raise
        return Source(None, portable_name)

    if _uses_earlier_digests.get():  # The caller wants the digest that dkd 0.2 stored.
        files = model_files.possible_files(folder, weights=weights)
    elif other_files:
        files = without_second_copy(model_files.possible_files(folder, weights=weights))
    else:
        files = model_files.loaded_files(folder, weights=weights)

    digest = digests.of_values((file, digests.cached_file_digest(folder / file)) for file in files)
    return Source(digest, portable_name)


def digest_of_models(models: Sequence[Model], *, required: bool, weights: bool = True) -> str | None:
    """Returns one digest of several models, their chat templates included.

    A model that is not on this machine is an error if it is `required`, and otherwise makes the result None.
    """
    model_digests = [
        source(model.name, required=required, tokenizer=model.needs_tokenizer, weights=weights).digest
        for model in models
    ]
    if None in model_digests:
        return None

    chat_template_digests = []
    for model in models:
        chat_template_digests += template_digests(model.name)
    return digests.of_values([*model_digests, *chat_template_digests])


def template_digests(name: str) -> list[str]:
    """Returns the digests of the chat templates that have files of their own, which `source` leaves out."""
    folder = locate(name, tokenizer=False)
    if _uses_earlier_digests.get():  # The caller wants the digests that dkd 0.2 stored.
        return [digests.of_file(path) for path in sorted(folder.glob(_CHAT_TEMPLATES))]

    digest_texts = []
    for path in model_files.chat_template_files(folder):
        digest = digests.of_file(path)
        # Any other template is chosen by its file's name, so that name counts too.
        is_default_template = path.parent == folder
        digest_texts.append(digest if is_default_template else f"{path.name} {digest}")
    return digest_texts


@contextmanager
def earlier_digests() -> Iterator[None]:
    """Gives each model, inside the block, the digest that dkd 0.2 and earlier stored, which covered other files."""
    token = _uses_earlier_digests.set(True)
    try:
        yield
    finally:
        _uses_earlier_digests.reset(token)


def digests_across_releases(compute: Callable[[], T]) -> Iterator[T]:
    """Yields `compute()` with this release's digests of models, and then with the digests of dkd 0.2 and earlier.

    `stored in digests_across_releases(compute)` tells whether some models are still the ones that a file was made
    with, whichever release wrote it. The earlier digests are computed only if the current ones do not match.
    """
    yield compute()
    with earlier_digests():
        earlier_value = compute()
    yield earlier_value


def count_weights(name: str) -> int:
    """Returns how many numbers a model's files hold, from their headers. A pickled file is taken to be in fp32."""
    folder = locate(name, tokenizer=False)

    total = 0
    for file_name in without_second_copy([path.name for path in folder.glob(SAFETENSORS)]):
        with safe_open(folder / file_name, "np") as file:
            for key in file.keys():  # noqa: SIM118
                total += math.prod(file.get_slice(key).get_shape())
    if total:
        return total

    pickled_bytes = sum(path.stat().st_size for path in folder.glob(PICKLED))
    return pickled_bytes // _FP32_BYTES


def licence(name: str) -> str | None:
    """Returns the licence that a model's card names, or None if no such card is on this machine."""
    try:
        metadata = metadata_load(locate(name, tokenizer=False) / _CARD) or {}
    except (NotDownloaded, OSError, ValueError, YAMLError):
        return None
    return str(metadata.get("license", "")) or None
