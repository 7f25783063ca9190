"""Finds a model that a user names on the command line, and the run that it came from."""

from dataclasses import dataclass
from pathlib import Path

from dkd.errors import UserError
from dkd.io.paths import expand_user
from dkd.runs.folder import RECIPE, RunFolder
from dkd.sdk.models import hub
from dkd.sdk.models.exports import DESCRIPTION, MODEL, Export
from dkd.sdk.models.origins import find_origin

_FILES_OF_A_MODEL = (DESCRIPTION, "config.json", "adapter_config.json")
_SUFFIXES_OF_A_MODEL = (".gguf", ".onnx", ".safetensors", ".pt")


@dataclass(frozen=True)
class NamedModel:
    """A hub model, a folder or a file that is on this machine."""

    name: str
    """Its hub name, or else its absolute path, as `StudentSpec.load_any` takes it."""
    path: Path
    """Its folder or its file."""
    label: str
    """A short name for a table's row."""
    origin: RunFolder | None = None
    """The run that trained it, if it is that run's export or was converted from that."""

    def nearest_run(self) -> RunFolder | None:
        """Returns the run that trained the model. Failing that, it returns a run whose folder the model is in."""
        if self.origin:
            return self.origin
        return next((RunFolder(folder) for folder in self.path.parents if is_run(folder)), None)


def is_run(folder: Path) -> bool:
    """Returns whether the folder has a run's recipe and export, which is all that scoring needs."""
    return (folder / RECIPE).is_file() and (folder / MODEL).is_dir()


def run_of_export(path: Path) -> Path | None:
    """Returns the run's folder if `path` is a run's own export."""
    path = path.resolve()
    return path.parent if path.name == MODEL and is_run(path.parent) else None


def looks_like_a_model(path: Path) -> bool:
    """Tells a model's folder or file from one that has predictions."""
    if path.is_dir():
        return any(file.name in _FILES_OF_A_MODEL or file.suffix in _SUFFIXES_OF_A_MODEL for file in path.iterdir())
    return path.suffix in _SUFFIXES_OF_A_MODEL


def find_model(name: str, *, may_download: bool = False) -> NamedModel:
    """Returns the model that a path or a hub name stands for. The hub is contacted only with `may_download`."""
    path = expand_user(name)
    if not path.exists():
        return NamedModel(name, _locate_hub_model(name, may_download=may_download), label=name)

    path = Export.find(path).resolve()
    run = run_of_export(path)
    if run:
        return NamedModel(str(path), path, run.name, RunFolder(run))

    # Only a conversion can have a note of its origin, and looking for one reads all of the model's files.
    export = find_origin(path) if path.is_file() or Export.exists_in(path) else None
    run = run_of_export(export) if export else None
    return NamedModel(str(path), path, path.name, RunFolder(run) if run else None)


def _locate_hub_model(name: str, *, may_download: bool) -> Path:
    """Returns a hub model's folder on this machine. A name that can only be a mistyped path is refused as one."""
    parts = Path(name).parts
    if hub.is_folder(name) or len(parts) > 2:
        raise UserError(f"{name} does not exist. Check the path.")

    model = hub.Model(name, needs_tokenizer=False)
    try:
        return model.locate()
    except hub.NotDownloaded:
        # `runs/typo` has the form of a hub name, but its first part is a folder here.
        if Path(parts[0]).is_dir():
            raise UserError(f"{name} does not exist. Check the path.") from None
        if not may_download:
            raise UserError(
                f"{name} does not exist as a path, and is no hub model that is downloaded whole. "
                "Check the name, or add --fetch to download it."
            ) from None

    hub.Model(name).fetch()
    return model.locate()
