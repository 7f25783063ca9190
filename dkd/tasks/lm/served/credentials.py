"""Finds the key for a server in the environment, and keeps every other credential from reaching that server."""

import os
from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import urlsplit

from dkd.api import UserError
from dkd.tasks.lm.served.keys import ServerKeys

_OPENAI_KEY = "OPENAI_API_KEY"
_OPENAI_URL = "https://api.openai.com/v1"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_PLAIN_HEADERS = {"host", "accept", "accept-encoding", "connection", "user-agent", "content-type", "content-length"}


@dataclass(frozen=True)
class Credentials:
    """What is sent to one server to authorize a request."""

    variable: str
    """The name of the environment variable that the key is read from."""
    key: str = field(repr=False)
    """It is empty if the server gets no key."""
    takes_openai_settings: bool
    """Whether the `OPENAI_*` variables are meant for this server. The client makes headers of several of them."""

    @classmethod
    def of(cls, keys: ServerKeys) -> Self:
        """Reads the key. `OPENAI_API_KEY` is by default only for OpenAI, or for the server at `OPENAI_BASE_URL`."""
        assert keys.url
        takes_openai_settings = _origin(keys.url) == _origin(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL)
        variable = keys.key_variable or _OPENAI_KEY
        if not keys.key_variable and not takes_openai_settings:
            return cls(variable, "", takes_openai_settings)

        key = os.environ.get(variable, "").strip()
        if keys.key_variable and not key:
            raise UserError(f"teacher.key_variable names {variable}, which is not set. Export the server's key in it.")
        if not key.isascii() or not key.isprintable():
            raise UserError(f"{variable} has a line break or another character that no key has. Export it again.")
        return cls(variable, key, takes_openai_settings)

    def authorize(self, request: Any) -> None:
        """Gives an HTTP request its key, just before it is sent. So the `openai` package never has the key to log."""
        request.headers.pop("authorization", None)
        if not self.takes_openai_settings:
            for name in set(request.headers.keys()) - _PLAIN_HEADERS:
                del request.headers[name]
        if self.key:
            request.headers["authorization"] = f"Bearer {self.key}"

    def redact(self, message: str) -> str:
        """Returns a server's message without the key, which some servers quote."""
        return message.replace(self.key, "***") if self.key else message

    def explain_refusal(self) -> str:
        """Returns the end of a sentence about a server that has refused these credentials."""
        if self.key:
            return f"refuses the key in {self.variable}."
        return "wants a key. Export it, and set teacher.key_variable to the variable's name."


def _origin(url: str) -> tuple[str, str | None, int | None] | None:
    """Returns a URL's scheme, host and port, or None if it is malformed."""
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname, parts.port or _DEFAULT_PORTS.get(parts.scheme)
    except ValueError:
        return None
