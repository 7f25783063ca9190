"""Finds the MLflow store that a run's or a sweep's folder belongs in, and copies folders into it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dkd.config.files import Settings, merge, parse_overrides, read_settings, validate
from dkd.config.recipe import Section, Tracking
from dkd.errors import UserError
from dkd.io.locks import is_locked
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import ANALYSIS, IDENTITY_FILE, RECIPE, RESULTS, SWEEP, RunFolder
from dkd.sweeps.record import BEST, TRIALS, SweepRecord
from dkd.sweeps.sweep import BASE_FILE
from dkd.sweeps.sync import SweepSync
from dkd.tracking.store import Store
from dkd.tracking.sync import FAILED, FINISHED, KILLED, RUNNING, MlflowSync, RunSync


class _TrackingOnly(Section):
    """A recipe with only its `tracking` section, which can be read without the recipe's task being installed."""

    tracking: Tracking = Tracking()


def is_run_or_sweep(folder: Path) -> bool:
    """Returns whether a folder has the files that MLflow's copy of a run or a sweep is made from."""
    is_run = (folder / IDENTITY_FILE).exists() and (folder / RECIPE).exists()
    return is_run or ((folder / SWEEP).exists() and (folder / BASE_FILE).exists())


def read_tracking(folder: Path | None, overrides: Sequence[str] = ()) -> Tracking:
    """Returns the tracking settings of a run or a sweep, or the defaults if no folder is given, with overrides."""
    folder_settings: Settings = {}
    if folder:
        folder = _tracked_folder(folder)
        recipe_path = folder / (BASE_FILE if (folder / SWEEP).exists() else RECIPE)
        settings = read_settings(recipe_path)
        folder_settings = {key: entry for key, entry in settings.items() if key.startswith("tracking.")}
    return validate(_TrackingOnly, merge(folder_settings, parse_overrides(overrides)), "the overrides").tracking


def import_folders(roots: Sequence[Path], overrides: Sequence[str]) -> Store:
    """Copies every run and sweep under `roots` into one store, and returns that store.

    It is the store of the first of them whose tracking is on, or else the default one in the current folder.
    """
    folders = list(dict.fromkeys(folder for root in roots for folder in _find_runs_and_sweeps(root)))
    if roots and not folders:
        raise UserError(f"There is no run or sweep in {', '.join(map(str, roots))}. Give the `output` folder of one.")

    tracking = _choose_tracking(folders, overrides)
    if not folders and tracking.database and not tracking.database.exists():
        raise UserError(f"There is no store {tracking.database}. Give a run's folder, or tracking.uri=sqlite:///FILE.")
    store = Store(tracking)
    with store.explaining_errors():
        store.client.search_experiments(max_results=1)  # This shows whether the store answers.

    with Progress("bring in", "folders", len(folders)) as progress:
        for folder in folders:
            # A folder keeps its other tracking settings, such as its experiment.
            folder_tracking = read_tracking(folder, overrides).model_copy(update={"uri": tracking.uri})
            _sync_folder(folder, store if folder_tracking == store.tracking else Store(folder_tracking))
            progress.advance()
    return store


def log_analysis(folder: Path, tracking: Tracking) -> None:
    """Adds a folder's report to its run in MLflow. If the store fails, it only warns."""
    store = Store(tracking)
    try:
        _sync_folder(_tracked_folder(folder), store)
        with store.explaining_errors():
            folder_id = SweepRecord.of(folder).id if (folder / SWEEP).exists() else RunFolder(folder).identity().id
            mlflow_run_id = store.find(folder_id).info.run_id
            store.client.log_artifacts(mlflow_run_id, str(folder / ANALYSIS), ANALYSIS)
    except UserError as error:
        log.warning(f"The report is not in MLflow. {error}")


def _tracked_folder(folder: Path) -> Path:
    """Returns the folder itself or, for a trial, the sweep's folder, since a trial is tracked as part of its sweep."""
    sweep_folder = folder.parent.parent
    is_trial = folder.parent.name == TRIALS and (sweep_folder / SWEEP).exists()
    return sweep_folder if is_trial else folder


def _find_runs_and_sweeps(root: Path) -> Iterator[Path]:
    """Yields the folder of each run and sweep under `root`. A trial counts as its sweep."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give one that holds runs or sweeps.")
    for folder, subfolders, _ in os.walk(root.resolve()):
        subfolders.sort()
        if is_run_or_sweep(Path(folder)):
            # The separate runs inside such a folder are its earlier phases, or the run of a sweep's best.yaml.
            subfolders[:] = [name for name in subfolders if name == "best" or is_run_or_sweep(Path(folder, name))]
            yield _tracked_folder(Path(folder))


def _choose_tracking(folders: Sequence[Path], overrides: Sequence[str]) -> Tracking:
    """Returns the first tracking settings that are on: each folder's settings in turn, and then the defaults."""
    for folder in (*folders, None):
        tracking = read_tracking(folder, overrides)
        if not tracking.is_off:
            return tracking
    raise UserError("With tracking.uri=none there is no store to open. Leave it out, or name one.")


def _sync_folder(folder: Path, store: Store) -> None:
    """Brings a store up to date with a run or a sweep, and gives it the status that its folder shows."""
    is_sweep = (folder / SWEEP).exists()
    sync: MlflowSync = SweepSync(store, folder) if is_sweep else RunSync(store, RunFolder(folder))

    # A sweep that ended with no best recipe had no finished trial. Without results, a lock shows a live job.
    if (folder / RESULTS).exists():
        status = FAILED if is_sweep and not (folder / BEST).exists() else FINISHED
    elif is_locked(folder):
        status = RUNNING
    else:
        status = KILLED

    if status == RUNNING and read_tracking(folder).flat()["uri"] == store.tracking.resolved().flat()["uri"]:
        return  # The folder's own job is writing to this store.

    with store.explaining_errors():
        if status != RUNNING and sync.is_current(status):
            return
        # A folder does not say whether its job failed or was killed, and the store may know.
        if status == KILLED and sync.is_current(FAILED):
            return
        sync.catch_up(status)
