"""Loads the Hugging Face models that a method's recipe names, with no network and none of their own code."""

from pathlib import Path
from typing import Any

import transformers

from dkd import hub
from dkd.pretrained import load_weights, loading


def load_model(kind: Any, name: str | Path, *, new: str | None = None, **settings: Any) -> Any:
    """`kind` is a class such as `transformers.AutoModel`, and `settings` change the model's configuration.

    A weight that the model lacks is refused, unless its name matches the pattern `new`.
    """
    folder = hub.locate(str(name), tokenizer=False)
    with loading(str(name), "a model"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, **settings)
        return load_weights(kind, folder, config, may_lack=new)


def load_tokenizer(name: str | Path) -> Any:
    folder = hub.locate(str(name))
    with loading(str(name), "a tokenizer"):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
