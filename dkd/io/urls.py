"""URLs as dkd writes them into files and messages: with only the parts that are known to hold no secret.

`urllib.parse` ends a password at its first `/`, `?` or `#`, and would leave the rest of it in the path.
"""

import re
from urllib.parse import quote, quote_plus, unquote

_SCHEME = r"[A-Za-z][\w+.-]*://"
_WEB = ("http", "https")
_HOST_AND_PATH = re.compile(r"(?:[\w.-]*|\[[\w:]+\])(?::\d+)?(?:/.*)?")
_SERVER = re.compile(r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\w:]+\]):\d+")
_SAFE_PARAMETER = re.compile(r"(?:host|port|driver|charset|sslmode|sslrootcert|connect_timeout)=[\w./+-]*")


def without_secrets(url: str) -> str:
    """The scheme, host, port and path, and a few well-known parameters. fsspec's chains of URLs work too."""
    return "::".join(map(_without_secrets, re.split(f"::(?={_SCHEME})", url)))


def _without_secrets(url: str) -> str:
    scheme, mark, rest = url.partition("://")
    if not mark:  # Someone left out the scheme, or a slash.
        return re.sub(r"^[^:]*:.*@|\?\w+=.*", "", url, flags=re.DOTALL)
    if scheme in ("sqlite", "file"):
        return url
    place, _, query = rest[_login_length(scheme, rest) :].partition("?")
    place = re.split(r"[;#]\w+=", place)[0]
    safe = "&".join(filter(_SAFE_PARAMETER.fullmatch, query.split("&")))
    return f"{scheme}://{place}?{safe}" if safe else f"{scheme}://{place}"


def _login_length(scheme: str, rest: str) -> int:
    """The length of `user:password@`. An @ may also stand in the password, in the path or in a parameter."""
    before_query, _, query = rest.partition("?")
    has_query = "=" in query.partition("@")[0] and _HOST_AND_PATH.fullmatch(before_query.rpartition("@")[2])
    login, at, _ = (before_query if has_query else rest).rpartition("@")
    first, slash, _ = login.partition("/")
    is_in_path = slash and "@" not in first and (":" not in first or (scheme in _WEB and _SERVER.fullmatch(first)))
    is_azure_container = scheme in ("abfs", "abfss") and ":" not in login
    return 0 if is_in_path or is_azure_container else len(login + at)


def redact(message: str, url: str) -> str:
    """A library's message about this URL, without its secrets. A library may quote any piece of one."""
    public = without_secrets(url)
    if public == url:
        return message
    message, words = message.replace(url, public), re.compile(r"[^\W_]+")
    values = re.sub(r"(?<=[?&])\w+=", "", url)
    spellings = " ".join([values, unquote(values), quote(values, safe=":/@?&"), quote_plus(values, safe=":/@?&")])
    for secret in sorted(set(words.findall(spellings)) - set(words.findall(public)), key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "***", message, flags=re.IGNORECASE)
    return message


def joined(url: str, name: str) -> str:
    """The URL of a file in a folder. A signed web address keeps its query at the end."""
    folder, mark, query = url.partition("?") if url.startswith(("http://", "https://")) else (url, "", "")
    return f"{folder.rstrip('/')}/{name}{mark}{query}"
