"""Remembers which export a converted model was made from, so that `dkd evaluate` can find the run's data.

The note is in the user's cache folder, since a converted model is passed on and must not hold a machine's paths. It is
filed under the model's content, so the model may be renamed or moved.
"""

from contextlib import suppress
from pathlib import Path

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.storage import JsonDocument

_CARD = "README.md"


class _Origin(JsonDocument):
    export: Path
    digest: str
    """The export's digest when it was converted. A run that trains again replaces its export."""


def digest_of_files(model: Path) -> str:
    """Returns a digest of a model's file, or of the files in its folder but for the card and the hidden ones."""
    if model.is_file():
        return digests.cached_file_digest(model)

    file_digests = []
    for path in sorted(model.rglob("*")):
        name = path.relative_to(model)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if path.is_file() and not is_hidden and path.name != _CARD:
            file_digests.append([name.as_posix(), digests.cached_file_digest(path)])
    return digests.of_values(file_digests)


def note_origin(converted: Path, export: Path) -> None:
    """Notes that the file or folder `converted` was made from the folder `export`."""
    with suppress(OSError):  # Without the note, the user only has to name the run.
        _Origin(export=export.resolve(), digest=_digest_of_weights(export)).write(_note_path(converted))


def find_origin(converted: Path) -> Path | None:
    """Returns the export that a model was converted from on this machine, if that export is still as it was."""
    with suppress(OSError, UserError):
        origin = _Origin.read(_note_path(converted))
        if _digest_of_weights(origin.export) == origin.digest:
            return origin.export
    return None


def _digest_of_weights(export: Path) -> str:
    """Returns a digest of an export's safetensors files. Users add other things to its folder, such as conversions."""
    return digests.of_values(digests.cached_file_digest(path) for path in sorted(export.glob("*.safetensors")))


def _note_path(converted: Path) -> Path:
    return digests.user_cache_folder() / "origins" / digest_of_files(converted)
