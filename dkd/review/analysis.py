"""`dkd analyze`: writes the report of a run or a sweep, and logs it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.review import run_report, stores, sweep_report
from dkd.review.report import refuse_other_folder, write_report
from dkd.review.runs import finished_runs
from dkd.runs.folder import ANALYSIS, SWEEP


def analyze(folders: Sequence[Path], overrides: Sequence[str], split: str | None, limit: int) -> dict[str, Any]:
    if not folders:
        raise UserError("There is nothing to analyze. Give the folder of a run or a sweep.")
    folder = folders[0].resolve()
    of_store = [override for override in overrides if override.startswith("tracking.")]
    tracking = stores.tracking_of(folder, of_store) if stores.is_tracked(folder) else None
    if (folder / SWEEP).exists():
        if len(folders) > 1 or split or len(of_store) < len(overrides):
            raise UserError("A sweep is analyzed alone, on its validation scores. For more, name its trials' folders.")
        page = analyze_sweep(folder)
    else:
        runs = finished_runs(folders, overrides)
        refuse_other_folder(folder / ANALYSIS)
        splits = runs[0].task.data_spec.splits
        split = split or next(iter(splits.tests), splits.validation)
        sections = list(run_report.sections(runs, split, limit))
        page = write_report(folder / ANALYSIS, f"{runs[0].name} on {split}", sections)
    if tracking and tracking.database and not (tracking.database.exists() or of_store):
        log.info(f"The report is not in MLflow, since there is no {tracking.database}. `dkd ui` brings it in.")
    elif tracking and not tracking.is_off:
        stores.log_analysis(folder, tracking)
    return {"report": str(page), "files": sorted(map(str, page.parent.iterdir()))}


def analyze_sweep(folder: Path) -> Path:
    refuse_other_folder(folder / ANALYSIS)
    return write_report(folder / ANALYSIS, f"The sweep {folder.name}", list(sweep_report.sections(folder)))
