"""A recipe's stages: which it has, which are still to be done, and running them in order.

Once the downloads are fetched, the ranks work through up to four stages:

1. data: builds the columns that a teacher is trained on;
2. teacher: trains the teacher, if the recipe fine-tunes one;
3. cache: builds the remaining columns, which hold the teacher's outputs;
4. train: trains the student.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dkd.cache import placing
from dkd.cache.build import build_columns
from dkd.cache.faults import refuse_faulty_columns
from dkd.cache.format import UnbuiltCache
from dkd.cache.inspection import summarize
from dkd.cache.joined import CacheColumns, check_cache
from dkd.cache.layout import cache_folder, columns_of, resolved_recipe, with_cache_folder
from dkd.cache.neighbours import have_same_split, neighbours
from dkd.config.stages import Stage
from dkd.distributed.devices import release_memory
from dkd.distributed.ranks import Ranks
from dkd.errors import Failure, Stopped, UserError
from dkd.io.locks import locked
from dkd.reporting.progress import log
from dkd.runs.folder import RunFolder
from dkd.sdk.models.hub import Model, NotDownloaded
from dkd.sdk.models.quantized import refuse_unloadable
from dkd.sdk.registry import teacher_task
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column
from dkd.sdk.workers import Workers
from dkd.tracking.store import open_store
from dkd.training.fitting import check_fit
from dkd.training.memory import TEACHER_MEMORY_ADVICE, explain_out_of_memory, memory_advice


def computing_stages(task: Task[Any]) -> list[Stage]:
    """Returns the recipe's stages that ranks work on, in order. A cache at a URL is only read, and never built."""
    if task.recipe.cache.url:
        return [Stage.TRAIN]

    stages = []
    if _data_columns(task):
        stages.append(Stage.DATA)
    if task.teacher_spec.training_recipe():
        stages.append(Stage.TEACHER)
    return [*stages, Stage.CACHE, Stage.TRAIN]


def unfinished_stages(task: Task[Any]) -> list[Stage]:
    """Returns the stages that still have work to do.

    A finished run has none only if a cache shows that it was trained on the recipe's present data. If no cache can show
    that, the stages are listed as for an unfinished run, and the jobs compare the data once it is built.
    """
    run = RunFolder(task.recipe.output)
    has_same_data = run.refuse_other_data(task)
    if has_same_data and run.is_finished(task.recipe):
        return []
    return [*unbuilt_stages(task), Stage.TRAIN]


def unbuilt_stages(task: Task[Any]) -> list[Stage]:
    """Returns the unfinished stages before training. A stale cache is refused here, and not after a wait in a queue."""
    if task.recipe.cache.url:
        check_cache(task)
        return []
    if _are_built(task, columns_of(task)):
        return []

    stages = computing_stages(task)
    stages.remove(Stage.TRAIN)
    teacher = teacher_task(task)
    if Stage.DATA in stages and _are_built(task, _data_columns(task)):
        stages.remove(Stage.DATA)
    # A finished teacher counts only once the data that it is trained on is built.
    if teacher and Stage.DATA not in stages and RunFolder(teacher.recipe.output).is_finished(teacher.recipe):
        stages.remove(Stage.TEACHER)
    return stages


def _data_columns(task: Task[Any]) -> list[Column]:
    return [column for column in task.teacher_spec.columns() if column.in_data_stage]


def _are_built(task: Task[Any], columns: list[Column]) -> bool:
    try:
        check_cache(task, columns)
    except UnbuiltCache:
        return False
    return True


def check_before_stages(stages: Sequence[Stage], task: Task[Any]) -> None:
    """Refuses whatever can be found wrong in a moment, before any download or long work."""
    reads_corpus = list(stages) != [Stage.TRAIN] and not task.recipe.cache.url
    if reads_corpus:
        task.data_spec.check_columns()

    if Stage.TRAIN in stages:
        run = RunFolder(task.recipe.output)
        run.refuse_other_run(task.recipe)
        run.refuse_other_student(task)
        task.metrics_spec.check()

    teacher_task(task)  # Making the teacher's task checks its recipe.


def fetch(task: Task[Any]) -> None:
    """Downloads every file and model that the recipe needs. With a cache at a URL, that is only the student's."""
    builds_cache = not task.recipe.cache.url
    if builds_cache:
        task.data_spec.fetch()
    for model in _models(task):
        model.fetch()
    if builds_cache:
        task.teacher_spec.check(None)  # None stands for the assets, which are not built yet.


def input_paths(task: Task[Any]) -> list[Path]:
    """Returns where this machine has each thing that `fetch` gets, and refuses one that is missing."""
    files = [] if task.recipe.cache.url else task.data_spec.files()
    return [*files, *(model.locate() for model in _models(task))]


def _models(task: Task[Any]) -> list[Model]:
    models = list(task.student_spec.models())
    if not task.recipe.cache.url:
        models += task.teacher_spec.models()
    return models


def run_stages(stages: Sequence[Stage], task: Task[Any], ranks: Ranks) -> dict[str, Any]:
    """Runs some of the recipe's `computing_stages`, and returns the last one's result. Every rank calls it."""
    folder = ranks.on_main(lambda: placing.other_folder(task))
    return _Pipeline(stages, with_cache_folder(task, folder), ranks).run()


class _Pipeline:
    """Runs the stages of one job, which share the columns that are built so far."""

    def __init__(self, stages: Sequence[Stage], task: Task[Any], ranks: Ranks) -> None:
        self.stages = stages
        self.task = task
        self.ranks = ranks
        self.built_columns = CacheColumns(ranks.on_main(lambda: cache_folder(task)))
        self.teacher = teacher_task(task)
        self.may_link = ranks.on_main(lambda: placing.is_named_by_dkd(task))
        """Whether a column may be linked from a cache beside this one, as it may in a folder that dkd named."""
        self.has_store_answered = False

    def run(self) -> dict[str, Any]:
        stages = self.stages
        task = self.task
        ranks = self.ranks
        self._check_before_long_work()

        if Stage.DATA in stages or Stage.CACHE in stages:
            if self.may_link:
                ranks.on_main(lambda: placing.link_shared_folders(task))
            task.data_spec.generate(Workers(ranks))

        result: dict[str, Any] = {}
        if Stage.DATA in stages:
            result = self._build(task, _data_columns)
            ranks.on_main(lambda: task.teacher_spec.check(self.built_columns.assets))
        if Stage.TEACHER in stages and self.teacher:
            result = self._train_teacher(self.teacher)
        if Stage.CACHE in stages:
            result = self._build(task, columns_of)
        if Stage.TRAIN in stages:
            ranks.on_main(self._check_earlier_columns)
            result = self._train(task)
        return result

    def _check_before_long_work(self) -> None:
        """Refuses now what a later stage would refuse only after hours of caching."""
        stages = self.stages
        task = self.task
        ranks = self.ranks

        # A stage that runs alone has no earlier stage to wait for, so its own checks come soon enough.
        if len(stages) > 1 and Stage.TRAIN in stages:
            ranks.on_main(lambda: RunFolder(task.recipe.output).refuse_other_data(task))
        if len(stages) > 1 and (Stage.TEACHER in stages or Stage.TRAIN in stages):
            ranks.on_main(self._check_tracking_store)
            self.has_store_answered = True

        if Stage.DATA in stages:
            # None stands for the assets, which are not built yet. The teacher is checked again once they are.
            ranks.on_main(lambda: task.teacher_spec.check(None))
        if Stage.CACHE in stages:
            ranks.on_main(self._check_models)
            ranks.on_main(self._check_earlier_columns)
            ranks.on_main(self._check_student_fits)

    def _check_tracking_store(self) -> None:
        """Refuses a required MLflow store that does not answer. Each stage that logs opens the store again."""
        open_store(self.task.recipe)

    def _check_models(self) -> None:
        for model in _models(self.task):
            with suppress(NotDownloaded):  # A model that is not on this machine is named by the stage that needs it.
                refuse_unloadable(model.name)

    def _check_earlier_columns(self) -> None:
        """Refuses faulty columns that an older dkd built. A run that has checkpoints only gets a warning."""
        refuse_faulty_columns(self.task, only_warn=self._has_checkpoints())

    def _check_student_fits(self) -> None:
        if self._has_checkpoints():  # The run has shown that it fits.
            return
        ranks = self.ranks
        trains_here = Stage.TRAIN in self.stages
        # A machine that only builds the cache may lack the student's models, or the GPU that its precision needs.
        with suppress(NotDownloaded if trains_here else UserError):
            check_fit(self.task, ranks.device, ranks.count, ranks.count_on_node, trains_here=trains_here)

    def _has_checkpoints(self) -> bool:
        return bool(RunFolder(self.task.recipe.output).checkpoints.steps())

    def _build(self, task: Task[Any], list_columns: Callable[[Task[Any]], list[Column]]) -> dict[str, Any]:
        """Builds the columns that `list_columns(task)` gives, and returns a summary of all that are built so far.

        It takes a function and not a list, because a column may hold its teacher in memory. So no caller has a
        reference that would keep the teacher alive afterwards.
        """
        with self.ranks.together():
            columns = list_columns(task)
        with explain_out_of_memory(TEACHER_MEMORY_ADVICE):
            build_columns(columns, self.built_columns, self.task.recipe.cache, self.ranks, may_link=self.may_link)

        del columns
        release_memory()
        return summarize(self.built_columns.folder, self.built_columns.manifests)

    def _train_teacher(self, teacher: Task[Any]) -> dict[str, Any]:
        """Builds the cache that the teacher is fine-tuned on, and then fine-tunes it as a run of its own."""
        self._build(teacher, columns_of)
        log.info(f"The teacher's own run is {teacher.recipe.output}")
        self.ranks.on_main(lambda: _reuse_trained_teacher(self.task, teacher))
        try:
            return self._train(teacher)
        except Stopped:  # A stop is a `Failure` too, but needs no hint.
            raise
        except Failure as error:
            hint = "In the teacher's run, the keys are teacher.train.* and teacher.output."
            raise type(error)(f"{error}\n{hint}") from None

    def _train(self, task: Task[Any]) -> dict[str, Any]:
        from dkd.training.job import train_student  # It imports DeepSpeed, which the other stages do without.

        with explain_out_of_memory(memory_advice(task.recipe.train)):
            return train_student(
                task, self.ranks, is_shared=task is self.teacher, has_store_answered=self.has_store_answered
            )


def _reuse_trained_teacher(task: Task[Any], teacher: Task[Any]) -> None:
    """Takes over a teacher that was trained on the same training and validation shards, with another test set.

    The teacher's run then has only to be scored.
    """
    cache = check_cache(teacher, is_quiet=True)
    run = RunFolder(teacher.recipe.output)
    has_begun = run.has_begun()
    if has_begun and run.identity().cache_fingerprint == cache.fingerprint:
        return

    splits = [teacher.data_spec.splits.train, teacher.data_spec.splits.validation]
    # These are the columns whose assets, such as a tokenizer, the teacher's outputs depend on.
    names_with_assets: set[str] = set()
    for column in task.teacher_spec.columns():
        names_with_assets.update(column.needs_assets_of)

    for neighbour in neighbours(cache, cache.manifests):
        # A teacher's run is inside its cache, unless the recipe puts it elsewhere. Then it may be this very folder.
        earlier_run = run if has_begun else RunFolder(neighbour.folder / run.path.name)
        if not earlier_run.can_continue_as(teacher.recipe, neighbour.fingerprint):
            continue
        if not all(have_same_split(cache, neighbour, split, cache.manifests, names_with_assets) for split in splits):
            continue

        with locked(run.path, wait=True):
            if has_begun or not run.has_begun():  # Another job may have begun it while this one waited.
                log.info(f"The teacher in {earlier_run.path} had the same training data, and is not trained again.")
                run.take_over(earlier_run, resolved_recipe(teacher), cache.fingerprint)
        return
