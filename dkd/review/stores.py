"""Finds the store that a folder belongs in, and brings folders into it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dkd.config.files import merge, parse_overrides, read_settings, validate
from dkd.config.recipe import Section, Tracking
from dkd.errors import UserError
from dkd.io.locks import is_locked
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import ANALYSIS, IDENTITY, RECIPE, RESULTS, SWEEP, RunFolder
from dkd.sweeps.record import BEST, TRIALS, Record
from dkd.sweeps.sweep import BASE_FILE
from dkd.sweeps.sync import SweepSync
from dkd.tracking.store import Store
from dkd.tracking.sync import FAILED, FINISHED, KILLED, RUNNING, MlflowSync, RunSync


class _Keys(Section):
    tracking: Tracking = Tracking()


def is_tracked(folder: Path) -> bool:
    return any(all((folder / name).exists() for name in pair) for pair in ((IDENTITY, RECIPE), (SWEEP, BASE_FILE)))


def _whole(folder: Path) -> Path:
    """A trial is tracked as a part of its sweep."""
    return folder.parent.parent if folder.parent.name == TRIALS and (folder.parent.parent / SWEEP).exists() else folder


def tracking_of(folder: Path | None, overrides: Sequence[str] = ()) -> Tracking:
    own = {}
    if folder:
        settings = read_settings(_whole(folder) / (BASE_FILE if (_whole(folder) / SWEEP).exists() else RECIPE))
        own = {key: setting for key, setting in settings.items() if key.startswith("tracking.")}
    return validate(_Keys, merge(own, parse_overrides(overrides)), "the overrides").tracking


def _found(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Give one that holds runs or sweeps.")
    for parent, children, _ in os.walk(folder.resolve()):
        children.sort()
        if is_tracked(Path(parent)):
            children[:] = [name for name in children if name == "best"]
            yield _whole(Path(parent))


def bring_in(folders: Sequence[Path], overrides: Sequence[str]) -> Store:
    """Into the store of the first that has one, or else the one in the current folder."""
    found = list(dict.fromkeys(one for folder in folders for one in _found(folder)))
    if folders and not found:
        raise UserError(f"There is no run or sweep in {', '.join(map(str, folders))}. Give the `output` folder of one.")
    tracking = next((one for folder in (*found, None) if not (one := tracking_of(folder, overrides)).is_off), None)
    if not tracking:
        raise UserError("With tracking.uri=none there is no store to open. Leave it out, or name one.")
    if not found and tracking.database and not tracking.database.exists():
        raise UserError(f"There is no store {tracking.database}. Give a run's folder, or tracking.uri=sqlite:///FILE.")
    store = Store(tracking)
    with store.refusing():
        store.client.search_experiments(max_results=1)
    with Progress("bring in", "folders", len(found)) as progress:
        for folder in found:
            own = tracking_of(folder, overrides).model_copy(update={"uri": tracking.uri})
            _send(folder, store if own == store.tracking else Store(own))
            progress.advance()
    return store


def _send(folder: Path, store: Store) -> None:
    sync: MlflowSync
    if (folder / SWEEP).exists():
        sync, end = SweepSync(store, folder), FINISHED if (folder / BEST).exists() else FAILED
    else:
        sync, end = RunSync(store, RunFolder(folder)), FINISHED
    status = end if (folder / RESULTS).exists() else RUNNING if is_locked(folder) else KILLED
    if status == RUNNING and tracking_of(folder).flat()["uri"] == store.tracking.resolved().flat()["uri"]:
        return  # Its job is writing there.
    with store.refusing():
        # A folder does not say whether its job failed or was killed, and the store may know.
        if status == RUNNING or not (sync.is_current(status) or (status == KILLED and sync.is_current(FAILED))):
            sync.catch_up(status)


def log_analysis(folder: Path, tracking: Tracking) -> None:
    store = Store(tracking)
    try:
        _send(_whole(folder), store)
        with store.refusing():
            identity = Record.of(folder).id if (folder / SWEEP).exists() else RunFolder(folder).identity().id
            store.client.log_artifacts(store.find(identity).info.run_id, str(folder / ANALYSIS), ANALYSIS)
    except UserError as error:
        log.warning(f"The report is not in MLflow. {error}")
