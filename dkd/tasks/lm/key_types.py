"""Declares the types of the recipe keys that name a function or a file, or that hold a pattern or an option."""

import json
import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from dkd.api import Name, expand_user

_PATH_STARTS = ("./", "../", "~")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_BOOLEANS = {"true": True, "false": False}


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles a key's regular expression, and raises the `ValueError` that pydantic reports for a bad one."""
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise ValueError(f"should be a regular expression ({error})") from None


def _check_pattern(pattern: str) -> str:
    compile_pattern(pattern)
    return pattern


def _resolve_function(function: str) -> str:
    """Makes a file's path absolute, so that a trial or a later command finds it from any folder."""
    location, _, name = function.rpartition(":")
    is_file = location.endswith(".py")
    is_module = all(part.isidentifier() for part in location.split("."))
    if not name.isidentifier() or not (is_file or is_module):
        raise ValueError("should be FILE.py:NAME or MODULE:NAME")
    return f"{expand_user(location).resolve()}:{name}" if is_file else function


def _resolve_file(name: str) -> str:
    """Makes a path absolute if it starts from the current folder. Any other name is later looked for in the corpus."""
    return str(expand_user(name).resolve()) if name.startswith(_PATH_STARTS) else name


def _parse_option(value: object) -> object:
    """Reads a boolean or a number from a recipe's text. A template would take the text `false` for true."""
    if not isinstance(value, str):
        return value
    if _NUMBER.fullmatch(value):
        return json.loads(value)
    return _BOOLEANS.get(value.lower(), value)


Pattern = Annotated[Name, AfterValidator(_check_pattern)]
FunctionName = Annotated[Name, AfterValidator(_resolve_function)]
FileName = Annotated[Name, AfterValidator(_resolve_file)]
OptionName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
OptionValue = Annotated[bool | int | float | str, BeforeValidator(_parse_option)]
