"""Tries, on the ranks of a short job, what usually fails on a cluster."""

import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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


def check_nodes(task: Task[Any], ranks: Ranks) -> Iterator[str]:
    """A line for each check as it ends, since the last may hang. All are made, so that one job shows every fault."""
    recipe, url = task.recipe, task.recipe.cache.url
    checks: dict[str, Callable[[], object]] = {
        "the same dkd and torch on each node": lambda: _same_code(ranks),
        "the data and the models": lambda: input_paths(task),
        "the run folder": lambda: _shared(recipe.output, ranks),
        "the cache": lambda: check_cache(task) if url else _shared(cache_folder(task), ranks),
    }
    if stage := recipe.cache.stage:
        checks["the staging folder"] = lambda: _mark(stage).unlink()
    if not recipe.tracking.is_off:
        checks["the tracking store"] = lambda: ranks.on_main(lambda: Store(recipe.tracking).require())
    checks["a lock in the run folder"] = lambda: _lock_excludes(recipe.output, ranks)
    if not url:
        checks["a lock in the cache"] = lambda: _lock_excludes(cache_folder(task), ranks)
    checks[f"{ranks} all-reduce"] = lambda: measure_all_reduce(ranks)
    is_sound = True
    for name, check in checks.items():
        outcomes = dict.fromkeys(ranks.gather((host(), *_outcome(check))))
        faults: dict[str, list[str]] = {}
        for node, _, fault in (outcome for outcome in outcomes if not outcome[1]):
            faults.setdefault(fault, []).append(node)
        yield from (f"FAILED  {name}, on {', '.join(nodes)}: {fault}" for fault, nodes in faults.items())
        if not faults:
            nodes, _, found = (dict.fromkeys(column) for column in zip(*outcomes, strict=True))
            yield f"ok      {name} ({', '.join(nodes)}): {'; '.join(found)}".removesuffix(": ")
        is_sound &= not faults
    with ranks.together():
        if not is_sound:
            raise UserError("The nodes are not ready: see the checks that FAILED.")


def _outcome(check: Callable[[], object]) -> tuple[bool, str]:
    """Whether it passed, and its fault or what it found."""
    try:
        found = check()
    except (Failure, OSError) as error:
        return False, str(error)
    return True, found if isinstance(found, str) else ""


def _lock_excludes(folder: Path, ranks: Ranks) -> str:
    """While the first rank holds a lock, no other gets it. Once it is free, the last one does."""
    path = ranks.on_main(lambda: _mark(folder))
    try:
        ranks.wait_for(path)
        with ranks.together():
            lock = file_lock(path)
            if ranks.is_main:
                lock.acquire(timeout=0)
        with ranks.together():
            has_it_too = not ranks.is_main and _can_take(lock, seconds=0)
        ranks.on_main(lock.release)
        with ranks.together():
            is_stuck = ranks.index == ranks.count - 1 and not _can_take(lock, LOCK_WAIT_SECONDS)
    finally:
        ranks.on_main(lambda: path.unlink(missing_ok=True))
    if has_it_too:
        raise Failure(
            f"It took a lock that the first node held, so two jobs could write to {folder} at once. Have the file "
            "system mounted with locks that all nodes see: not with Lustre's localflock, or NFS's nolock or local_lock."
        )
    if is_stuck:
        raise Failure(f"It could not take a lock in {folder} that the first node had released.")
    return "flock" if has_flock(folder) else "a lease file, since there is no flock"


def _can_take(lock: BaseFileLock, seconds: float) -> bool:
    try:
        with lock.acquire(timeout=seconds):
            return True
    except Timeout:
        return False


def _same_code(ranks: Ranks) -> None:
    mine = f"dkd {__version__} and torch {torch.__version__}"
    if mine != (main := ranks.gather(mine)[0]):
        raise Failure(f"It has {mine}, and the first node {main}.")


def _shared(folder: Path, ranks: Ranks) -> None:
    """Every node sees a file that the first one writes."""
    mark = ranks.on_main(lambda: _mark(folder))
    try:
        ranks.wait_for(mark)
    finally:
        ranks.on_main(mark.unlink)


def _mark(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    mark = folder / f".check-{uuid.uuid4().hex}"
    mark.touch()
    return mark
