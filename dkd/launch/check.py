"""The checks of `dkd submit --check`, which try on the ranks of a short job what usually fails on a cluster."""

import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import BaseFileLock, Timeout

from dkd import __version__
from dkd.cache.joined import check_cache
from dkd.cache.layout import cache_folder
from dkd.distributed.ranks import Ranks, host
from dkd.errors import Failure, UserError
from dkd.io.locks import LOCK_WAIT_SECONDS, file_lock, has_flock
from dkd.launch.links import measure_all_reduce
from dkd.pipeline import input_paths
from dkd.sdk.task import Task
from dkd.tracking.store import Store

NodeCheck = Callable[[], object]
"""A check that every rank runs. It raises if it fails, and may return a string that says what it found."""


class _Outcome(NamedTuple):
    """The outcome of one check on one node."""

    node: str
    has_passed: bool
    message: str
    """The reason why the check failed, or else what it found."""


def check_nodes(task: Task[Any], ranks: Ranks) -> Iterator[str]:
    """Runs the checks on every rank, yields the lines of their report, and raises at the end if any failed.

    A check's lines come as soon as it ends, since a later one may hang. A failure does not skip the checks after it,
    so that one job shows every fault.
    """
    all_passed = True
    for name, check in _checks_for(task, ranks).items():
        rank_outcomes = ranks.gather(_run_check(check))
        outcomes = list(dict.fromkeys(rank_outcomes))  # The ranks of a node usually agree.
        yield from _describe_outcomes(name, outcomes)
        if not all(outcome.has_passed for outcome in outcomes):
            all_passed = False

    with ranks.together():
        if not all_passed:
            raise UserError("The nodes are not ready: see the checks that FAILED.")


def _checks_for(task: Task[Any], ranks: Ranks) -> dict[str, NodeCheck]:
    """Returns the checks that apply to a recipe, by name and in the order in which they run."""
    recipe = task.recipe
    staging_folder = recipe.cache.stage

    checks: dict[str, NodeCheck] = {
        "the same dkd and torch on each node": lambda: _check_versions(ranks),
        "the data and the models": lambda: input_paths(task),
        "the run folder": lambda: _check_folder_is_shared(recipe.output, ranks),
    }
    if recipe.cache.url:
        checks["the cache"] = lambda: check_cache(task)
    else:
        checks["the cache"] = lambda: _check_folder_is_shared(cache_folder(task), ranks)
    if staging_folder:
        checks["the staging folder"] = lambda: _create_probe_file(staging_folder).unlink()
    if not recipe.tracking.is_off:
        checks["the tracking store"] = lambda: ranks.on_main(lambda: Store(recipe.tracking).require())
    checks["a lock in the run folder"] = lambda: _check_locks(recipe.output, ranks)
    if not recipe.cache.url:
        checks["a lock in the cache"] = lambda: _check_locks(cache_folder(task), ranks)
    checks[f"{ranks} all-reduce"] = lambda: measure_all_reduce(ranks)
    return checks


def _run_check(check: NodeCheck) -> _Outcome:
    try:
        result = check()
    except (Failure, OSError) as error:
        return _Outcome(host(), has_passed=False, message=str(error))
    return _Outcome(host(), has_passed=True, message=result if isinstance(result, str) else "")


def _describe_outcomes(name: str, outcomes: list[_Outcome]) -> list[str]:
    """Returns a line for each different failure of a check, or a single line if it passed everywhere."""
    nodes_by_failure: dict[str, list[str]] = {}
    for outcome in outcomes:
        if not outcome.has_passed:
            nodes_by_failure.setdefault(outcome.message, []).append(outcome.node)
    if nodes_by_failure:
        return [f"FAILED  {name}, on {', '.join(nodes)}: {failure}" for failure, nodes in nodes_by_failure.items()]

    node_names = ", ".join(dict.fromkeys(outcome.node for outcome in outcomes))
    findings = "; ".join(dict.fromkeys(outcome.message for outcome in outcomes))
    line = f"ok      {name} ({node_names})"
    return [f"{line}: {findings}" if findings else line]


def _check_versions(ranks: Ranks) -> None:
    versions = f"dkd {__version__} and torch {torch.__version__}"
    main_versions = ranks.gather(versions)[0]
    if versions != main_versions:
        raise Failure(f"It has {versions}, and the first node {main_versions}.")


def _check_folder_is_shared(folder: Path, ranks: Ranks) -> None:
    """Checks that every node sees a file that the first one writes."""
    probe = ranks.on_main(lambda: _create_probe_file(folder))
    try:
        ranks.wait_for(probe)
    finally:
        ranks.on_main(probe.unlink)


def _check_locks(folder: Path, ranks: Ranks) -> str:
    """Checks that no rank gets a lock while rank 0 holds it, and that the last rank gets it afterwards.

    Returns the kind of lock that the folder's file system allows.
    """
    probe = ranks.on_main(lambda: _create_probe_file(folder))
    try:
        ranks.wait_for(probe)
        with ranks.together():
            # Each block ends with a barrier, which keeps the turns in order. A timeout of 0 tries once.
            lock = file_lock(probe)
            if ranks.is_main:
                lock.acquire(timeout=0)
        with ranks.together():
            took_held_lock = not ranks.is_main and _can_acquire(lock, timeout=0)

        ranks.on_main(lock.release)
        with ranks.together():
            is_last_rank = ranks.index == ranks.count - 1
            missed_free_lock = is_last_rank and not _can_acquire(lock, timeout=LOCK_WAIT_SECONDS)
    finally:
        ranks.on_main(lambda: probe.unlink(missing_ok=True))

    if took_held_lock:
        raise Failure(
            f"It took a lock that the first node held, so two jobs could write to {folder} at once. Have the file "
            "system mounted with locks that all nodes see: not with Lustre's localflock, or NFS's nolock or local_lock."
        )
    if missed_free_lock:
        raise Failure(f"It could not take a lock in {folder} that the first node had released.")
    return "flock" if has_flock(folder) else "a lease file, since there is no flock"


def _can_acquire(lock: BaseFileLock, timeout: float) -> bool:
    try:
        with lock.acquire(timeout=timeout):
            return True
    except Timeout:
        return False


def _create_probe_file(folder: Path) -> Path:
    """Creates an empty file with a new name in a folder, and the folder too if it is missing."""
    folder.mkdir(parents=True, exist_ok=True)
    probe = folder / f".check-{uuid.uuid4().hex}"
    probe.touch()
    return probe
