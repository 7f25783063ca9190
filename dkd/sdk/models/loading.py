"""Loads the Hugging Face models that a method's recipe names, with no network and none of their own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
import transformers

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import load_weights, loading

_device: ContextVar[torch.device | None] = ContextVar("device", default=None)


@contextmanager
def onto(device: torch.device) -> Iterator[None]:
    """The models that are loaded in this block are a teacher."""
    token = _device.set(device)
    try:
        yield
    finally:
        _device.reset(token)


def load_model(
    kind: Any,
    name: str | Path,
    *,
    new: str | None = None,
    dtype: torch.dtype | str = torch.float32,
    device: torch.device | None = None,
    **settings: Any,
) -> Any:
    """`kind` is a class such as `transformers.AutoModel`, and `settings` change the model's configuration.

    A weight that the model lacks is refused, unless its name matches the pattern `new`. So is an unknown setting.
    A column gives its teacher the `device`, and it then follows any `cache.device_map`. A `Method` need not.
    """
    folder = hub.locate(str(name), tokenizer=False)
    with loading(str(name), "a model"):
        dtype = settings.pop("torch_dtype", dtype)  # Its older name in transformers.
        config, unused = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **settings
        )
        if unknown := [key for key in settings if key in unused]:
            raise UserError(f"`load_model` was given {unknown[0]}, which is no setting of {name}. Leave it out.")
        return load_weights(kind, folder, config, may_lack=new, dtype=dtype, device=device or _device.get())


def load_tokenizer(name: str | Path) -> Any:
    """Of a model, or from a folder that it was saved in alone, such as a column's assets."""
    folder = Path(name) if Path(name, "tokenizer.json").is_file() else hub.locate(str(name))
    with loading(str(name), "a tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_config(name: str | Path) -> Any:
    """Of a model, or from a `config.json` of your own."""
    with loading(str(name), "a model's configuration"):
        place = Path(name) if Path(name).is_file() else hub.locate(str(name), tokenizer=False)
        return transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)


def source_of_model(name: str, *, required: bool, weights: bool = True) -> Source:
    """For a column's `sources`: its configuration, tokenizer and chat template, and by default its `weights`."""
    if (found := hub.source(name, required=required, weights=weights)).digest is None:
        return found
    return Source(digests.of_values([found.digest, *hub.template_digests(name)]), found.name)


def source_of_file(path: Path | None) -> Source:
    """For a column's `sources`. None stands for a file that is not on this machine."""
    return Source(digests.remembered(path) if path else None)
