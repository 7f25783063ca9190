"""A method's `TeacherSpec`: the columns of its cache, and its teacher for the table that ends a run."""

from pathlib import Path

from dkd.sdk.method.data import MethodData
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.method.scored_teacher import MethodScoredTeacher
from dkd.sdk.method.teacher import TeacherColumn, TokensColumn
from dkd.sdk.models import hub
from dkd.sdk.scored_models import ScoredTeacher, UnscoredTeacher
from dkd.sdk.teacher import Column, RecordsColumn, TeacherSpec


class MethodTeacher(TeacherSpec):
    """Lists the columns of a method's cache."""

    def __init__(self, method: Hooks, data: MethodData) -> None:
        self.method = method
        self.recipe = method.recipe
        self.data = data

    def columns(self) -> list[Column]:
        columns: list[Column] = [TeacherColumn(self.method, self.data)]
        for split in self.data.splits.evaluated:
            columns.append(RecordsColumn(self.data, split))
        if self.method.token_terms or self.method.recipe.train.batch_tokens:
            columns.append(TokensColumn(self.method, self.data))
        return columns

    def single_folder_columns(self) -> list[Column]:
        return [TeacherColumn(self.method, self.data)]

    def cache_name(self) -> tuple[str, object]:
        recipe = self.method.recipe
        corpus_name = self.data.folder.name or recipe.task
        teacher_name = Path(recipe.teacher.model).name
        settings = TeacherColumn(self.method, self.data).settings()
        return f"{corpus_name}-{teacher_name}", settings

    def models(self) -> list[hub.Model]:
        return [hub.Model(self.method.recipe.teacher.model, needs_tokenizer=False)]

    def scored_teacher(self) -> ScoredTeacher | UnscoredTeacher:
        if type(self.method).teacher_predictions is Hooks.teacher_predictions:
            reason = "It is not scored, since the task's method has no `teacher_predictions`."
            return UnscoredTeacher(self.method.recipe.teacher.model, reason)
        return MethodScoredTeacher(self.method, TeacherColumn(self.method, self.data))
