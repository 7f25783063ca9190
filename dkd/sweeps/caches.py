"""Works out which caches a sweep's trials read. Most sweeps have one, and a choice of teachers has one for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dkd import pipeline
from dkd.cache.layout import cache_folder
from dkd.cache.neighbours import first_version
from dkd.cache.versions import with_fitting_cache_folder
from dkd.errors import UserError
from dkd.io import digests
from dkd.sdk.scored_models import ScoredTeacher
from dkd.sdk.task import Task
from dkd.sweeps.space import Point
from dkd.sweeps.sweep import Sweep
from dkd.training.teacher_predictions import COLUMN_PREFIX

ColumnDigests = dict[str, str]
"""A digest of what shapes each column of a cache, by the column's path or URL."""


@dataclass
class SweepCaches:
    """The caches of a sweep."""

    sweep: Sweep

    def check_ranges(self) -> None:
        """Refuses a range over a key that shapes the cache, since every trial would then run the teacher.

        With a loss weight of 0, a recipe may need only some of the columns. That does not count as another cache.
        """
        space = self.sweep.space
        for point in self._cache_shaping_points(_settings_digests):
            for key, bounds in space.ranges.items():
                lower_end, upper_end = [point | {key: value} for value in bounds.endpoints()]
                if not (self.sweep.is_valid(lower_end) and self.sweep.is_valid(upper_end)):
                    continue
                lower_columns = _settings_digests(self.sweep.task(lower_end)).items()
                upper_columns = _settings_digests(self.sweep.task(upper_end)).items()
                # These are subset tests. One cache serves both ends of the range if one end's columns include the
                # other's.
                if not (lower_columns <= upper_columns or upper_columns <= lower_columns):
                    raise UserError(
                        f"{self.sweep.name}: {key} shapes the cache, so every trial would need its own. "
                        f"List a few values, as space.{key}=[A,B], and each gets a cache."
                    )

    def fetch(self) -> None:
        """Downloads the models and files that are named by the recipe, by any listed value or by any arm."""
        points: list[Point] = [{}]
        for key, values in self.sweep.space.dimensions.items():
            points += [{key: value} for value in values if not _is_plain_number(value)]
        for point in points:
            pipeline.fetch(self.sweep.task(self.sweep.valid_point(point)))

    def task(self, point: Point, overrides: dict[str, Any] | None = None) -> Task[Any]:
        """Returns the task of a point, with the cache that it should read.

        If the point needs other contents in a column of the unchanged recipe's cache, it gets a second cache beside
        the first, whose name ends in a digest of the difference.
        """
        overrides = overrides or {}
        task = self.sweep.task(point, overrides)
        base_digests = _content_digests(self.sweep.base)
        conflicting_digests = []
        for column_path, digest in _content_digests(task).items():
            if column_path in base_digests and base_digests[column_path] != digest:
                conflicting_digests.append(digest)

        if conflicting_digests and not task.recipe.cache.url:
            suffix = digests.of_values(conflicting_digests)[:6]
            task = self.sweep.task(point, overrides | {"cache.dir": f"{first_version(cache_folder(task))}-{suffix}"})
        return with_fitting_cache_folder(task)

    def tasks_to_cache(self) -> list[Task[Any]]:
        """Returns tasks whose caches together serve every trial. The first task has the unchanged recipe."""
        tasks = []
        covered_columns: ColumnDigests = {}
        for point in self._cache_shaping_points(_content_digests):
            task = self.task(point)
            columns = _content_digests(task)
            # This is a subset test: the task is kept only if it has a column that no earlier task builds.
            if not columns.items() <= covered_columns.items():
                covered_columns |= columns
                tasks.append(task)
        return tasks

    def _cache_shaping_points(self, digest_columns: Callable[[Task[Any]], ColumnDigests]) -> list[Point]:
        """Returns every valid combination of the values of the keys that shape a cache.

        A key may shape the cache only beside some value of another key. So after each key that is added to the
        combinations, all the remaining keys are tried again.

        A key shapes the cache if one of its values changes what `digest_columns` returns for a task.
        """
        sweep = self.sweep
        points: list[Point] = [{}]
        remaining_dimensions = sweep.space.dimensions

        def shapes_cache(key: str, point: Point) -> bool:
            variants = [point | {key: value} for value in remaining_dimensions[key]]
            # An invalid variant cannot be digested, and may become valid beside another key. So the key is kept.
            if not all(sweep.is_valid(variant) for variant in variants):
                return True
            columns = digest_columns(sweep.task(point))
            return any(digest_columns(sweep.task(variant)) != columns for variant in variants)

        while True:
            valid_points = [point for point in points if sweep.is_valid(point)]
            # The search stops at the first remaining key that shapes the cache, and `key` is then that one.
            for key in remaining_dimensions:
                if any(shapes_cache(key, point) for point in valid_points):
                    break
            else:
                return valid_points
            values = remaining_dimensions.pop(key)
            points += [point | {key: value} for point in points for value in values]


def _settings_digests(task: Task[Any]) -> ColumnDigests:
    """Digests the settings of each column. This reads no file and no model."""
    cache = task.recipe.cache
    location = cache.url or cache_folder(task)
    return {
        f"{location}/{column.name}": digests.of_values([cache.dtype, cache.shard_size, column.settings()])
        for column in task.teacher_spec.columns()
    }


def _content_digests(task: Task[Any]) -> ColumnDigests:
    """Digests the settings of each column together with the files and models that it is made from."""
    columns = task.teacher_spec.columns()
    trains_its_teacher = task.teacher_spec.training_recipe() is not None

    content_digests = {}
    for column, (column_path, settings_digest) in zip(columns, _settings_digests(task).items(), strict=True):
        # A teacher that is yet to be trained has no files, and follows from its settings.
        awaits_teacher = trains_its_teacher and not column.in_data_stage
        sources = {} if awaits_teacher else column.sources(required=False)
        source_ids = {key: source.name or source.digest for key, source in sources.items()}
        content_digests[column_path] = digests.of_values([settings_digest, source_ids])

    # The teacher's predictions have a column for each choice of settings, so those never conflict.
    teacher = task.teacher_spec.scored_teacher()
    if isinstance(teacher, ScoredTeacher):
        digest = digests.of_values([teacher.name, teacher.settings(), task.recipe.cache.teacher_records])
        content_digests[f"{task.recipe.cache.url or cache_folder(task)}/{COLUMN_PREFIX}{digest}"] = digest
    return content_digests


def _is_plain_number(value: Any) -> bool:
    """Returns whether a value is a number such as `2` or `0.5`, which cannot name a model or a file."""
    return str(value).replace(".", "", 1).isdecimal()
