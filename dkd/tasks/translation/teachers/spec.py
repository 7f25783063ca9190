"""Lists the columns of a translation recipe's cache, and the models that fill them."""

from dataclasses import dataclass
from pathlib import Path

from dkd.api import Assets, Column, Model, RecordsColumn, ScoredTeacher, TeacherSpec, UnscoredTeacher, resolve_model
from dkd.tasks.translation.columns import generated_texts, pairs_variant
from dkd.tasks.translation.data.batch import SIDES
from dkd.tasks.translation.data.spec import TranslationData
from dkd.tasks.translation.models.start import check_start_export
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers.distributions import DistributionsColumn
from dkd.tasks.translation.teachers.outputs import OutputsColumn, nst_sides
from dkd.tasks.translation.teachers.pairs import PairsColumn, base_settings, teacher_models
from dkd.tasks.translation.teachers.scored import scored_teacher
from dkd.tasks.translation.teachers.shared_pieces import translator_of
from dkd.translate.line_translator import TranslatorExport


@dataclass
class TranslationTeacher(TeacherSpec):
    """The teacher spec of the translation task."""

    recipe: TranslationRecipe
    data: TranslationData

    def columns(self) -> list[Column]:
        recipe = self.recipe
        pairs = self._pairs_column()

        columns: list[Column] = [*pairs.translations_columns, pairs]
        columns += [RecordsColumn(self.data, split) for split in self.data.splits.evaluated]
        if recipe.cache.store != "text":
            columns += [OutputsColumn(recipe, side) for side in nst_sides(recipe)]
        if recipe.loss.kd:
            columns.append(DistributionsColumn(recipe))
        return columns

    def single_folder_columns(self) -> list[Column]:
        """Returns the columns that a cache of format 1 had in its one folder. It could hold only the plain pairs."""
        if pairs_variant(self.recipe):
            return []
        return [self._pairs_column(), *(OutputsColumn(self.recipe, side) for side in SIDES)]

    def cache_name(self) -> tuple[str, object]:
        """Returns a readable name for the cache's folder, and the settings that tell it from others of that name."""
        data = self.recipe.data
        corpus_name = self.data.corpus.files.root_folder.name if data.root or data.hub else data.corpus
        name = f"{corpus_name}-{data.source}-{data.target}"
        if self.recipe.teacher.model:
            name += f"-{Path(self.recipe.teacher.model).name}"
        return name, base_settings(self.recipe, self.data)

    def models(self) -> list[Model]:
        """Returns every teacher once. It refuses an export of dkd's that stock `transformers` cannot run."""
        names = [resolve_model(text.model) for text in generated_texts(self.recipe)]
        names += teacher_models(self.recipe).values()

        models = []
        for name in dict.fromkeys(names):
            if TranslatorExport.exists_in(Path(name)):
                TranslatorExport.check_transformers_model(Path(name))
            models.append(Model(name))
        return models

    def check(self, assets: Assets | None) -> None:
        """Checks every direction of translation, and the student's start, before the first text is translated."""
        for column in self._pairs_column().translations_columns:
            column.model.check()
        if self.recipe.loss.kd:
            translator_of(self.recipe).check()
        check_start_export(self.recipe)

    def scored_teacher(self) -> ScoredTeacher | UnscoredTeacher | None:
        return scored_teacher(self.recipe)

    def _pairs_column(self) -> PairsColumn:
        return PairsColumn(self.recipe, self.data, self.folder)
