"""The project on which the language model's tests run."""

import json

from dkd.cache.joined import JoinedReader, check_cache
from tests.conftest import Project


class LmProject(Project):
    """Runs the `lm/smoke` recipe, with the tiny teacher that comes with its sample corpus."""

    recipe = "lm/smoke"

    def arguments(self, *overrides):
        return super().arguments(f"teacher.model={self.data / 'teacher'}", *overrides)

    def rows(self, name):
        """Returns the rows of a JSONL file of the corpus."""
        return [json.loads(line) for line in self.lines(name)]

    def write_rows(self, name, rows):
        self.write(name, map(json.dumps, rows))

    def samples(self, *overrides):
        """Returns every training sample of the cache, with all its columns joined."""
        task = self.task(*overrides)
        cache = check_cache(task)
        split = task.data_spec.splits.train
        reader = JoinedReader(cache, split, cache.stored_fields(split))
        return reader.read(range(len(reader)))

    def student(self, *overrides):
        """Builds the untrained student from the cache's assets."""
        task = self.task(*overrides)
        return task.student_spec.build(check_cache(task).assets)
