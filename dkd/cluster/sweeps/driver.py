"""Runs a sweep: builds its caches, tries its settings, ranks them and writes the best as a recipe."""

import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from dkd.cache.joined import check_cache, is_from_same_data
from dkd.cluster import ray_cluster
from dkd.cluster.children import Children
from dkd.cluster.local import default_ranks, threads_a_rank
from dkd.cluster.sweeps.caches import Caches
from dkd.cluster.sweeps.ledger import Ledger
from dkd.cluster.sweeps.mirror import SweepMirror
from dkd.cluster.sweeps.ranking import ranked, summary
from dkd.cluster.sweeps.record import BEST, TRIALS, Record
from dkd.cluster.sweeps.stop import SweepStop, stoppable
from dkd.cluster.sweeps.sweep import BASE_FILE, SWEEP_FILE, Sweep
from dkd.cluster.unfinished import unbuilt_stages
from dkd.devices import usable_gpus
from dkd.errors import Failure, Stopped, UserError
from dkd.locks import locked
from dkd.progress import Progress, log
from dkd.recipe_files import load_task, private_overrides, to_yaml
from dkd.stopping import STOP_FILE
from dkd.storage import write_text
from dkd.training.mirror import FAILED, FINISHED
from dkd.training.run_folder import IDENTITY, RESULTS, SWEEP, RunFolder
from dkd.training.store import Store
from dkd.training.tracking import bring_up_to_date, track

_GOES_ON = "The same command goes on from there."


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
        if is_from_same_data(sweep.base, earlier, record.cache_fingerprint) is False:
            raise UserError(f"{folder} holds a sweep on other data, or with another teacher. {remedy}")
    return record


def run_sweep(
    sweep: Sweep, address: str | None, *, retry_failed: bool, nodes: int, analyze: Callable[[Path], object]
) -> dict[str, Any]:
    """Returns the content of `results.json`. It waits for so many `nodes` to join Ray."""
    folder, tracking = sweep.plan.output, sweep.base.recipe.tracking
    Caches(sweep).refuse_ranges()
    sweep.base.check_columns()
    sweep.base.check_scores()
    earlier_record(sweep)
    with locked(folder), _scratch(folder) as scratch, stoppable(scratch) as stop:
        earlier, store = earlier_record(sweep), None if tracking.is_off else Store(tracking)
        if store and (store.file or (tracking.required and not earlier)):
            store.require()
        record = earlier or Record(id=uuid.uuid4().hex, metric=sweep.metric, method=sweep.method())
        ledger, mirror = Ledger(sweep, record, stop), SweepMirror(store, folder) if store else None
        ledger.recover(retry_failed=retry_failed)
        if not ledger.has_work() and record.is_finished and (folder / RESULTS).exists():
            log.info(f"{folder} is finished. There is nothing to do.")
            if mirror:
                bring_up_to_date(mirror, FINISHED if (folder / BEST).exists() else FAILED)
            return _results(record, folder)

        if not address and sweep.plan.resources.gpus != 0:
            usable_gpus()  # Ray would find no GPU on a machine whose driver is missing, and use its CPUs.
        env = {STOP_FILE: str(stop.file)} | private_overrides(sweep.base.recipe, "cache.dir")
        with ray_cluster.connected(address, scratch, env):
            from dkd.cluster.sweeps import tuning

            ray_cluster.wait_for_nodes(nodes)
            placement = tuning.place(sweep.plan.resources)
            _build_caches(ledger, scratch, stop)
            _begin(ledger)
            ended = sum(trial.has_ended for _, trial in record.trials())
            with track(mirror) as ledger.tracker:
                with Progress("sweep", "trials", _most_trials(sweep), ended) as ledger.progress:
                    tuning.run_trials(ledger, placement, scratch)
                _conclude(ledger, analyze)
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


def _build_caches(ledger: Ledger, scratch: Path, stop: SweepStop) -> None:
    """In other processes, so that this one never holds a teacher or a GPU."""
    caches = ledger.caches
    if any(unbuilt_stages(task) for task in caches.needed()):
        caches.fetch()
    for task in caches.needed():
        if stages := unbuilt_stages(task):
            ranks = default_ranks()
            write_text(recipe := scratch / "cache.yaml", to_yaml(task.resolved_recipe()))
            env = {"OMP_NUM_THREADS": threads_a_rank(ranks), **os.environ, STOP_FILE: str(stop.file)}
            env |= private_overrides(task.recipe, "tracking.uri")
            arguments = ["run", *(f"--stage={stage}" for stage in stages), str(recipe)]
            with closing(Children(arguments, ranks, env, Path.cwd())) as job:
                while (code := job.exit_code()) is None:
                    time.sleep(0.1)
            if stop.signal:
                raise Stopped(f"No trial has started. {_GOES_ON}", stop.signal)
            if code:
                raise (UserError if code == UserError.exit_code else Failure)("The cache job failed, as it says above.")
    fingerprint = check_cache(ledger.sweep.base).fingerprint
    if ledger.record.cache_fingerprint not in ("", fingerprint):
        raise UserError(f"{ledger.folder} holds a sweep whose cache had other contents. Set output to a new folder.")
    ledger.record.cache_fingerprint = fingerprint


def _begin(ledger: Ledger) -> None:
    recipe, ledger.record.is_finished = ledger.sweep.base.recipe, False
    ledger.save()
    for name in (RESULTS, BEST):
        (ledger.folder / name).unlink(missing_ok=True)
    ledger.sweep.write(ledger.folder, recipe.model_copy(update={"tracking": recipe.tracking.resolved()}))


def _conclude(ledger: Ledger, analyze: Callable[[Path], object]) -> None:
    record, folder = ledger.record, ledger.folder
    if ledger.has_work():
        ended = sum(trial.has_ended for _, trial in record.trials())
        message = f"The sweep is unfinished, with {ended} trials ended in {folder}. {_GOES_ON}"
        raise Stopped(message, ledger.stop.signal) if ledger.stop.signal else Failure(message)
    if (best := ranked(record)[0]).finished:
        task = ledger.caches.task(best.values, seed=best.finished[0].seed, output=str(folder / "best"))
        write_text(folder / BEST, to_yaml(task.resolved_recipe()))
    record.is_finished = True
    ledger.save()
    analyze(folder)
    RunFolder(folder).write_results(summary(record, folder))


def _results(record: Record, folder: Path) -> dict[str, Any]:
    if not (results := summary(record, folder))["best"]:
        reason = next((trial.reason for _, trial in record.trials() if trial.reason), "")
        raise Failure(f"No trial finished. The first to fail said: {reason}\nTo try them again, add --retry-failed.")
    return results
