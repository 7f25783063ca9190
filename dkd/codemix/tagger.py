"""Finds and downloads spaCy's English model. Training imports this module, so it does not import spaCy."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub.constants import HF_ASSETS_CACHE

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.download import DownloadError, RemoteFile
from dkd.io.locks import locked
from dkd.io.paths import expand_user
from dkd.io.storage import atomic_write
from dkd.reporting.progress import log
from dkd.sdk.models.hub import NotDownloaded

DEFAULT_MODEL = "en_core_web_sm"
"""The only model that dkd downloads by itself."""
PACKAGE = RemoteFile(
    "https://conda.anaconda.org/conda-forge/noarch/spacy-model-en_core_web_sm-3.8.0-pyhd8ed1ab_0.conda",
    "sha256:27649bd0e680285e186c71d8e3e7ac393a6ead2b857b5fb45e391579280e4121",
)
DOWNLOAD_FOLDER = Path(HF_ASSETS_CACHE, "dkd", DEFAULT_MODEL)
"""The model is kept in the Hugging Face cache, so that any job that sees the other models sees this one."""


def locate(name: str) -> Path:
    """Returns the folder that `spacy.load` takes, for an installed package, a downloaded model or a path."""
    package = find_spec(name) if name.isidentifier() else None
    named_folder = Path(package.origin).parent if package and package.origin else expand_user(name)
    candidates = [named_folder]
    if name == DEFAULT_MODEL:
        candidates.append(DOWNLOAD_FOLDER)

    for folder in candidates:
        # A package has the model in a subfolder, which is named after its version.
        configs = [*folder.glob("config.cfg"), *folder.glob("*/config.cfg")]
        if configs:
            return configs[0].parent

    remedy = "Run `dkd fetch RECIPE` while online, or" if name == DEFAULT_MODEL else "Give its folder, or"
    raise NotDownloaded(f"spaCy's model {name} is not here. {remedy} run: python -m spacy download {name}")


def digest(name: str) -> str:
    """Returns a digest of the content of all the model's files."""
    paths = sorted(locate(name).rglob("*"))
    return digests.of_values(digests.cached_file_digest(path) for path in paths if path.is_file())


def fetch(name: str) -> None:
    """Downloads the default model if it is missing. Any other model that is missing is refused."""
    try:
        locate(name)
    except NotDownloaded:
        if name != DEFAULT_MODEL:
            raise
        with locked(DOWNLOAD_FOLDER.parent, wait=True):
            # Another job may have downloaded the model while this one waited for the lock.
            if not DOWNLOAD_FOLDER.exists():
                _download_default_model()


def _download_default_model() -> None:
    from conda_package_streaming.extract import extract  # Training looks for the model, and needs no language tools.

    log.info(f"Downloading spaCy's {DEFAULT_MODEL} (13 MB)")
    with TemporaryDirectory(dir=DOWNLOAD_FOLDER.parent) as scratch:
        try:
            package = PACKAGE.download(Path(scratch))
        except DownloadError as error:
            raise UserError(f"{error} Check the network, or run: python -m spacy download {DEFAULT_MODEL}") from None
        extract(package, dest_dir=scratch)
        with atomic_write(DOWNLOAD_FOLDER) as folder:
            Path(scratch, "site-packages", DEFAULT_MODEL).rename(folder)
