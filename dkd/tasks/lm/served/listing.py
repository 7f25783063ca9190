"""Finds the teacher in a server's list of models. What the list says of it goes into the cache's fingerprint."""

from http import HTTPStatus
from pathlib import PureWindowsPath
from typing import Any

from pydantic import BaseModel, ValidationError

from dkd.api import UserError, digest
from dkd.tasks.lm.served.connection import Connection, Refused
from dkd.tasks.lm.served.dialects import DIALECTS, PLAIN, Dialect

_LISTING_SECONDS = 10
_NO_LISTING = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED)
_LLAMA_CPP_FACTS = ("vocab_type", "n_vocab", "n_embd", "n_params", "size")
_MAX_NAMES_SHOWN = 5


class ServedModel(BaseModel):
    """One entry of `/v1/models`. Times, permissions and limits are left out, since a restart changes them."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    """Where the server loaded the model from. vLLM and SGLang list it, and llama.cpp has it in `/props`."""
    parent: str | None = None
    """The model that an adapter is applied to."""
    aliases: list[str] | None = None
    meta: dict[str, Any] | None = None
    """What llama.cpp tells of the model's file."""

    @property
    def dialect(self) -> Dialect:
        return DIALECTS.get(self.owned_by or "", PLAIN)

    @property
    def short_name(self) -> str:
        """The model's name. llama.cpp may name a model by its file's path, of which only the last part counts."""
        return _without_folder(self.id) if self.id.endswith(".gguf") else self.id

    def is_called(self, name: str) -> bool:
        names = {self.id, *(self.aliases or ()), self.short_name, f"{self.short_name}.gguf"}
        return name in names

    def digest(self) -> str:
        facts = [(self.meta or {}).get(name) for name in _LLAMA_CPP_FACTS]
        return digest([self.short_name, self.owned_by, self.root, self.parent, facts])


class _Listing(BaseModel):
    data: list[ServedModel]


class _Properties(BaseModel):
    model_path: str


def find_model(connection: Connection, name: str) -> ServedModel:
    """Asks the server what it serves under this name. A hosted server that does not list it is taken at its word."""
    try:
        models = _Listing.model_validate(connection.list_models(_LISTING_SECONDS)).data
    except ValidationError:
        models = []
    except Refused as error:
        if error.status not in _NO_LISTING:
            raise
        models = []

    for model in models:
        if model.is_called(name):
            if model.owned_by == "llamacpp":
                model.root = _llama_cpp_file(connection)
            return model
    # llama.cpp answers under any name, so a request would not show the mistake.
    if any(model.dialect is not PLAIN for model in models):
        names = ", ".join(model.short_name for model in models[:_MAX_NAMES_SHOWN])
        raise UserError(f"{connection.title} serves {names}, and not {name}. Check teacher.model and teacher.url.")
    return ServedModel(id=name)


def _llama_cpp_file(connection: Connection) -> str | None:
    """Returns the path of the file that llama.cpp serves, or None if a gateway does not pass the question on.

    Its listing has only the file's name and sizes, which are the same for every fine-tuning of one model.
    """
    try:
        return _Properties.model_validate(connection.read_properties(_LISTING_SECONDS)).model_path
    except (Refused, ValidationError):
        return None


def _without_folder(path: str) -> str:
    """Returns a GGUF file's name without its folder and its ending. A Windows path takes either kind of slash."""
    return PureWindowsPath(path).stem
