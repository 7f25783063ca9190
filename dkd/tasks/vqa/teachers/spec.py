"""The teacher spec of the VQA task: the columns of its cache, and the run that fine-tunes its teacher."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dkd.api import SEEDED, Assets, Column, Model, NotDownloaded, TeacherSpec, UserError
from dkd.images.blip import blip_config
from dkd.tasks.vqa.data.columns import COVERAGE, QUESTIONS, UNANSWERED, QuestionsColumn, TextColumn, text_column
from dkd.tasks.vqa.data.generated import MADE
from dkd.tasks.vqa.data.spec import VqaData
from dkd.tasks.vqa.models.backbones import check_loss_layers_and_heads, lxmert_config, models_to_fetch
from dkd.tasks.vqa.models.blip.network import check_student_fits_blip
from dkd.tasks.vqa.recipe import ENGLISH, PSEUDO_LABELLED, TRAIN, VALIDATION, VqaLossConfig, VqaRecipe, VqaStudentConfig
from dkd.tasks.vqa.teachers.bridge import BridgeColumn
from dkd.tasks.vqa.teachers.column import TeacherColumn
from dkd.tasks.vqa.teachers.free_answers import FreeAnswersColumn
from dkd.tasks.vqa.teachers.identity import pretrained_teacher_models, teacher_column_name
from dkd.tasks.vqa.teachers.kinds import check_teacher_fits_recipe, teacher_class
from dkd.tasks.vqa.teachers.lxmert import LxmertTeacher
from dkd.tasks.vqa.teachers.scored import VqaScoredTeacher
from dkd.tasks.vqa.teachers.text_states import TextStatesColumn


@dataclass
class VqaTeacher(TeacherSpec):
    """Describes a VQA cache to the engine. In each of its columns, a sample is one image."""

    recipe: VqaRecipe
    data: VqaData

    shared_folders = (MADE,)

    @cached_property
    def column(self) -> TeacherColumn:
        """Returns the column of the teacher's outputs."""
        run_folder = self.recipe.teacher.output
        if run_folder is None:
            # `teacher.precision` does not affect fine-tuning, so teachers that differ only in it share one run.
            run_folder = self.folder() / f"{teacher_column_name(self._recipe_with_fp32_teacher())}.run"
        return TeacherColumn(self.recipe, self.data.corpus, run_folder)

    def text_states_columns(self) -> list[TextStatesColumn]:
        if not self.recipe.cache.text_states:
            return []
        return [TextStatesColumn(self.recipe, self.data.corpus, language) for language in self.recipe.data.languages]

    def columns(self) -> list[Column]:
        recipe = self.recipe
        corpus = self.data.corpus
        columns: list[Column] = [self.data.regions_column]

        read_free_answers = None
        if recipe.teacher_adds_answers:
            free_answers = FreeAnswersColumn(recipe, corpus)
            read_free_answers = free_answers.read_answers
            columns.append(free_answers)
        columns.append(QuestionsColumn(recipe, corpus, read_free_answers))

        languages = recipe.data.scored
        if recipe.needs_teacher:  # The teacher reads English, whether or not the student does.
            languages = list(dict.fromkeys([ENGLISH, *languages]))
        columns += [TextColumn(corpus, language) for language in languages]

        if recipe.needs_teacher:
            columns.append(self.column)
        if recipe.blip:
            columns.append(BridgeColumn(recipe, corpus))
        columns += self.text_states_columns()
        return columns

    def scored_teacher(self) -> VqaScoredTeacher | None:
        return VqaScoredTeacher(self.column) if self.recipe.needs_teacher else None

    def models(self) -> list[Model]:
        recipe = self.recipe
        models = []
        if recipe.needs_teacher or recipe.teacher_adds_answers:
            models += pretrained_teacher_models(recipe.teacher)
        if recipe.needs_teacher and recipe.teacher.fine_tune:
            models += models_to_fetch(recipe.teacher.answer_embedding)
        if not recipe.data.regions:
            models += models_to_fetch(recipe.extractor, needs_tokenizer=False)
        return models

    def cache_name(self) -> tuple[str, object]:
        """Returns the cache's readable name, and the settings whose digest follows it.

        Existing caches are found by that digest, so the order is fixed, and a later setting counts only if it is set.
        """
        data = self.recipe.data
        files = [*data.train, *data.test, data.holdout_from, data.answers]
        files += data.regions or [self.recipe.extractor]
        file_names = [Path(file or "").name.removesuffix(".gz") for file in files]
        translation_patterns = [data.train_translations, data.test_translations]

        settings = [
            file_names,
            translation_patterns,
            self.data.regions_column.settings(),
            data.answer_count,
            data.max_words,
        ]
        settings += sorted(data.complete)
        settings += [value for value in (data.validation, data.validation_translations, data.columns) if value]
        if self.recipe.teacher_adds_answers:
            teacher = self.recipe.teacher
            settings += [Path(teacher.model).name, teacher.prompt, teacher.precision]

        return f"{self.data.corpus.name}-vqa", settings

    def training_recipe(self) -> VqaRecipe | None:
        """Returns the recipe that fine-tunes the teacher on the English questions, if that is needed.

        Nothing of the student's goes into it, so that every student finds the same finished run.
        """
        recipe = self._recipe_with_fp32_teacher()
        if not (recipe.needs_teacher and recipe.teacher.fine_tune):
            return None

        # The teacher is fine-tuned as a student that is a whole LXMERT, with every layer trainable.
        teacher_as_student = VqaStudentConfig(
            start="base",
            text_encoder=None,
            text_layers_trained=None,
            object_layers_trained=None,
            dropout=recipe.teacher.dropout,
            answer_embedding=recipe.teacher.answer_embedding,
        )
        changes = {
            "output": self.column.run_folder,
            "seed": recipe.teacher.seed,
            "data": recipe.data.model_copy(update={"languages": [ENGLISH], "zero_shot": []}),
            "cache": recipe.cache.model_copy(update={"dir": self.folder(), "text_states": False}),
            "student": teacher_as_student,
            "loss": VqaLossConfig(cls=0, object=0, pred=0),
            "train": recipe.teacher.train,
        }
        return recipe.model_copy(update=changes)

    def _recipe_with_fp32_teacher(self) -> VqaRecipe:
        """Returns the recipe with the default `teacher.precision`, since that has no part in the teacher's run."""
        teacher = self.recipe.teacher.model_copy(update={"precision": "fp32"})
        return self.recipe.model_copy(update={"teacher": teacher})

    def check(self, assets: Assets | None) -> None:
        """Checks the models before there is a cache, or, given a cache's `assets`, its answers and languages."""
        if assets:
            self._check_answers(assets)
            self._check_languages(assets)
        else:
            self._check_models()

    def _check_models(self) -> None:
        """Refuses models that do not fit the recipe, before any work on the images or any training of the teacher."""
        recipe = self.recipe
        teacher_name = recipe.teacher.model
        if recipe.student.architecture == "vl-bert" and recipe.student.checkpoint:
            from dkd.tasks.vqa.models.vl_bert import read_checkpoint

            read_checkpoint(recipe.student.checkpoint)  # It is read only so that a wrong file is refused now.

        with suppress(NotDownloaded):  # A model that is absent is reported later, by whatever needs it.
            student_starts_from_teacher = recipe.student.architecture == "lxmert" or recipe.blip == teacher_name
            if recipe.needs_teacher or student_starts_from_teacher:
                check_teacher_fits_recipe(recipe)

            if recipe.blip:
                config = blip_config(recipe.blip)
                check_student_fits_blip(recipe.blip, config, recipe.student.blip)
                num_layers = recipe.student.blip.layers or config.text_config.num_hidden_layers
                check_loss_layers_and_heads(recipe, num_layers, config.text_config.num_attention_heads)
            elif recipe.needs_teacher and teacher_name != SEEDED and teacher_class(teacher_name) is LxmertTeacher:
                config = lxmert_config(teacher_name)
                check_loss_layers_and_heads(recipe, config.x_layers, config.num_attention_heads)

    def _check_answers(self, assets: Assets) -> None:
        """Refuses a training or validation split with no gold answer, unless the teacher's answers can stand in."""
        recipe = self.recipe
        path = assets[QUESTIONS] / UNANSWERED
        unanswered_splits = json.loads(path.read_bytes()) if path.exists() else []

        if TRAIN in unanswered_splits and (not recipe.loss.pred or recipe.teacher.fine_tune):
            raise UserError(
                "No training question has an answer, so only a teacher that is not fine-tuned can train the head. "
                "Add answers, or set teacher.fine_tune=false and loss.pred above 0."
            )
        if VALIDATION in unanswered_splits and not recipe.has_pseudo_labels:
            raise UserError(
                f"No validation question has an answer. Add some, or use a teacher with train.metric={PSEUDO_LABELLED}."
            )

    def _check_languages(self, assets: Assets) -> None:
        """Refuses languages that lack the questions for training or validation, and warns of those with no test."""
        data = self.recipe.data
        question_counts = self._question_counts(assets)

        for language in data.languages:
            if not question_counts[language][TRAIN]:
                raise UserError(f"No training question is in {language}. Add some, or move it to data.zero_shot.")

        validated_languages = [language for language in data.scored if question_counts[language][VALIDATION]]
        if not any(language in validated_languages for language in data.languages):
            raise UserError(
                f"No held-out image has a question in {' or '.join(data.languages)}, so there is nothing to validate "
                "on. Set data.holdout_from to a file of the translated questions, or check "
                "data.validation_translations."
            )

        metric = self.recipe.train.metric
        if metric and metric not in [*data.score_names(validated_languages), PSEUDO_LABELLED]:
            raise UserError(f"train.metric is {metric}, and no validation question counts towards that.")

        self.warn_of_untested_languages(assets)

    def warn_of_untested_languages(self, assets: Assets) -> None:
        """Warns of the scored languages that have no test questions in the cache with these assets."""
        untested_languages = []
        for language, counts in self._question_counts(assets).items():
            if counts.get(self.recipe.data.test_name) == 0:  # With no test split, `get` gives None.
                untested_languages.append(language)
        self.data.warn_untested(untested_languages)

    def _question_counts(self, assets: Assets) -> dict[str, dict[str, int]]:
        """Returns the number of questions in each scored language, by split."""
        paths = {language: assets[text_column(language)] / COVERAGE for language in self.recipe.data.scored}
        return {language: json.loads(path.read_bytes()) for language, path in paths.items()}
