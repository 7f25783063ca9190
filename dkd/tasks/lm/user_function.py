"""Loads and calls the function that `score.function` names."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from dkd.api import UserError, digest

_CHARACTERS_SHOWN = 80


class UserFunction:
    """A function that grades one reply. `name` is `FILE.py:NAME` or `MODULE:NAME`, which is loaded when first used."""

    def __init__(self, name: str) -> None:
        self.name = name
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
                f"score.function: could not load {location} ({type(error).__name__}: {error}). Correct it."
            ) from None

        function = getattr(module, function_name, None)
        if not callable(function):
            raise UserError(f"score.function: {location} has no function {function_name}. Check its name.")
        self._function = function
        return function

    def __call__(self, prompt: str, reply: str, reference: str) -> float:
        """Returns the function's grade, and refuses anything but a number from 0 to 1."""
        function = self.load()
        shown_reply = repr(reply[:_CHARACTERS_SHOWN])
        try:
            grade = function(prompt=prompt, reply=reply, reference=reference)
        except Exception as error:  # The user's code may raise anything.
            raise UserError(
                f"{self.name} failed on the reply {shown_reply} ({type(error).__name__}: {error}). It must take "
                "`prompt`, `reply` and `reference`, and grade any reply, however wrong."
            ) from None

        if not isinstance(grade, Real | np.bool_) or not 0 <= float(grade) <= 1:
            raise UserError(f"{self.name} gave {grade!r} for the reply {shown_reply}. It must give 0 to 1, or a bool.")
        return float(grade)


def _import_file(path: Path) -> ModuleType:
    """Runs a Python file as a module, under a name that no other module has."""
    spec = importlib.util.spec_from_file_location(f"dkd_score_{digest([str(path)])[:12]}", path)
    assert spec and spec.loader  # Any path that ends in .py has both.
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # A dataclass looks up its own module.
    spec.loader.exec_module(module)
    return module
