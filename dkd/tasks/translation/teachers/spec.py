"""The columns of a translation cache."""

from dataclasses import dataclass
from pathlib import Path

from dkd.sdk.models import hub
from dkd.sdk.models.exports import DESCRIPTION, place_of
from dkd.sdk.teacher import Assets, Column, RecordsColumn, TeacherSpec
from dkd.tasks.translation.columns import generated_texts, pairs_variant
from dkd.tasks.translation.data.batch import SIDES
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.models.start import refuse_other_student
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.distributions import DistributionsColumn
from dkd.tasks.translation.teachers.outputs import OutputsColumn, taught_sides
from dkd.tasks.translation.teachers.pairs import PairsColumn, base_settings, teacher_models
from dkd.tasks.translation.teachers.shared_pieces import translator_of
from dkd.translate.line_translator import Description


@dataclass
class TranslationTeacher(TeacherSpec):
    recipe: TranslationRecipe
    data: TranslationData

    def columns(self) -> list[Column]:
        recipe, pairs = self.recipe, PairsColumn(self.recipe, self.data, self.folder)
        scored = [RecordsColumn(self.data, split) for split in self.data.splits.evaluated]
        outputs = [OutputsColumn(recipe, side) for side in taught_sides(recipe) if recipe.cache.store != "text"]
        return [*pairs.generated, pairs, *scored, *outputs, *([DistributionsColumn(recipe)] if recipe.loss.kd else [])]

    def single_folder_columns(self) -> list[Column]:
        if pairs_variant(self.recipe):
            return []
        return [PairsColumn(self.recipe, self.data, self.folder), *(OutputsColumn(self.recipe, side) for side in SIDES)]

    def cache_name(self) -> tuple[str, object]:
        data, encoder = self.recipe.data, self.recipe.teacher.model
        name = f"{data.root.name if data.root else data.corpus}-{data.source}-{data.target}"
        return f"{name}-{Path(encoder).name}" if encoder else name, base_settings(self.recipe, self.data)

    def models(self) -> list[hub.Model]:
        translators = [place_of(text.model) for text in generated_texts(self.recipe)]
        names = dict.fromkeys([*translators, *teacher_models(self.recipe).values()])
        for export in (Path(name) for name in names if Path(name, DESCRIPTION).is_file()):
            Description.of_stock(export)
        return list(map(hub.Model, names))

    def check(self, assets: Assets | None) -> None:
        """Every direction, before the first is translated."""
        for column in PairsColumn(self.recipe, self.data, self.folder).generated:
            column.model.check()
        if self.recipe.loss.kd:
            translator_of(self.recipe).check()
        refuse_other_student(self.recipe)
