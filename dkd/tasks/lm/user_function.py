"""Loads and calls the function that a recipe names, to score a reply or to check one."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from dkd.api import Source, UserError, digest, source_of_file

_CHARACTERS_SHOWN = 80


class UserFunction:
    """A function that grades one reply. `name` is `FILE.py:NAME` or `MODULE:NAME`, which is loaded when first used.

    `key` is the recipe key that names it.
    """

    def __init__(self, name: str, key: str = "score.function") -> None:
        self.name = name
        self.key = key
        self._function: Callable[..., Any] | None = None

    def load(self) -> Callable[..., Any]:
        """Returns the function, and refuses one that is missing or whose module fails."""
        if self._function:
            return self._function

        location, _, function_name = self.name.rpartition(":")
        try:
            module = _import_file(Path(location)) if location.endswith(".py") else importlib.import_module(location)
        except Exception as error:  # The user's code may raise anything.
            raise UserError(
                f"{self.key}: could not load {location} ({type(error).__name__}: {error}). Correct it."
            ) from None

        function = getattr(module, function_name, None)
        if not callable(function):
            raise UserError(f"{self.key}: {location} has no function {function_name}. Check its name.")
        self._function = function
        return function

    def __call__(self, prompt: str, reply: str, reference: str) -> float:
        """Returns the function's grade, and refuses anything but a number from 0 to 1."""
        grade = self._call(prompt=prompt, reply=reply, reference=reference)
        if not isinstance(grade, Real | np.bool_) or not 0 <= float(grade) <= 1:
            raise UserError(f"{self.name} gave {grade!r} for the reply {_show(reply)}. It must give 0 to 1, or a bool.")
        return float(grade)

    def accepts(self, prompt: str, reply: str) -> bool:
        """Returns the verdict of a function that checks a reply, and refuses anything but true or false."""
        verdict = self._call(prompt=prompt, reply=reply)
        if not isinstance(verdict, Real | np.bool_) or verdict not in (0, 1):
            raise UserError(f"{self.name} gave {verdict!r} for the reply {_show(reply)}. It must give True or False.")
        return bool(verdict)

    def source(self, *, required: bool) -> Source:
        """Returns a digest of the function's file. What that file imports is not covered."""
        location = self.name.rpartition(":")[0]
        try:
            if location.endswith(".py") and Path(location).is_file():
                return source_of_file(Path(location))
            self.load()
        except UserError:
            if required:
                raise
            return Source.absent()

        module_file = getattr(sys.modules[location], "__file__", None)
        return source_of_file(Path(module_file)) if module_file else Source(digest([location]))

    def _call(self, **arguments: str) -> Any:
        function = self.load()
        try:
            return function(**arguments)
        except Exception as error:  # The user's code may raise anything.
            *first_names, last_name = (f"`{name}`" for name in arguments)
            raise UserError(
                f"{self.name} failed on the reply {_show(arguments['reply'])} ({type(error).__name__}: {error}). It "
                f"must take {', '.join(first_names)} and {last_name}, and grade any reply, however wrong."
            ) from None


def _show(reply: str) -> str:
    return repr(reply[:_CHARACTERS_SHOWN])


def _import_file(path: Path) -> ModuleType:
    """Runs a Python file as a module, under a name that no other module has."""
    spec = importlib.util.spec_from_file_location(f"dkd_score_{digest([str(path)])[:12]}", path)
    assert spec and spec.loader  # Any path that ends in .py has both.
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # A dataclass looks up its own module.
    spec.loader.exec_module(module)
    return module
