"""Prepares URLs for files and messages, with only the parts that are known to hold no secret.

This does not use `urllib.parse` to split them. That ends a password at its first `/`, `?` or `#`, and would leave the
rest of it in the path.
"""

import re
from urllib.parse import quote, quote_plus, unquote

_WEB_SCHEMES = ("http", "https")
_CHAIN_SEPARATOR = re.compile(r"::(?=[A-Za-z][\w+.-]*://)")
_HOST_AND_PATH = re.compile(r"(?:[\w.-]*|\[[\w:]+\])(?::\d+)?(?:/.*)?")
_HOST_AND_PORT = re.compile(r"(?:localhost|[\w-]+(?:\.[\w-]+)+|\[[\w:]+\]):\d+")
_LOGIN_OR_QUERY = re.compile(r"^[^:]*:.*@|\?\w+=.*", re.DOTALL)
_SAFE_PARAMETER = re.compile(r"(?:host|port|driver|charset|sslmode|sslrootcert|connect_timeout)=[\w./+-]*")
_WORD = re.compile(r"[^\W_]+")


def without_secrets(url: str) -> str:
    """Returns only a URL's scheme, host, port and path, and a few well-known parameters. It may be an fsspec chain."""
    links = _CHAIN_SEPARATOR.split(url)
    return "::".join(_link_without_secrets(link) for link in links)


def _link_without_secrets(url: str) -> str:
    """Returns one URL of an fsspec chain without its login, and without any parameter that may be a secret."""
    scheme, separator, after_scheme = url.partition("://")
    if not separator:  # Someone left out the scheme, or a slash.
        return _LOGIN_OR_QUERY.sub("", url)
    if scheme in ("sqlite", "file"):
        return url

    after_login = after_scheme[_login_length(scheme, after_scheme) :]
    address, _, query = after_login.partition("?")
    address = re.split(r"[;#]\w+=", address)[0]  # Drop any parameters that follow a ; or a #.

    safe_parameters = [parameter for parameter in query.split("&") if _SAFE_PARAMETER.fullmatch(parameter)]
    if safe_parameters:
        return f"{scheme}://{address}?{'&'.join(safe_parameters)}"
    return f"{scheme}://{address}"


def _login_length(scheme: str, after_scheme: str) -> int:
    """Returns the length of `user:password@`. An @ may also stand in the password, in the path or in a parameter."""
    # A ? may be part of the password. It begins a query only after a host, and with a parameter behind it.
    before_query, _, query = after_scheme.partition("?")
    has_parameter = "=" in query.partition("@")[0]
    follows_host = _HOST_AND_PATH.fullmatch(before_query.rpartition("@")[2])
    address = before_query if has_parameter and follows_host else after_scheme

    login, at_sign, _ = address.rpartition("@")

    # A / may be part of the password too. It begins a path if what stands before it is a host and no login.
    before_slash, slash, _ = login.partition("/")
    is_web_server = scheme in _WEB_SCHEMES and _HOST_AND_PORT.fullmatch(before_slash)
    is_host = "@" not in before_slash and (":" not in before_slash or is_web_server)
    if slash and is_host:
        return 0

    # In Azure's `container@account`, what stands before the @ is no login.
    is_azure_container = scheme in ("abfs", "abfss") and ":" not in login
    if is_azure_container:
        return 0
    return len(login) + len(at_sign)


def redact(message: str, url: str) -> str:
    """Returns a library's message about a URL without the URL's secrets.

    A library may quote any piece of a secret, escaped or not, so each word that only the secrets have is masked.
    """
    public_url = without_secrets(url)
    if public_url == url:
        return message
    message = message.replace(url, public_url)

    url_without_names = re.sub(r"(?<=[?&])\w+=", "", url)  # The names of parameters are no secret.
    spellings = [
        url_without_names,
        unquote(url_without_names),
        quote(url_without_names, safe=":/@?&"),
        quote_plus(url_without_names, safe=":/@?&"),
    ]
    secret_words = set(_WORD.findall(" ".join(spellings))) - set(_WORD.findall(public_url))
    for word in sorted(secret_words, key=len, reverse=True):
        # This matches the word only where no letter or digit stands beside it.
        whole_word = rf"(?<![^\W_]){re.escape(word)}(?![^\W_])"
        message = re.sub(whole_word, "***", message, flags=re.IGNORECASE)
    return message


def join_url(url: str, name: str) -> str:
    """Returns the URL of a file in the folder at `url`. A signed web address keeps its query at the end."""
    if not url.startswith(("http://", "https://")):
        return f"{url.rstrip('/')}/{name}"
    folder, question_mark, query = url.partition("?")
    return f"{folder.rstrip('/')}/{name}{question_mark}{query}"
