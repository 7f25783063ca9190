"""Checks for the libraries of the `languages` extra, without importing them."""

from importlib.util import find_spec

from dkd.errors import UserError

TRANSLATION_LIBRARIES = ("sentencepiece",)
MIXING_LIBRARIES = ("eflomal", "rapidfuzz", "rjieba", "spacy", "conda_package_streaming")


def require(modules: tuple[str, ...]) -> None:
    """Refuses to go on unless all of these modules are installed, and says how to install them."""
    missing_modules = [name for name in modules if find_spec(name) is None]
    if missing_modules:
        raise UserError(
            f"This needs {', '.join(missing_modules)}, of dkd's language tools. "
            "Install dkd again with its `languages` extra; in a checkout: pip install -e '.[languages]'"
        )
