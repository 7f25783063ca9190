import json

from dkd.cache.joined import JoinedReader, check_cache
from tests.conftest import Project


class LmProject(Project):
    recipe = "lm/smoke"

    def arguments(self, *overrides):
        return super().arguments(f"teacher.model={self.data / 'teacher'}", *overrides)

    def rows(self, name):
        return [json.loads(line) for line in self.lines(name)]

    def write_rows(self, name, rows):
        self.write(name, map(json.dumps, rows))

    def samples(self, *overrides):
        task = self.task(*overrides)
        cache, split = check_cache(task), task.data_spec.splits.train
        reader = JoinedReader(cache, split, cache.stored(split))
        return reader.read(range(len(reader)))

    def student(self, *overrides):
        task = self.task(*overrides)
        return task.student_spec.build(check_cache(task).assets)
