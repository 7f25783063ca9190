"""Finds and fetches spaCy's English model."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub.constants import HF_ASSETS_CACHE

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.download import DownloadError, Remote, download
from dkd.io.locks import locked
from dkd.io.paths import expanded
from dkd.io.storage import atomic
from dkd.reporting.progress import log
from dkd.sdk.models.hub import NotDownloaded

USUAL = "en_core_web_sm"
PACKAGE = Remote(
    "https://conda.anaconda.org/conda-forge/noarch/spacy-model-en_core_web_sm-3.8.0-pyhd8ed1ab_0.conda",
    "sha256:27649bd0e680285e186c71d8e3e7ac393a6ead2b857b5fb45e391579280e4121",
)
FETCHED = Path(HF_ASSETS_CACHE, "dkd", USUAL)
"""Beside the other models, so that a job that sees those sees this."""


def locate(name: str) -> Path:
    """The folder of an installed model, of a fetched one, or the one that `name` is."""
    installed = find_spec(name) if name.isidentifier() else None
    folder = Path(installed.origin).parent if installed and installed.origin else expanded(name)
    for place in [folder, FETCHED] if name == USUAL else [folder]:
        if config := next((path for where in ("", "*/") for path in place.glob(f"{where}config.cfg")), None):
            return config.parent
    remedy = "Run `dkd fetch RECIPE` while online, or" if name == USUAL else "Give its folder, or"
    raise NotDownloaded(f"spaCy's model {name} is not here. {remedy} run: python -m spacy download {name}")


def digest(name: str) -> str:
    return digests.of_values(digests.remembered(path) for path in sorted(locate(name).rglob("*")) if path.is_file())


def fetch(name: str) -> None:
    try:
        locate(name)
    except NotDownloaded:
        if name != USUAL:
            raise
        with locked(FETCHED.parent, wait=True):
            if not FETCHED.exists():
                _download()


def _download() -> None:
    from conda_package_streaming.extract import extract  # Training looks for the model, and needs no language tools.

    log.info(f"Downloading spaCy's {USUAL} (13 MB)")
    with TemporaryDirectory(dir=FETCHED.parent) as scratch:
        try:
            package = download(PACKAGE, Path(scratch))
        except DownloadError as error:
            raise UserError(f"{error} Check the network, or run: python -m spacy download {USUAL}") from None
        extract(package, dest_dir=scratch)
        with atomic(FETCHED) as folder:
            Path(scratch, "site-packages", USUAL).rename(folder)
