"""The columns of a translation cache."""

from dataclasses import dataclass
from pathlib import Path

from dkd.models import hub
from dkd.task import Column, RecordsColumn, TeacherSpec
from dkd.tasks.translation.data.batch import SIDES
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.outputs import OutputsColumn, taught_sides
from dkd.tasks.translation.teachers.pairs import PairsColumn, teacher_models


@dataclass
class TranslationTeacher(TeacherSpec):
    recipe: TranslationRecipe
    data: TranslationData

    def columns(self) -> list[Column]:
        sides = [] if self.recipe.cache.store == "text" else taught_sides(self.recipe)
        scored = [RecordsColumn(self.data, split) for split in self.data.splits.evaluated]
        return [PairsColumn(self.recipe, self.data), *scored, *(OutputsColumn(self.recipe, side) for side in sides)]

    def single_folder_columns(self) -> list[Column]:
        return [PairsColumn(self.recipe, self.data), *(OutputsColumn(self.recipe, side) for side in SIDES)]

    def cache_name(self) -> tuple[str, object]:
        data, teacher = self.recipe.data, Path(self.recipe.teacher.model).name
        name = f"{data.root.name if data.root else data.corpus}-{data.source}-{data.target}-{teacher}"
        return name, PairsColumn(self.recipe, self.data).settings()

    def models(self) -> list[hub.Model]:
        return list(map(hub.Model, teacher_models(self.recipe).values()))
