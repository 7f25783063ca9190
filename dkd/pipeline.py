"""A recipe's stages: which it has, which are still to be done, and running them in order.

Once the downloads are fetched, the ranks work through up to four stages:

1. data: builds the columns that a teacher is trained on;
2. teacher: trains the teacher, if the recipe fine-tunes one;
3. cache: builds the remaining columns, which hold the teacher's outputs and its predictions for the scored splits;
4. train: trains the student.

A recipe may stand for several runs in a row, which are its phases. Each later phase is a cache stage and a train stage.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from dkd.cache import linking, notes
from dkd.cache.build import build_columns
from dkd.cache.faults import refuse_faulty_columns
from dkd.cache.fingerprint import StaleCache
from dkd.cache.format import UnbuiltCache
from dkd.cache.inspection import summarize
from dkd.cache.joined import NEW_VERSION_ADVICE, CacheColumns, check_cache
from dkd.cache.layout import columns_of, resolved_recipe, with_cache_folder
from dkd.cache.neighbours import have_same_split, neighbours
from dkd.cache.versions import Placement, choose_version
from dkd.config.stages import Stage
from dkd.distributed.devices import release_memory
from dkd.distributed.ranks import Ranks
from dkd.errors import Failure, Stopped, UserError
from dkd.io.locks import locked
from dkd.reporting.progress import log
from dkd.runs.folder import RunFolder
from dkd.sdk.models.hub import Model, NotDownloaded
from dkd.sdk.models.quantized import refuse_unloadable
from dkd.sdk.registry import phase_tasks, teacher_task
from dkd.sdk.task import Task
from dkd.sdk.teacher import Column
from dkd.sdk.workers import Workers
from dkd.tracking.store import open_store
from dkd.training.fitting import check_fit
from dkd.training.memory import TEACHER_MEMORY_ADVICE, explain_out_of_memory, memory_advice
from dkd.training.teacher_predictions import lacks_predictions, predict_and_time_teacher
from dkd.weights.placement import placing_teachers

LATER_PHASE_STAGES = (Stage.CACHE, Stage.TRAIN)


class Phase(NamedTuple):
    """One run of a recipe, with the stages that a command has to do for it."""

    task: Task[Any]
    stages: Sequence[Stage]


def phases_to_run(stages: Sequence[Stage], task: Task[Any]) -> list[Phase]:
    """Returns the work of a command that asks for these stages. Training a recipe includes all its later phases."""
    first_task, *later_tasks = phase_tasks(task)
    phases = [Phase(first_task, stages)]
    if Stage.TRAIN in stages:
        phases += [Phase(later_task, LATER_PHASE_STAGES) for later_task in later_tasks]
    return phases


def _only_reads_cache(task: Task[Any]) -> bool:
    return bool(task.recipe.cache.url) or task.recipe.cache.pinned


def choose_cache(task: Task[Any]) -> Placement:
    """Returns the version of the recipe's cache that suits its present data."""
    return choose_version(task, RunFolder(task.recipe.output).cache_folder())


def computing_stages(task: Task[Any]) -> list[Stage]:
    """Returns the recipe's stages that ranks work on, in order. A cache that is pinned or at a URL is only read."""
    if _only_reads_cache(task):
        return [Stage.TRAIN]

    stages = []
    if _data_columns(task):
        stages.append(Stage.DATA)
    if task.teacher_spec.training_recipe():
        stages.append(Stage.TEACHER)
    return [*stages, Stage.CACHE, Stage.TRAIN]


def unfinished_phases(task: Task[Any]) -> list[Phase]:
    """Returns every phase of the recipe, with its unfinished stages. One after an unfinished phase has them all."""
    first_task, *later_tasks = phase_tasks(task)
    phases = [Phase(first_task, unfinished_stages(first_task))]
    for later_task in later_tasks:
        if phases[-1].stages:
            phases.append(Phase(later_task, LATER_PHASE_STAGES))
        else:
            later_task = with_cache_folder(later_task, choose_cache(later_task).folder)
            phases.append(Phase(later_task, unfinished_stages(later_task)))
    return phases


def unfinished_stages(task: Task[Any]) -> list[Stage]:
    """Returns the stages that still have work to do.

    A finished run has none only if a cache shows that it was trained on the recipe's present data. If no cache can show
    that, the stages are listed as for an unfinished run, and the jobs compare the data once it is built.
    """
    run = RunFolder(task.recipe.output)
    has_same_data = run.refuse_other_data(task)
    if has_same_data and run.is_finished(task.recipe):
        return []
    return [*unbuilt_stages(task, is_resuming=bool(run.checkpoints.steps())), Stage.TRAIN]


def unbuilt_stages(task: Task[Any], *, is_resuming: bool = False) -> list[Stage]:
    """Returns the unfinished stages before training. The task's cache must be in the version that suits it.

    Work that `is_resuming` does not go back to its teacher for the predictions that only its last table needs.
    """
    if _only_reads_cache(task):
        check_cache(task)
        return []
    if _are_built(task, columns_of(task)):
        wants_predictions = not is_resuming and lacks_predictions(task, check_cache(task, is_quiet=True))
        return [Stage.CACHE] if wants_predictions else []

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
    except (UnbuiltCache, StaleCache):
        return False
    return True


def check_before_stages(stages: Sequence[Stage], task: Task[Any]) -> None:
    """Refuses whatever can be found wrong in a moment, before any download or long work."""
    reads_corpus = list(stages) != [Stage.TRAIN] and not _only_reads_cache(task)
    if reads_corpus:
        task.data_spec.check_columns()

    if Stage.TRAIN in stages:
        refuse_other_runs(task)
        task.metrics_spec.check()

    teacher_task(task)  # Making the teacher's task checks its recipe.


def refuse_other_runs(task: Task[Any]) -> None:
    """Refuses an output that any of the recipe's phases may not resume, or a start that the first cannot take."""
    tasks = phase_tasks(task)
    for phase_task in tasks:
        run = RunFolder(phase_task.recipe.output)
        run.refuse_other_run(phase_task.recipe)
        run.refuse_other_student(phase_task)
    RunFolder(tasks[0].recipe.output).refuse_unusable_start(tasks[0].recipe)

    for earlier_task, later_task in pairwise(tasks):
        earlier_run = RunFolder(earlier_task.recipe.output)
        is_built_on = earlier_run.has_begun() and RunFolder(later_task.recipe.output).has_begun()
        changed_keys = earlier_run.ending_changes(earlier_task.recipe) if is_built_on else []
        if changed_keys:
            raise UserError(
                f"{changed_keys[0]} would change {earlier_run.path}, which {later_task.recipe.output} has started "
                "from. Set output to a new folder."
            )


def fetch(task: Task[Any]) -> None:
    """Downloads every file and model that the recipe needs. If the cache is only read, those are the student's."""
    builds_cache = not _only_reads_cache(task)
    if builds_cache:
        task.data_spec.fetch()
        task.data_spec.check_columns()  # A data set that has just been downloaded had no files to check before.
    for model in _models(task):
        model.fetch()
    if builds_cache:
        task.teacher_spec.check(None)  # None stands for the assets, which are not built yet.


def input_paths(task: Task[Any]) -> list[Path]:
    """Returns where this machine has each thing that `fetch` gets, and refuses one that is missing."""
    files = [] if _only_reads_cache(task) else task.data_spec.files()
    return [*files, *(model.locate() for model in _models(task))]


def _models(task: Task[Any]) -> list[Model]:
    models = list(task.student_spec.models())
    if not _only_reads_cache(task):
        models += task.teacher_spec.models()
    return models


def run_stages(stages: Sequence[Stage], task: Task[Any], ranks: Ranks) -> dict[str, Any]:
    """Runs some of the recipe's `computing_stages`, and returns the last one's result. Every rank calls it."""
    phases = phases_to_run(stages, task)
    for number, phase in enumerate(phases, start=1):
        if len(phases) > 1:
            release_memory()
            log.info(f"Phase {number} of {len(phases)}: {phase.task.recipe.output}")
        result = _run_phase(phase.stages, phase.task, ranks)
    return result


def _run_phase(stages: Sequence[Stage], task: Task[Any], ranks: Ranks) -> dict[str, Any]:
    placement = ranks.on_main(lambda: choose_cache(task))
    while True:
        try:
            return _Pipeline(stages, task, placement, ranks).run()
        except StaleCache:
            # Another job may have taken the folder for other data since it was chosen.
            taken_folder = placement.folder
            placement = ranks.on_main(lambda: choose_cache(task))
            if placement.folder == taken_folder:
                raise


class _Pipeline:
    """Runs the stages of one job, which share the columns that are built so far."""

    def __init__(self, stages: Sequence[Stage], task: Task[Any], placement: Placement, ranks: Ranks) -> None:
        self.stages = stages
        self.task = with_cache_folder(task, placement.folder)
        self.placement = placement
        self.ranks = ranks
        self.built_columns = CacheColumns(placement.folder)
        self.teacher = teacher_task(self.task)
        self.has_store_answered = False

    def run(self) -> dict[str, Any]:
        self._check_before_long_work()

        result: dict[str, Any] = {}
        if list(self.stages) != [Stage.TRAIN]:
            with ExitStack() as mark:
                if self.ranks.is_main:
                    mark.enter_context(notes.building(self.placement.folder))
                result = self._run_stages_before_training()
        if Stage.TRAIN in self.stages:
            self.ranks.on_main(self._check_earlier_columns)
            result = self._train(self.task)
        return result

    def _run_stages_before_training(self) -> dict[str, Any]:
        stages = self.stages
        task = self.task
        ranks = self.ranks
        folder = self.placement.folder
        if self.placement.staleness:
            log.info(f"{self.placement.staleness} Its new version is {folder}.")

        if Stage.DATA in stages or Stage.CACHE in stages:
            if task.recipe.cache.reuse:
                ranks.on_main(lambda: linking.link_single_folder(task))
                ranks.on_main(lambda: linking.link_shared_folders(task))
            task.data_spec.generate(Workers(ranks))
            ranks.on_main(lambda: notes.note_shared_folders(folder, task.teacher_spec.shared_folders))

        result: dict[str, Any] = {}
        if Stage.DATA in stages:
            result = self._build(task, _data_columns)
            ranks.on_main(lambda: task.teacher_spec.check(self.built_columns.assets))
        if Stage.TEACHER in stages and self.teacher:
            result = self._train_teacher(self.teacher)
        if Stage.CACHE in stages:
            # A run that is resumed does not go back to its teacher for what only its last table needs.
            is_resuming = Stage.TRAIN in stages and ranks.on_main(self._has_checkpoints)
            result = self._build(task, columns_of, scores_teacher=not is_resuming)
            if Stage.TRAIN in stages:  # Otherwise the command's result says this.
                log.info(f"The cache is ready in {folder}")
        return result

    def _check_before_long_work(self) -> None:
        """Refuses now what a later stage would refuse only after hours of caching."""
        stages = self.stages
        task = self.task
        ranks = self.ranks

        if Stage.TRAIN in stages:
            ranks.on_main(lambda: RunFolder(task.recipe.output).refuse_other_data(task))
        if list(stages) != [Stage.TRAIN]:
            ranks.on_main(self.placement.refuse_read_only)
        elif self.placement.staleness:
            ranks.on_main(self._refuse_stale_cache)

        # A stage that runs alone has no earlier stage to wait for, so its own check comes soon enough.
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

    def _refuse_stale_cache(self) -> None:
        raise StaleCache(f"{self.placement.staleness} {NEW_VERSION_ADVICE}")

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

    def _build(
        self, task: Task[Any], list_columns: Callable[[Task[Any]], list[Column]], *, scores_teacher: bool = False
    ) -> dict[str, Any]:
        """Builds the columns that `list_columns(task)` gives, and returns a summary of all that are built so far.

        It takes a function and not a list, because a column may hold its teacher in memory. So no caller has a
        reference that would keep the teacher alive afterwards. With `scores_teacher`, the teacher's predictions for
        the scored splits are added too.
        """
        with self.ranks.together():
            columns = list_columns(task)
        with explain_out_of_memory(TEACHER_MEMORY_ADVICE), placing_teachers(self.ranks.device, self.task.recipe.cache):
            build_columns(columns, self.built_columns, self.task.recipe.cache, self.ranks, may_link=True)
            del columns
            predictions = predict_and_time_teacher(task, self.built_columns, self.ranks) if scores_teacher else {}

        release_memory()
        return summarize(self.built_columns.folder, self.built_columns.manifests | predictions)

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
    if not has_begun and not task.recipe.cache.reuse:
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
