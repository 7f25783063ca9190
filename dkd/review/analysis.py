"""What `dkd analyze` does: it writes the report of a run or a sweep, and logs that to MLflow."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.review import run_report, stores, sweep_report
from dkd.review.report import refuse_other_folder, write_report
from dkd.review.runs import check_same_task, load_runs
from dkd.runs.folder import ANALYSIS, SWEEP


def analyze(folders: Sequence[Path], overrides: Sequence[str], split: str | None, limit: int) -> dict[str, Any]:
    """Writes a report into the first folder's `analysis/`, and returns the paths of the page and of all its files.

    Args:
        folders: A sweep, or a run followed by other runs to show beside it.
        overrides: Changes to the runs' recipes, which say where their data, models or MLflow store now are.
        split: The split to analyze. By default it is the first test set, or the validation set if there is none.
        limit: The most records that a student predicts again for the report.
    """
    if not folders:
        raise UserError("There is nothing to analyze. Give the folder of a run or a sweep.")
    folder = folders[0].resolve()
    tracking_overrides = [override for override in overrides if override.startswith("tracking.")]
    tracking = stores.read_tracking(folder, tracking_overrides) if stores.is_run_or_sweep(folder) else None

    if (folder / SWEEP).exists():
        has_other_overrides = len(tracking_overrides) < len(overrides)
        if len(folders) > 1 or split or has_other_overrides:
            raise UserError("A sweep is analyzed alone, on its validation scores. For more, name its trials' folders.")
        page = analyze_sweep(folder)
    else:
        runs = [run for path in folders for run in load_runs(path, overrides)]
        check_same_task(runs)
        refuse_other_folder(folder / ANALYSIS)
        split = split or runs[0].default_splits()[0]
        sections = list(run_report.sections(runs, split, limit))
        page = write_report(folder / ANALYSIS, f"{runs[0].name} on {split}", sections)

    if tracking and not tracking.is_off:
        # A store that is missing is created only if the user has named it.
        if tracking.database and not tracking.database.exists() and not tracking_overrides:
            log.info(f"The report is not in MLflow, since there is no {tracking.database}. `dkd ui` brings it in.")
        else:
            stores.log_analysis(folder, tracking)
    return {"report": str(page), "files": sorted(str(path) for path in page.parent.iterdir())}


def analyze_sweep(folder: Path) -> Path:
    """Writes the report of a sweep, and returns the path of its page."""
    refuse_other_folder(folder / ANALYSIS)
    sections = list(sweep_report.sections(folder))
    return write_report(folder / ANALYSIS, f"The sweep {folder.name}", sections)
