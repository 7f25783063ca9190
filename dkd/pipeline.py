"""A recipe's stages, in order: which it has, which are still to be done, and doing them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dkd.cache import placing, reuse
from dkd.cache.build import build_columns
from dkd.cache.faults import refuse_faulty_columns
from dkd.cache.format import Unbuilt
from dkd.cache.inspection import summarize
from dkd.cache.joined import CacheColumns, check_cache
from dkd.cache.layout import cache_folder, columns_of, resolved_recipe
from dkd.config.stages import Stage
from dkd.distributed.devices import release_memory
from dkd.distributed.ranks import Ranks
from dkd.errors import Failure, Stopped, UserError
from dkd.io.locks import locked
from dkd.reporting.progress import log
from dkd.runs.folder import IDENTITY, RunFolder
from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import refuse_unloadable
from dkd.sdk.registry import teacher_task
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column
from dkd.sdk.workers import Workers
from dkd.tracking.store import open_store
from dkd.training.fitting import check_fit
from dkd.training.memory import FOR_A_TEACHER, advice, explaining_out_of_memory


def computing_stages(task: Task[Any]) -> list[Stage]:
    """Those that ranks work on. A cache at a URL is only read."""
    if task.recipe.cache.url:
        return [Stage.TRAIN]
    optional = {Stage.DATA: bool(_data_columns(task)), Stage.TEACHER: bool(task.teacher_spec.training_recipe())}
    return [*(stage for stage, is_needed in optional.items() if is_needed), Stage.CACHE, Stage.TRAIN]


def unfinished_stages(task: Task[Any]) -> list[Stage]:
    """Where no cache shows that a finished run's data is still the recipe's, the jobs find out."""
    run = RunFolder(task.recipe.output)
    if run.refuse_other_data(task) and run.is_finished(task.recipe):
        return []
    return [*unbuilt_stages(task), Stage.TRAIN]


def unbuilt_stages(task: Task[Any]) -> list[Stage]:
    """Of those before training. A stale cache is refused here, and not after a wait in a queue."""
    if task.recipe.cache.url:
        check_cache(task)
    if task.recipe.cache.url or _are_built(task, columns_of(task)):
        return []
    stages, teacher = computing_stages(task)[:-1], teacher_task(task)
    if Stage.DATA in stages and _are_built(task, _data_columns(task)):
        stages.remove(Stage.DATA)
    if teacher and Stage.DATA not in stages and RunFolder(teacher.recipe.output).is_finished(teacher.recipe):
        stages.remove(Stage.TEACHER)
    return stages


def _data_columns(task: Task[Any]) -> list[Column]:
    return [column for column in task.teacher_spec.columns() if column.in_data_stage]


def _are_built(task: Task[Any], columns: list[Column]) -> bool:
    try:
        check_cache(task, columns)
    except Unbuilt:
        return False
    return True


def check_before(stages: Sequence[Stage], task: Task[Any]) -> None:
    """What can be refused in a moment is refused before any download or long work."""
    if list(stages) != [Stage.TRAIN] and not task.recipe.cache.url:
        task.data_spec.check_columns()
    if Stage.TRAIN in stages:
        RunFolder(task.recipe.output).refuse_other_run(task.recipe)
        RunFolder(task.recipe.output).refuse_other_student(task)
        task.metrics_spec.check()
    teacher_task(task)  # It checks the teacher's own recipe.


def fetch(task: Task[Any]) -> None:
    """Download every file and model that the recipe needs. With a cache at a URL, only the student's."""
    if not task.recipe.cache.url:
        task.data_spec.fetch()
    for model in _models(task):
        hub.fetch(model.name, tokenizer=model.needs_tokenizer)
    if not task.recipe.cache.url:
        task.teacher_spec.check(None)


def input_paths(task: Task[Any]) -> list[Path]:
    """Where this machine has all that `fetch` gets. It refuses what is missing."""
    files = [] if task.recipe.cache.url else task.data_spec.files()
    return [*files, *(hub.locate(model.name, tokenizer=model.needs_tokenizer) for model in _models(task))]


def _models(task: Task[Any]) -> list[hub.Model]:
    return [*task.student_spec.models(), *([] if task.recipe.cache.url else task.teacher_spec.models())]


def run_stages(stages: Sequence[Stage], task: Task[Any], ranks: Ranks) -> dict[str, Any]:
    """Of the `computing_stages`. Returns the last one's result."""
    task = placing.with_cache_folder(task, ranks.on_main(lambda: placing.other_folder(task)))
    built = CacheColumns(ranks.on_main(lambda: cache_folder(task)))
    teacher = teacher_task(task)
    may_link = ranks.on_main(lambda: placing.is_named_by_dkd(task))
    if len(stages) > 1 and Stage.TRAIN in stages:
        ranks.on_main(lambda: RunFolder(task.recipe.output).refuse_other_data(task))
    if store_answered := len(stages) > 1 and bool({Stage.TEACHER, Stage.TRAIN} & set(stages)):
        ranks.on_main(lambda: bool(open_store(task.recipe)))  # Now, and not after hours of caching.

    def build(of: Task[Any], choose: Callable[[Task[Any]], list[Column]] = columns_of) -> dict[str, Any]:
        with ranks.together():
            columns = choose(of)  # A column may hold its teacher, so none outlives this call.
        with explaining_out_of_memory(FOR_A_TEACHER):
            build_columns(columns, built, task.recipe.cache, ranks, may_link=may_link)
        del columns
        release_memory()
        return summarize(built.folder, built.manifests)

    def train(student: Task[Any]) -> dict[str, Any]:
        from dkd.training.job import train_student  # It imports DeepSpeed, which the other stages do without.

        with explaining_out_of_memory(advice(student.recipe.train)):
            return train_student(student, ranks, is_shared=student is teacher, store_answered=store_answered)

    if Stage.DATA in stages:
        ranks.on_main(lambda: task.teacher_spec.check(None))
    if Stage.CACHE in stages:
        ranks.on_main(lambda: _check_models(task))
        ranks.on_main(lambda: _check_released_columns(task))
        ranks.on_main(lambda: _check_fit(task, ranks, trains_here=Stage.TRAIN in stages))
    if Stage.DATA in stages or Stage.CACHE in stages:
        if may_link:
            ranks.on_main(lambda: placing.link_shared_folders(task))
        task.data_spec.generate(Workers(ranks))
    if Stage.DATA in stages:
        result = build(task, _data_columns)
        ranks.on_main(lambda: task.teacher_spec.check(built.assets))
    if Stage.TEACHER in stages and teacher:
        build(teacher)
        log.info(f"The teacher's own run is {teacher.recipe.output}")
        ranks.on_main(lambda: _reuse_teacher(task, teacher))
        try:
            result = train(teacher)
        except Stopped:
            raise
        except Failure as error:
            keys = "In the teacher's run, the keys are teacher.train.* and teacher.output."
            raise type(error)(f"{error}\n{keys}") from None
    if Stage.CACHE in stages:
        result = build(task)
    if Stage.TRAIN not in stages:
        return result
    ranks.on_main(lambda: _check_released_columns(task))
    return train(task)


def _check_models(task: Task[Any]) -> None:
    """A model that is not on this machine is named by the stage that needs it."""
    for model in _models(task):
        with suppress(hub.NotDownloaded):
            refuse_unloadable(model.name)


def _check_released_columns(task: Task[Any]) -> None:
    has_begun = bool(RunFolder(task.recipe.output).checkpoints.steps())
    refuse_faulty_columns(task, only_warn=has_begun)


def _check_fit(task: Task[Any], ranks: Ranks, *, trains_here: bool) -> None:
    if RunFolder(task.recipe.output).checkpoints.steps():  # It has shown that it fits.
        return
    # A machine that only builds the cache may lack the student's models, or the GPU that its precision needs.
    with suppress(hub.NotDownloaded if trains_here else UserError):
        check_fit(task, ranks.device, ranks.count, ranks.on_this_node, trains_here=trains_here)


def _reuse_teacher(task: Task[Any], teacher: Task[Any]) -> None:
    """A teacher that was trained on the same training and validation shards is only scored on the new test set."""
    cache, run = check_cache(teacher, is_quiet=True), RunFolder(teacher.recipe.output)
    splits = teacher.data_spec.splits.train, teacher.data_spec.splits.validation
    has_begun = (run.path / IDENTITY).exists()
    if has_begun and run.identity().cache_fingerprint == cache.fingerprint:
        return
    with_assets = {name for column in task.teacher_spec.columns() for name in column.needs_assets_of}
    for other in reuse.neighbours(cache, cache.manifests):
        earlier = run if has_begun else RunFolder(other.folder / run.path.name)
        same = (reuse.have_same(cache, other, split, cache.manifests, with_assets) for split in splits)
        if earlier.can_continue_as(teacher.recipe, other.fingerprint) and all(same):
            with locked(run.path, wait=True):
                if not (run.path / IDENTITY).exists() or has_begun:
                    log.info(f"The teacher in {earlier.path} had the same training data, and is not trained again.")
                    run.take_over(earlier, resolved_recipe(teacher), cache.fingerprint)
            return
