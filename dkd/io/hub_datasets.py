"""Downloads a data set from the Hugging Face Hub at one commit, and finds it again without the network.

The files go into Hugging Face's cache, as models do. Beside them dkd notes two things: the commit that a branch or a
tag meant when it was first fetched, and the names of all files at that commit. The names tell a split that the data
set lacks from one that was not downloaded, or only in part.
"""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote

from dkd.errors import UserError, first_line
from dkd.io.download import DownloadError
from dkd.io.listing import KnownListing
from dkd.io.storage import write_text_atomically
from dkd.reporting.progress import format_count, log

_COMMIT = re.compile(r"[0-9a-f]{40}")
_DOWNLOAD_THREADS = 8


@dataclass(frozen=True)
class HubDataset:
    """A data set's repository. Only `pin` and `download` use the network."""

    name: str
    revision: str | None = None
    """A commit, a branch or a tag. None means `main`."""

    @property
    def _folder(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, f"datasets--{self.name.replace('/', '--')}").absolute()

    @property
    def _pin_file(self) -> Path:
        return self._folder / "dkd" / f"{quote(self.revision or 'main', safe='')}.commit"

    def _names_file(self, commit: str) -> Path:
        return self._folder / "dkd" / f"{commit}.files"

    def commit(self) -> str | None:
        """Returns the commit that the revision is pinned to, or None if it is a branch that was never fetched."""
        if self.revision and _COMMIT.fullmatch(self.revision):
            return self.revision
        try:
            commit = self._pin_file.read_text(encoding="ascii", errors="replace").strip()
        except OSError:
            return None
        return commit if _COMMIT.fullmatch(commit) else None

    def listing(self, *, downloads: bool = False) -> "HubListing | None":
        """Returns the repository's files at the pinned commit, or None if that was never fetched on this machine."""
        commit = self.commit()
        if commit is None or not self._names_file(commit).is_file():
            return None
        return _read_listing(self, self._names_file(commit), self._folder / "snapshots" / commit, downloads)

    def pin(self) -> None:
        """Asks the Hub, once, which commit the revision is and which files that has."""
        if self.listing():
            return

        from huggingface_hub import HfApi, RepoFile

        api = HfApi()
        with self._explain_errors():
            commit = self.commit() or api.dataset_info(self.name, revision=self.revision, expand=["sha"]).sha or ""
            if not _COMMIT.fullmatch(commit):
                raise ValueError("the server named no commit")
            entries = api.list_repo_tree(self.name, repo_type="dataset", revision=commit, recursive=True)
            names = [entry.path for entry in entries if isinstance(entry, RepoFile)]

        # The pin comes last, so that a pinned revision always has its names.
        write_text_atomically(self._names_file(commit), "\n".join(names))
        if commit != self.revision:
            write_text_atomically(self._pin_file, commit)

    def download(self, paths: Iterable[Path]) -> None:
        """Downloads those of the listing's files that this machine lacks."""
        from huggingface_hub import hf_hub_download

        commit = self.commit()
        snapshot = self._folder / "snapshots" / str(commit)
        names = [path.relative_to(snapshot).as_posix() for path in dict.fromkeys(paths) if not path.is_file()]
        if len(names) > 1:
            log.info(f"Downloading {format_count(len(names), 'files')} of the data set {self.name}.")

        def download_file(name: str) -> None:
            hf_hub_download(self.name, name, repo_type="dataset", revision=commit)

        with self._explain_errors(), ThreadPoolExecutor(_DOWNLOAD_THREADS) as pool:
            list(pool.map(download_file, names))  # After a failure, `map` cancels the files that have not begun.

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError:
            raise DownloadError(
                f"The data set {self.name} is gated. Accept its terms on the Hub, and run `hf auth login`."
            ) from None
        except errors.RepositoryNotFoundError:
            raise DownloadError(
                f"The Hub has no data set {self.name}. Check data.hub. If it is private, run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise DownloadError(
                f"The data set {self.name} has no revision {self.revision or 'main'}. Check data.revision."
            ) from None
        except Exception as error:  # Each major release of huggingface_hub raises another HTTP library's errors.
            raise DownloadError(
                f"Could not download the data set {self.name} ({first_line(error)}). Run `dkd fetch RECIPE` again "
                "where the Hub can be reached, or set data.root to a copy in place of data.hub."
            ) from None


class NotFetched(UserError):
    """A file of a Hub data set is needed, and is not on this machine."""

    def __init__(self, dataset: HubDataset, what: str = "") -> None:
        subject = f"{what} of the data set" if what else "The data set"
        super().__init__(f"{subject} {dataset.name} is not downloaded. Run `dkd fetch RECIPE` with the same overrides.")


class HubListing(KnownListing):
    """The files of a data set at one commit. With `downloads`, it gets a file that is asked for."""

    def __init__(self, dataset: HubDataset, root: Path, names: Iterable[str], *, downloads: bool) -> None:
        super().__init__(root, names)
        self._dataset = dataset
        self._downloads = downloads

    def readable(self, path: Path) -> Path:
        if path.is_file():
            return path
        if not self._downloads:
            raise NotFetched(self._dataset, str(path.relative_to(self.root)))
        self._dataset.download([path])
        return path


@lru_cache(maxsize=4)
def _read_listing(dataset: HubDataset, names_file: Path, snapshot: Path, downloads: bool) -> HubListing:
    """Reads the names of a commit's files, which never change."""
    names = names_file.read_text(encoding="utf-8").split("\n")
    return HubListing(dataset, snapshot, names, downloads=downloads)
