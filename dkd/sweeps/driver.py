"""Runs a sweep: builds its caches, tries its settings, ranks them and writes the best as a recipe."""

import shutil
import subprocess
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from dkd.cache.joined import check_cache, is_from_same_data
from dkd.cache.layout import resolved_recipe
from dkd.cache.placing import placed
from dkd.config.files import private_overrides, to_yaml
from dkd.distributed.devices import usable_gpus
from dkd.distributed.stopping import STOP_FILE
from dkd.errors import Failure, Stopped, UserError
from dkd.io.locks import locked
from dkd.io.storage import write_text
from dkd.launch import ray_cluster
from dkd.launch.local import LocalRanks, default_ranks, with_threads_divided
from dkd.pipeline import unbuilt_stages
from dkd.reporting.progress import Progress, log
from dkd.runs.folder import IDENTITY, RESULTS, SWEEP, RunFolder
from dkd.sdk.registry import load_task
from dkd.sweeps.caches import Caches
from dkd.sweeps.controller import SweepController
from dkd.sweeps.ranking import ranked, summary
from dkd.sweeps.record import BEST, TRIALS, Record
from dkd.sweeps.stop import SweepStop, stoppable
from dkd.sweeps.sweep import BASE_FILE, SWEEP_FILE, Sweep
from dkd.sweeps.sync import SweepSync
from dkd.tracking.store import Store
from dkd.tracking.sync import FAILED, FINISHED
from dkd.tracking.tracker import bring_up_to_date, track

_RESUMES = "The same command resumes from there."


def earlier_record(sweep: Sweep) -> Record | None:
    """It refuses a folder that holds something else."""
    folder, remedy = sweep.plan.output, "Set output to a new folder, or delete this one."
    if not (folder / SWEEP).exists():
        for name in (IDENTITY, SWEEP_FILE, BASE_FILE, BEST, RESULTS, TRIALS):
            if (folder / name).exists():
                raise UserError(f"{folder} is not a sweep of dkd's, and has its own {name}. {remedy}")
        return None
    record = Record.of(folder)
    if changes := sweep.changes_since(record.method):
        raise UserError(f"{folder} holds another sweep: {'; '.join(changes[:5])}. {remedy}")
    if record.cache_fingerprint and (folder / BASE_FILE).exists():
        earlier = load_task(str(folder / BASE_FILE)).recipe
        if is_from_same_data(placed(sweep.base), earlier, record.cache_fingerprint) is False:
            raise UserError(f"{folder} holds a sweep on other data, or with another teacher. {remedy}")
    return record


def run_sweep(
    sweep: Sweep, address: str | None, *, retry_failed: bool, nodes: int, analyze: Callable[[Path], object]
) -> dict[str, Any]:
    """Returns the content of `results.json`. It waits for so many `nodes` to join Ray."""
    folder, tracking = sweep.plan.output, sweep.base.recipe.tracking
    Caches(sweep).refuse_ranges()
    sweep.base.data_spec.check_columns()
    sweep.base.metrics_spec.check()
    earlier_record(sweep)
    with locked(folder), _scratch(folder) as scratch, stoppable(scratch) as stop:
        earlier, store = earlier_record(sweep), None if tracking.is_off else Store(tracking)
        if store and (store.file or (tracking.required and not earlier)):
            store.require()
        sign = sweep.base.metrics_spec.sign(sweep.metric)
        record = earlier or Record(id=uuid.uuid4().hex, metric=sweep.metric, sign=sign, method=sweep.method())
        controller, sync = SweepController(sweep, record, stop), SweepSync(store, folder) if store else None
        controller.recover(retry_failed=retry_failed)
        if not controller.has_work() and record.is_finished and (folder / RESULTS).exists():
            log.info(f"{folder} is finished. There is nothing to do.")
            if sync:
                bring_up_to_date(sync, FINISHED if (folder / BEST).exists() else FAILED)
            return _results(record, folder)

        if not address and sweep.plan.resources.gpus != 0:
            usable_gpus()  # Ray would find no GPU on a machine whose driver is missing, and use its CPUs.
        env = {STOP_FILE: str(stop.file)} | private_overrides(sweep.base.recipe, "cache.dir")
        with ray_cluster.connected(address, scratch, env):
            from dkd.sweeps import tuning

            ray_cluster.wait_for_nodes(nodes)
            placement = tuning.place(sweep.plan.resources)
            _build_caches(controller, scratch, stop)
            _begin(controller)
            ended = sum(trial.has_ended for _, trial in record.trials())
            with track(sync) as controller.tracker:
                with Progress("sweep", "trials", _most_trials(sweep), ended) as controller.progress:
                    tuning.run_trials(controller, placement, scratch)
                _conclude(controller, analyze)
                return _results(record, folder)


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    scratch = folder / ".ray"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _most_trials(sweep: Sweep) -> int | None:
    """With ASHA, how many settings get their other seeds is not known."""
    is_known = sweep.plan.trials and (len(sweep.seeds) == 1 or not sweep.plan.asha.after)
    return (sweep.plan.trials or 0) * len(sweep.seeds) if is_known else None


def _build_caches(controller: SweepController, scratch: Path, stop: SweepStop) -> None:
    """In other processes, so that this one never holds a teacher or a GPU."""
    caches = controller.caches
    if any(unbuilt_stages(task) for task in caches.needed()):
        caches.fetch()
    for task in caches.needed():
        if stages := unbuilt_stages(task):
            ranks = default_ranks()
            write_text(recipe := scratch / "cache.yaml", to_yaml(resolved_recipe(task)))
            env = with_threads_divided(ranks) | {STOP_FILE: str(stop.file)}
            env |= private_overrides(task.recipe, "tracking.uri")
            arguments = ["run", *(f"--stage={stage}" for stage in stages), str(recipe)]
            with closing(LocalRanks(arguments, ranks, env, Path.cwd(), subprocess.DEVNULL)) as job:
                while (code := job.exit_code()) is None:
                    time.sleep(0.1)
            if stop.signal:
                raise Stopped(f"No trial has started. {_RESUMES}", stop.signal)
            if code:
                raise (UserError if code == UserError.exit_code else Failure)("The cache job failed, as it says above.")
    fingerprint = check_cache(placed(controller.sweep.base)).fingerprint
    if controller.record.cache_fingerprint not in ("", fingerprint):
        raise UserError(
            f"{controller.folder} holds a sweep whose cache had other contents. Set output to a new folder."
        )
    controller.record.cache_fingerprint = fingerprint


def _begin(controller: SweepController) -> None:
    recipe, controller.record.is_finished = controller.sweep.base.recipe, False
    controller.save()
    for name in (RESULTS, BEST):
        (controller.folder / name).unlink(missing_ok=True)
    controller.sweep.write(controller.folder, recipe.model_copy(update={"tracking": recipe.tracking.resolved()}))


def _conclude(controller: SweepController, analyze: Callable[[Path], object]) -> None:
    record, folder = controller.record, controller.folder
    if controller.has_work():
        ended = sum(trial.has_ended for _, trial in record.trials())
        message = f"The sweep is unfinished, with {ended} trials ended in {folder}. {_RESUMES}"
        raise Stopped(message, controller.stop.signal) if controller.stop.signal else Failure(message)
    if (best := ranked(record)[0]).finished:
        task = controller.caches.task(best.values, seed=best.finished[0].seed, output=str(folder / "best"))
        write_text(folder / BEST, to_yaml(resolved_recipe(task)))
    record.is_finished = True
    controller.save()
    analyze(folder)
    RunFolder(folder).write_results(summary(record, folder))


def _results(record: Record, folder: Path) -> dict[str, Any]:
    if not (results := summary(record, folder))["best"]:
        reason = next((trial.reason for _, trial in record.trials() if trial.reason), "")
        raise Failure(f"No trial finished. The first to fail said: {reason}\nTo try them again, add --retry-failed.")
    return results
