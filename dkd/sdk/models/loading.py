"""Loads Hugging Face models, configurations and tokenizers, with no network and none of the models' own code.

Each function takes a hub name or a folder, and turns a failure into a `UserError` that names the model. Its `role`
is what the caller takes the model for, as in "Could not load NAME as a text encoder".
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.utils.logging import disable_progress_bar

from dkd.errors import UserError, first_line, is_out_of_memory
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.models import hub
from dkd.sdk.models.quantized import dequantize_on_loading
from dkd.weights import placement

disable_progress_bar()  # The bars of loading and saving would fill a log file with carriage returns.

_teacher_device: ContextVar[torch.device | None] = ContextVar("teacher_device", default=None)


@contextmanager
def explain_load_errors(name: str | Path, role: str) -> Iterator[None]:
    """Turns the errors of a damaged or unsuitable model, inside the block, into a `UserError` that names it.

    To refuse a model for a reason of your own, raise `ValueError("it has no decoder")` inside the block.
    """
    try:
        yield
    except ImportError as error:
        reason = " ".join(str(error).split())
        raise UserError(f"{name} needs a library that is not installed: {reason}") from None
    except (OSError, ValueError, KeyError, RuntimeError, AttributeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"Could not load {name} as {role} ({first_line(error)}). Get it again, or choose another."
        ) from None


@contextmanager
def onto(device: torch.device) -> Iterator[None]:
    """Makes `load_model`, inside the block, treat each model as a teacher that runs on `device`."""
    token = _teacher_device.set(device)
    try:
        yield
    finally:
        _teacher_device.reset(token)


def load_model(
    kind: Any,
    name: str | Path,
    *,
    new: str | None = None,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | None = None,
    config: Any = None,
    state_dict: dict[str, torch.Tensor] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    role: str = "a model",
    **settings: Any,
) -> Any:
    """Loads a pretrained model, and refuses one that lacks any of its weights.

    Args:
        kind: The model's class, such as `transformers.AutoModel`.
        name: A hub name or a folder.
        new: A regular expression for the names of the weights that the files may lack. Those start at random.
        dtype: The type of the weights.
        device: Where a teacher runs. Given one, the model follows any `cache.device_map`. A `Method` need not give it.
        config: A configuration to use in place of the model's own, such as one from `load_config` that you changed.
        state_dict: Weights to use in place of those in the model's files.
        model_kwargs: Further arguments for the model's constructor.
        role: What the model is taken for, in an error message.
        settings: Changes to the model's own configuration. An unknown setting is refused.
    """
    folder = hub.locate(str(name), tokenizer=False)
    device = device or _teacher_device.get()
    if config is None:
        config = load_config(name, role=role, **settings)
    elif settings:
        raise TypeError(f"`load_model` was given both a config and settings. Set {', '.join(settings)} on the config.")

    with explain_load_errors(name, role):
        dequantize_on_loading(config)
        options = dict(model_kwargs or {})
        if device:
            options |= placement.from_pretrained_options(device)
        model, loading_info = kind.from_pretrained(
            folder if state_dict is None else None,  # transformers refuses a folder together with a `state_dict`.
            config=config,
            state_dict=state_dict,
            dtype=dtype,
            weights_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )

        # transformers has filled the missing weights with random numbers.
        for key in sorted(loading_info["missing_keys"]):
            if not (new and re.search(new, key)):
                raise ValueError(f"its weights lack {key}")

        if device:
            placement.record_placement(model, device)
            placement.place(model, device)
    return model


def load_config(
    name: str | Path, *, model_types: Sequence[str] = (), role: str = "a model's configuration", **settings: Any
) -> Any:
    """Loads the configuration of a model, or a `config.json` of your own.

    Args:
        name: A hub name, a folder or a file.
        model_types: The values of `model_type` to accept. By default, any.
        role: What the model is taken for, in an error message.
        settings: Changes to the configuration. An unknown setting is refused.
    """
    if "torch_dtype" in settings:  # transformers would take it, and the weights would keep their type without a word.
        raise UserError("`load_model` was given torch_dtype. Call it dtype.")

    with explain_load_errors(name, role):
        path = Path(name) if Path(name).is_file() else hub.locate(str(name), tokenizer=False)
        config, unused_settings = transformers.AutoConfig.from_pretrained(
            path, trust_remote_code=False, return_unused_kwargs=True, **settings
        )
        if model_types and config.model_type not in model_types:
            alternatives = f", and none of {', '.join(model_types)}" if len(model_types) > 1 else ""
            raise ValueError(f"it is a {config.model_type}{alternatives}")

    for key in settings:
        if key in unused_settings:
            raise UserError(f"`load_model` was given {key}, which is no setting of {name}. Leave it out.")
    return config


def load_generation_config(name: str | Path) -> Any:
    """Loads a model's settings for `generate`. Without a `generation_config.json`, they are in its configuration."""
    try:
        return transformers.GenerationConfig.from_pretrained(hub.locate(str(name), tokenizer=False))
    except OSError:
        return transformers.GenerationConfig.from_model_config(load_config(name))


def load_tokenizer(name: str | Path, *, role: str = "a tokenizer") -> Any:
    """Loads the tokenizer of a model, or one that was saved alone in a folder, such as a column's assets."""
    folder = Path(name) if Path(name, "tokenizer.json").is_file() else hub.locate(str(name))
    with explain_load_errors(name, role):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    # A saved tokenizer keeps the padding and truncation of its last call, and its backend would go on applying them.
    if hasattr(tokenizer, "backend_tokenizer"):
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
    return tokenizer


def source_of_model(name: str, *, required: bool, weights: bool = True) -> Source:
    """Returns a model's entry in a column's `sources`.

    It covers the configuration, the tokenizer and the chat templates, and by default the `weights`. A model that is
    not on this machine is an error if it is `required`, and otherwise has no digest.
    """
    digest = hub.digest_of_models([hub.Model(name)], required=required, weights=weights)
    return Source(digest, None if hub.is_folder(name) else name)


def source_of_file(path: Path | None) -> Source:
    """Returns a file's entry in a column's `sources`. None stands for a file that is not on this machine."""
    return Source(digests.cached_file_digest(path)) if path else Source.absent()
