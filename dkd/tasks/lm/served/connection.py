"""Sends single requests to a server with the `openai` client, and says of each failure whether waiting may mend it."""

import ipaddress
import json
import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from dkd.api import Failure, UserError, first_line
from dkd.tasks.lm.served.credentials import Credentials
from dkd.tasks.lm.served.keys import ServerKeys

_CONNECT_SECONDS = 5
_MAX_QUOTED_CHARACTERS = 300
_WITHHELD_PHRASES = ('"content_filter"', "Failed to parse input at pos")
"""A hosted server's filter gives the first. llama.cpp gives the second for a reply that is not valid UTF-8."""


class TransientError(Failure):
    """A request failed, and may succeed later."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        """The seconds that the server asked to wait."""


class Unreachable(TransientError):
    """The server is down, or went down during the request."""


class Busy(TransientError):
    """The server is loading its model or overloaded, or a proxy in front of it cannot reach it."""


class RateLimited(TransientError):
    """The server wants fewer requests."""


class RequestFailed(TransientError):
    """The server took this request and failed at it, which may be due to the request itself."""


class Refused(UserError):
    """The server has refused a request, and would do so again."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Withheld(Refused):
    """The server has no reply to give for this one prompt, which says nothing about any other."""


class Connection:
    """Talks to the server at `teacher.url`, and to no other. Any number of threads may use it."""

    def __init__(self, keys: ServerKeys) -> None:
        import openai  # It is slow to import.

        assert keys.url
        self.title = f"The server at {keys.url}"
        self._root_url = keys.url.removesuffix("/v1")
        self.credentials = Credentials.of(keys)
        http_client = openai.DefaultHttpxClient(
            follow_redirects=False,  # The prompts would go to an address that the recipe does not name.
            trust_env=not _is_loopback(keys.url),  # A proxy could not reach this machine, and would see the key.
            event_hooks={"request": [self.credentials.authorize]},
        )
        self._client = openai.OpenAI(base_url=keys.url, api_key="unused", max_retries=0, http_client=http_client)

    def close(self) -> None:
        self._client.close()

    def list_models(self, seconds: float) -> Any:
        return self._send("/models", None, seconds)

    def complete_chat(self, body: dict[str, Any], seconds: float) -> Any:
        return self._send("/chat/completions", body, seconds)

    def tokenize(self, body: dict[str, Any], seconds: float) -> Any:
        """Calls `/tokenize`, which stands beside `/v1` on the servers that have it."""
        return self._send(f"{self._root_url}/tokenize", body, seconds)

    def read_properties(self, seconds: float) -> Any:
        """Calls llama.cpp's `/props`, which stands beside `/v1` too."""
        return self._send(f"{self._root_url}/props", None, seconds)

    def _send(self, path: str, body: dict[str, Any] | None, seconds: float) -> Any:
        """Returns the JSON that the server answers with, if it does so within so many seconds.

        The client's own types for responses would neither check them nor know the fields that these servers add.
        """
        import openai

        options: openai.RequestOptions = {"timeout": openai.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))}
        try:
            if body is None:
                content = self._client.get(path, cast_to=bytes, options=options)
            else:
                content = self._client.post(path, body=body, cast_to=bytes, options=options)
        except openai.APIConnectionError as error:
            cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
            if type(cause).__name__ == "ReadTimeout":
                raise RequestFailed(f"{self.title} gave no answer in {seconds:g} seconds.") from None
            raise Unreachable(f"{self.title} cannot be reached ({self._quote(first_line(cause))}).") from None
        except openai.APIStatusError as error:
            raise self._explain(error.response) from None

        try:
            # A reply that was cut inside a character may have bytes that are no UTF-8.
            return json.loads(content.decode(errors="replace"))
        except ValueError:
            raise Refused(
                f"{self.title} does not answer in JSON. Check teacher.url, which usually ends in /v1."
            ) from None

    def _explain(self, response: Any) -> Failure:
        """Returns the failure that an HTTP response with an error stands for."""
        status = response.status_code
        if status == HTTPStatus.UNAUTHORIZED:
            return Refused(f"{self.title} {self.credentials.explain_refusal()}", status)
        if response.is_redirect:
            return Refused(f"{self.title} redirects to another address. Set teacher.url to that one.", status)

        message = f"{self.title} answers {status} ({self._quote(_error_text(response.text))})."
        if any(phrase in response.text for phrase in _WITHHELD_PHRASES):
            return Withheld(message, status)

        retry_after = parse_retry_after(response.headers.get("retry-after", ""))
        if status == HTTPStatus.TOO_MANY_REQUESTS and "insufficient_quota" not in response.text:
            return RateLimited(message, retry_after)
        if status in (HTTPStatus.INTERNAL_SERVER_ERROR, HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.GATEWAY_TIMEOUT):
            return RequestFailed(message, retry_after)
        if response.is_server_error and status != HTTPStatus.NOT_IMPLEMENTED:
            return Busy(message, retry_after)
        return Refused(message, status)

    def _quote(self, text: str) -> str:
        """Returns a server's words as a short line that is safe to print."""
        printable = "".join(character if character.isprintable() else " " for character in text)
        return self.credentials.redact(printable).strip()[:_MAX_QUOTED_CHARACTERS]


def parse_retry_after(header: str) -> float:
    """Returns the seconds that a `Retry-After` header asks for, as a number or a date. Anything else gives 0."""
    seconds = 0.0
    try:
        seconds = float(header)
    except ValueError:
        with suppress(ValueError, OverflowError):
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
    return max(0.0, seconds) if math.isfinite(seconds) else 0.0


def _error_text(body: str) -> str:
    """Returns the message in an error's body, or all of the body if it has no known form."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        content = json.loads(body)
        return str(content.get("error", content)["message"])
    return body


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
