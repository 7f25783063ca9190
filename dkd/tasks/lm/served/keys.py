"""Declares the recipe keys of a teacher that runs on a server."""

import re
from urllib.parse import urlsplit

from pydantic import field_validator

from dkd.api import Count, Name, Positive, Section, UserError

_VARIABLE_NAME = re.compile(r"([A-Z][A-Z0-9_]*_)?API_KEY")
"""A recipe can name no other variable, so that a stranger's cannot send a hub's token or a cloud's secret anywhere."""


class ServerKeys(Section):
    """Holds the keys `teacher.*` that say how to reach a server. None of them shapes a reply."""

    url: Name | None = None
    """An OpenAI-compatible [server](../guides/served-teachers.md) that runs `teacher.model`, as `http://HOST:PORT/v1`."""
    key_variable: Name | None = None
    """The environment variable with the server's key. Unset: `OPENAI_API_KEY`, if it is meant for this server."""
    concurrency: Count = 16
    """The most requests that are open at the server at a time, over all ranks."""
    patience: Positive = 600
    """The seconds to wait for a reply, and for a server that is down or limits its rate, before the job gives up."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        """Refuses an address that could hold a key, since a run stores its recipe."""
        if url is None:
            return None
        if any(character in url for character in "@?#"):
            # The message for a `ValueError` would quote the value.
            raise UserError("teacher.url can have no password or query. Export the key, and set teacher.key_variable.")
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or not url.isprintable() or " " in url:
            raise ValueError("should be an address such as http://localhost:8000/v1")

        base_url = url.rstrip("/").removesuffix("/chat/completions")
        return base_url if urlsplit(base_url).path else f"{base_url}/v1"

    @field_validator("key_variable")
    @classmethod
    def _check_key_variable(cls, name: str | None) -> str | None:
        if name is not None and not _VARIABLE_NAME.fullmatch(name):
            # The message for a `ValueError` would quote the value, which may be a key.
            raise UserError(
                "teacher.key_variable should name a variable that ends in _API_KEY, and not be the key itself."
            )
        return name


SERVER_KEYS = frozenset(f"teacher.{name}" for name in ServerKeys.model_fields)
"""A run may resume with other values of these. Its cache's fingerprint has what the server served."""
