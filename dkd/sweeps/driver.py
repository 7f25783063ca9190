"""Runs a sweep: builds its caches, tries its settings, ranks them, and writes the best as a recipe."""

import shutil
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from dkd.cache.changes import data_changes
from dkd.cache.joined import check_cache
from dkd.cache.layout import cache_folder, resolved_recipe
from dkd.cache.versions import with_fitting_cache_folder
from dkd.config.files import secret_environment, to_yaml
from dkd.config.stages import Stage
from dkd.distributed.devices import usable_gpus
from dkd.distributed.stopping import STOP_FILE
from dkd.errors import Failure, Stopped, UserError
from dkd.io.locks import locked
from dkd.io.storage import write_text_atomically
from dkd.launch import ray_cluster
from dkd.launch.local import LocalRanks, default_ranks, rank_environment
from dkd.pipeline import unbuilt_stages
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import IDENTITY_FILE, RESULTS, SWEEP, RunFolder
from dkd.sdk.registry import load_task
from dkd.sdk.task import Task
from dkd.sweeps.caches import SweepCaches
from dkd.sweeps.controller import SweepController
from dkd.sweeps.ranking import SweepResults, rank_settings, sweep_results
from dkd.sweeps.record import BEST, TRIALS, SweepRecord
from dkd.sweeps.stop import SweepStop, listening_for_stop
from dkd.sweeps.sweep import BASE_FILE, SWEEP_FILE, Sweep
from dkd.sweeps.sync import SweepSync
from dkd.tracking.store import Store
from dkd.tracking.sync import FAILED, FINISHED
from dkd.tracking.tracker import bring_up_to_date, track

_HOW_TO_RESUME = "The same command resumes from there."
_MAX_CHANGES_SHOWN = 5


def run_sweep(
    sweep: Sweep, address: str | None, *, retry_failed: bool, nodes: int, analyze: Callable[[Path], object]
) -> SweepResults:
    """Runs or resumes a sweep, and returns the content of its `results.json`.

    Args:
        sweep: The sweep to run.
        address: The Ray cluster to use. None starts one on this machine.
        retry_failed: Whether trials that failed in an earlier run are tried again.
        nodes: The number of nodes that must have joined Ray before trials are placed.
        analyze: A function that writes the report of the finished sweep into its folder.
    """
    folder = sweep.plan.output

    # Whatever can be refused is refused before anything is written.
    SweepCaches(sweep).check_ranges()
    sweep.base.data_spec.check_columns()
    sweep.base.metrics_spec.check()
    read_record_to_resume(sweep)

    with locked(folder), _scratch_folder(folder) as scratch, listening_for_stop(scratch) as stop:
        stored_record = read_record_to_resume(sweep)  # It may have changed before the lock was taken.
        sync = _connect_tracking(sweep, is_new=stored_record is None)
        record = stored_record or _new_record(sweep)
        controller = SweepController(sweep, record, stop)
        controller.recover(retry_failed=retry_failed)

        # A sweep in which no trial finished has no best recipe, and MLflow shows it as failed.
        if not controller.has_work() and record.is_finished and (folder / RESULTS).exists():
            log.info(f"{folder} is finished. There is nothing to do.")
            if sync:
                bring_up_to_date(sync, FINISHED if (folder / BEST).exists() else FAILED)
            return _results_or_failure(record, folder)

        if not address and sweep.plan.resources.gpus != 0:
            # This refuses a machine whose GPU driver is missing, where Ray would find no GPU and use the CPUs.
            usable_gpus()

        trial_environment = {STOP_FILE: str(stop.file)} | secret_environment(sweep.base.recipe, "cache.dir")
        with ray_cluster.connect(address, scratch, trial_environment):
            from dkd.sweeps import tuning  # This imports Ray, which must wait until `connect` has set its switches.

            ray_cluster.wait_for_nodes(nodes)
            placement = tuning.plan_placement(sweep.plan.resources)
            _build_caches(controller, scratch)
            _begin_sweep(controller)
            with track(sync) as tracker:
                controller.tracker = tracker
                with Progress("sweep", "trials", _expected_trials(sweep), record.count_ended_trials()) as progress:
                    controller.progress = progress
                    tuning.run_trials(controller, placement, scratch)
                _finish_sweep(controller, analyze)
                return _results_or_failure(record, folder)


def read_record_to_resume(sweep: Sweep) -> SweepRecord | None:
    """Returns the record in the sweep's folder, or None for a new sweep. A folder with anything else is refused."""
    folder = sweep.plan.output
    remedy = "Set output to a new folder, or delete this one."
    if not (folder / SWEEP).exists():
        for name in (IDENTITY_FILE, SWEEP_FILE, BASE_FILE, BEST, RESULTS, TRIALS):
            if (folder / name).exists():
                raise UserError(f"{folder} is not a sweep of dkd's, and has its own {name}. {remedy}")
        return None

    record = SweepRecord.of(folder)
    changes = sweep.changes_since(record.method)
    if changes:
        raise UserError(f"{folder} holds another sweep: {'; '.join(changes[:_MAX_CHANGES_SHOWN])}. {remedy}")

    if record.cache_fingerprint and (folder / BASE_FILE).exists():
        earlier_folder = cache_folder(load_task(str(folder / BASE_FILE)))
        # The answer is None where it cannot be known yet. `_build_caches` then compares the fingerprints.
        clauses = data_changes(with_fitting_cache_folder(sweep.base), earlier_folder, record.cache_fingerprint)
        if clauses:
            raise UserError(f"{folder} holds a sweep on other data: {'; '.join(clauses)}. {remedy}")
    return record


def _new_record(sweep: Sweep) -> SweepRecord:
    return SweepRecord(
        id=uuid.uuid4().hex,
        folder=str(sweep.plan.output),
        metric=sweep.metric,
        sign=sweep.base.metrics_spec.sign(sweep.metric),
        method=sweep.fixed_settings(),
    )


def _connect_tracking(sweep: Sweep, *, is_new: bool) -> SweepSync | None:
    """Returns what copies the sweep into MLflow, or None if tracking is off.

    A local store must always work. A server that is down can stop only a new sweep, and not one that resumes.
    """
    tracking = sweep.base.recipe.tracking
    if tracking.is_off:
        return None
    store = Store(tracking)
    # Only a SQLite store has a `file`.
    if store.file or (tracking.required and is_new):
        store.require()
    return SweepSync(store, sweep.plan.output)


@contextmanager
def _scratch_folder(sweep_folder: Path) -> Iterator[Path]:
    """Yields an empty folder for Ray's and Tune's files, and deletes it afterwards."""
    scratch = sweep_folder / ".ray"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _expected_trials(sweep: Sweep) -> int | None:
    """Returns the total for the progress bar, or None if it is not known."""
    if not sweep.plan.trials:
        return None
    if sweep.plan.asha.after and len(sweep.seeds) > 1:
        return None  # Only the settings that ASHA lets finish get their other seeds.
    return sweep.plan.trials * len(sweep.seeds)


def _build_caches(controller: SweepController, scratch: Path) -> None:
    """Builds every cache that is missing, and checks that a resumed sweep's cache is the one that it began with."""
    caches = controller.caches
    is_resuming = bool(controller.record.cache_fingerprint)
    # The tasks are listed again after the downloads, because the files and models decide which caches they need.
    if any(unbuilt_stages(task, is_resuming=is_resuming) for task in caches.tasks_to_cache()):
        caches.fetch()
    for task in caches.tasks_to_cache():
        stages = unbuilt_stages(task, is_resuming=is_resuming)
        if stages:
            _run_cache_job(task, stages, scratch, controller.stop)

    fingerprint = check_cache(with_fitting_cache_folder(controller.sweep.base)).fingerprint
    earlier_fingerprint = controller.record.cache_fingerprint  # A new sweep has none.
    if earlier_fingerprint and earlier_fingerprint != fingerprint:
        raise UserError(
            f"{controller.folder} holds a sweep whose cache had other contents. Set output to a new folder."
        )
    controller.record.cache_fingerprint = fingerprint


def _run_cache_job(task: Task[Any], stages: Sequence[Stage], scratch: Path, stop: SweepStop) -> None:
    """Builds a cache in other processes, so that the driver never holds a teacher or a GPU."""
    num_ranks = default_ranks()
    recipe_path = scratch / "cache.yaml"
    write_text_atomically(recipe_path, to_yaml(resolved_recipe(task)))

    arguments = ["run", *(f"--stage={stage}" for stage in stages), str(recipe_path)]
    env = rank_environment(num_ranks)
    env[STOP_FILE] = str(stop.file)
    env |= secret_environment(task.recipe, "tracking.uri")
    with closing(LocalRanks(arguments, num_ranks, env, Path.cwd(), stdout=subprocess.DEVNULL)) as job:
        while job.exit_code() is None:
            time.sleep(0.1)
        exit_code = job.exit_code()

    if stop.is_requested:
        raise Stopped(f"No trial has started. {_HOW_TO_RESUME}", stop.signal)
    if exit_code:
        error_type = UserError if exit_code == UserError.exit_code else Failure
        raise error_type("The cache job failed, as it says above.")


def _begin_sweep(controller: SweepController) -> None:
    """Marks the sweep as unfinished, removes any earlier conclusions, and writes the copy of its files."""
    controller.record.is_finished = False
    controller.save()
    for name in (RESULTS, BEST):
        (controller.folder / name).unlink(missing_ok=True)

    recipe = controller.sweep.base.recipe
    recipe = recipe.model_copy(update={"tracking": recipe.tracking.resolved()})
    controller.sweep.write(controller.folder, recipe)


def _finish_sweep(controller: SweepController, analyze: Callable[[Path], object]) -> None:
    """Writes the best recipe, the report and, last of all, `results.json`. Raises if trials remain."""
    record = controller.record
    folder = controller.folder
    if controller.has_work():
        message = (
            f"The sweep is unfinished, with {record.count_ended_trials()} trials ended in {folder}. {_HOW_TO_RESUME}"
        )
        if controller.stop.is_requested:
            raise Stopped(message, controller.stop.signal)
        raise Failure(message)

    best_setting = rank_settings(record)[0]
    if best_setting.finished_trials:
        overrides = {"seed": best_setting.finished_trials[0].seed, "output": str(folder / "best")}
        task = controller.caches.task(best_setting.values, overrides)
        write_text_atomically(folder / BEST, to_yaml(resolved_recipe(task)))

    record.is_finished = True
    controller.save()
    analyze(folder)
    RunFolder(folder).write_results(sweep_results(record, folder))


def _results_or_failure(record: SweepRecord, folder: Path) -> SweepResults:
    """Returns the sweep's results, or raises if not one trial finished."""
    results = sweep_results(record, folder)
    if not results["best"]:
        reason = next((trial.reason for _, trial in record.trials() if trial.reason), "")
        raise Failure(f"No trial finished. The first to fail said: {reason}\nTo try them again, add --retry-failed.")
    return results
