"""The caches that a sweep's trials read. Most sweeps have one, and a choice of teachers has one for each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dkd import pipeline
from dkd.cache.layout import cache_folder
from dkd.cache.placing import placed
from dkd.errors import UserError
from dkd.io import digests
from dkd.sdk.task import Task
from dkd.sweeps.space import Point
from dkd.sweeps.sweep import Sweep

Contents = dict[str, str]
"""For each column's place, a digest of what shapes it."""


def _settings(task: Task[Any]) -> Contents:
    cache, place = task.recipe.cache, task.recipe.cache.url or cache_folder(task)
    return {
        f"{place}/{p.name}": digests.of_values([cache.dtype, cache.shard_size, p.settings()])
        for p in task.teacher_spec.columns()
    }


def _contents(task: Task[Any]) -> Contents:
    """With the files and models too. A teacher that is yet to be trained follows from its settings."""
    columns = task.teacher_spec.columns()
    trained = task.teacher_spec.training_recipe() is not None
    sources = [{} if trained and not column.in_data_stage else column.sources(required=False) for column in columns]
    return {
        place: digests.of_values([settings, {key: source.name or source.digest for key, source in found.items()}])
        for (place, settings), found in zip(_settings(task).items(), sources, strict=True)
    }


@dataclass
class Caches:
    sweep: Sweep

    def refuse_ranges(self) -> None:
        """Each trial would run the teacher. A weight's 0 may need fewer columns, and that is no change."""
        for point in self._shaping(_settings):
            for key in self.sweep.space.ranges:
                ends = [point | {key: value} for value in self.sweep.space.dimensions[key]]
                if not any(map(self.sweep.fault, ends)):
                    low, high = (_settings(self.sweep.task(end)).items() for end in ends)
                    if not (low <= high or high <= low):
                        raise UserError(
                            f"{self.sweep.name}: {key} shapes the cache, so every trial would need its own. "
                            f"List a few values, as space.{key}=[A,B], and each gets a cache."
                        )

    def fetch(self) -> None:
        """Every model and file that a listed value names."""
        space = self.sweep.space
        names = [{key: one} for key, values in space.dimensions.items() for one in values if _may_name_files(one)]
        for point in ({}, *names):
            pipeline.fetch(self.sweep.task(self.sweep.valid_point(point)))

    def task(self, point: Point, **more: Any) -> Task[Any]:
        """With a cache beside the recipe's own, where it would otherwise fill that with something else."""
        task = self.sweep.task(point, **more)
        own, wanted = _contents(self.sweep.base), _contents(task)
        others = [digest for place, digest in wanted.items() if own.get(place, digest) != digest]
        if not others or task.recipe.cache.url:
            return placed(task)
        folder = f"{cache_folder(task)}-{digests.of_values(others)[:6]}"
        return self.sweep.task(point, **more, **{"cache.dir": folder})

    def needed(self) -> list[Task[Any]]:
        """A recipe for each cache. The sweep's own is the first."""
        tasks, covered = [], dict[str, str]()
        for task in map(self.task, self._shaping(_contents)):
            if not (contents := _contents(task)).items() <= covered.items():
                covered |= contents
                tasks.append(task)
        return tasks

    def _shaping(self, describe: Callable[[Task[Any]], Contents]) -> list[Point]:
        """Every combination of the values that shape a cache. One may do so only beside another."""
        points: list[Point] = [{}]
        unused = self.sweep.space.dimensions

        def valid(candidates: list[Point]) -> list[Point]:
            return [point for point in candidates if not self.sweep.fault(point)]

        def shapes(key: str, point: Point) -> bool:
            others = valid([point | {key: value} for value in unused[key]])
            own = describe(self.sweep.task(point))
            return len(others) < len(unused[key]) or any(describe(self.sweep.task(other)) != own for other in others)

        while key := next((key for key in unused if any(shapes(key, point) for point in valid(points))), None):
            values = unused.pop(key)
            points += [point | {key: value} for point in points for value in values]
        return valid(points)


def _may_name_files(value: Any) -> bool:
    return not str(value).replace(".", "", 1).isdecimal()
