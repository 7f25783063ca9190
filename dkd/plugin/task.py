"""A method, as the engine sees it."""

import glob
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from dkd import hub
from dkd.cache.fingerprint import settings_of
from dkd.cache.format import Ingredients, stored_ingredients
from dkd.errors import UserError
from dkd.exports import DESCRIPTION, Export
from dkd.plugin.files import OWN, Files, grades
from dkd.plugin.method import Method, Recipe
from dkd.plugin.part import WIDTHS, Taught
from dkd.plugin.student import Asked, Learner
from dkd.storage import write_text
from dkd.task import Assets, ByExamples, Fields, Origin, Part, Record, Scores, Splits, Task

if TYPE_CHECKING:
    from dkd.analyst import Analyst


class MethodTask(Task[Recipe]):
    method_type: ClassVar[type[Method[Any]]]
    records_at_a_time = 32

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        if not self.weights():
            raise UserError("Every loss weight is 0, so there is nothing to learn. Turn one on.")
        if recipe.data.train in self.splits().evaluated:
            raise UserError(f"The split {recipe.data.train} is both trained on and scored. Give each its own file.")

    @cached_property
    def method(self) -> Method[Any]:
        return self.method_type(self.recipe)

    def _models(self) -> list[str]:
        teacher = None if self.recipe.cache.url else self.recipe.teacher.model
        return [name for name in (teacher, self.recipe.student.model) if name]

    def fetch(self) -> None:
        self._files()
        for name in self._models():
            hub.fetch(name, tokenizer=False)

    def _files(self) -> list[Path]:
        splits = [] if self.recipe.cache.url else [self.recipe.data.train, *self.splits().evaluated]
        return list(map(Files(self.method).path, splits))

    def inputs(self) -> list[Path]:
        return [*self._files(), *(hub.locate(name, tokenizer=False) for name in self._models())]

    def check_columns(self) -> None:
        files = Files(self.method)
        for split in filter(files.found, (self.recipe.data.train, *self.splits().evaluated)):
            files.check_columns(split)

    def corpus_sizes(self) -> dict[str, int]:
        splits = (self.recipe.data.train, *self.splits().evaluated)
        if not any(map(Files(self.method).found, splits)):
            return {}
        return {split: sum(1 for _ in self.read(split)) for split in splits}

    def splits(self) -> Splits:
        return Splits(self.recipe.data.train, self.recipe.data.validation, tuple(self.recipe.data.test))

    def read(self, split: str) -> Iterator[Record]:
        return Files(self.method).records(split)

    def parts(self) -> list[Part]:
        return [Taught(self.method, self.splits())]

    def cache_name(self) -> tuple[str, object]:
        corpus = self.recipe.data.root.name if self.recipe.data.root else self.recipe.task
        return f"{corpus}-{Path(self.recipe.teacher.model).name}", self.parts()[0].settings()

    def cache_folder(self) -> Path:
        """A cache from before the method gained a key keeps the name that it was given then."""
        folder = super().cache_folder()
        if isinstance(self.recipe.cache.dir, Path) or folder.exists():
            return folder
        (part,), name = self.parts(), glob.escape(self.cache_name()[0])
        wanted = Ingredients(settings=settings_of(part, self.recipe.cache), sources={})
        for other in sorted(folder.parent.glob(f"{name}-??????")):
            with suppress(UserError, OSError):  # It may be damaged, or another user's.
                stored = stored_ingredients(other)
                if stored and wanted.as_known_to(stored, part.optional_settings()).settings == stored.settings:
                    return other
        return folder

    def weights(self) -> dict[str, float]:
        return {term: weight for term, weight in self.recipe.loss if weight}

    def training_fields(self, stored: Fields) -> Fields:
        return {name: list(fields) for name, fields in stored.items()}

    def batching(self) -> ByExamples:
        return ByExamples(self.recipe.train.batch_size, per_sample=1)

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        return dict.fromkeys(self.weights(), examples)

    def student(self, assets: Assets) -> Learner:
        widths = json.loads((assets[Taught.name] / WIDTHS).read_bytes())
        return Learner(self.method, self.method.student(widths), list(self.weights()))

    def evaluation_fields(self) -> Fields:
        return {Taught.name: []}

    def load_export(self, folder: Path, device: torch.device) -> Asked:
        Export.read(folder / DESCRIPTION)  # It refuses a newer format.
        return Asked(self.method, self.method.load(folder).to(device))

    def score(self, records: Sequence[Record], predictions: Sequence[Any]) -> Scores:
        return {self.metric: float(100 * grades(self.method, records, predictions).mean())}

    def write_predictions(self, folder: Path, split: str, predictions: Sequence[Any]) -> None:
        write_text(folder / f"{split}.json", json.dumps(list(predictions), ensure_ascii=False, indent=0) + "\n")

    def show(self, record: Record, prediction: Any) -> dict[str, str]:
        return {key: str(value) for key, value in record[OWN].items()} | {"student": str(prediction)}

    def origin(self) -> Origin:
        models = {"teacher": self.recipe.teacher.model, "first weights": self.recipe.student.model}
        usage = self.method.usage or f"Load it as `{self.method_type.__name__}.load` does."
        return Origin(f"A student of the task {self.recipe.task}", models, None, usage)

    def analyst(self) -> "Analyst":
        from dkd.plugin.analyst import Grader

        return Grader(self.method)


@cache
def task_of(method: type[Method[Any]]) -> type[MethodTask]:
    facts = {"method_type": method, "recipe_type": method.recipe_type, "metric": method.metric}
    return type(method.__name__, (MethodTask,), facts)
