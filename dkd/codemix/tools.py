"""The libraries of the `languages` extra."""

from importlib.util import find_spec

from dkd.errors import UserError

TO_TRANSLATE = ("sentencepiece",)
TO_MIX = ("eflomal", "rapidfuzz", "rjieba", "spacy", "conda_package_streaming")


def require(modules: tuple[str, ...]) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise UserError(
            f"This needs {', '.join(missing)}, of dkd's language tools. "
            "Install dkd again with its `languages` extra; in a checkout: pip install -e '.[languages]'"
        )
