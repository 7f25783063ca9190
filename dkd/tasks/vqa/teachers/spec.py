"""The columns of a VQA cache, and the run that trains its teacher."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dkd.cache.format import stored_inputs
from dkd.config.recipe import SEEDED, is_seeded
from dkd.errors import UserError
from dkd.images.blip import blip_config
from dkd.sdk.models import hub
from dkd.sdk.teacher import Assets, Column, TeacherSpec
from dkd.tasks.vqa.data.columns import (
    COVERAGE,
    QUESTIONS,
    REGIONS,
    UNANSWERED,
    QuestionsColumn,
    TextColumn,
    text_column,
)
from dkd.tasks.vqa.data.generated import MADE
from dkd.tasks.vqa.data.spec import VqaData
from dkd.tasks.vqa.models.backbones import lxmert_config, refuse_out_of_range
from dkd.tasks.vqa.models.blip.network import refuse_larger
from dkd.tasks.vqa.recipe import ENGLISH, PSEUDO_LABELLED, TRAIN, VALIDATION, VqaLossConfig, VqaRecipe, VqaStudentConfig
from dkd.tasks.vqa.teachers.bridge import BridgeColumn
from dkd.tasks.vqa.teachers.column import TeacherColumn, column_name
from dkd.tasks.vqa.teachers.free_answers import FreeAnswersColumn
from dkd.tasks.vqa.teachers.kinds import kind_of, refuse_unfit
from dkd.tasks.vqa.teachers.lxmert import LxmertTeacher
from dkd.tasks.vqa.teachers.text_states import TextStatesColumn


@dataclass
class VqaTeacher(TeacherSpec):
    recipe: VqaRecipe
    data: VqaData

    shared_folders = (MADE,)

    def models(self) -> list[hub.Model]:
        recipe = self.recipe
        wanted = base_models(recipe) if recipe.needs_teacher or recipe.teacher_adds_answers else []
        if recipe.needs_teacher and recipe.teacher.fine_tune:
            wanted += real_models((recipe.teacher.answer_embedding, True))
        return wanted if recipe.data.regions else wanted + real_models((recipe.extractor, False))

    @cached_property
    def column(self) -> TeacherColumn:
        run = self.recipe.teacher.output or self.folder() / f"{column_name(self._for_training)}.run"
        return TeacherColumn(self.recipe, self.data.corpus, run)

    @property
    def _for_training(self) -> VqaRecipe:
        """The precision of the teacher's cached outputs has no part in its training."""
        return self.recipe.model_copy(update={"teacher": self.recipe.teacher.model_copy(update={"precision": "fp32"})})

    def columns(self) -> list[Column]:
        taught = self.recipe.needs_teacher
        languages = dict.fromkeys(([ENGLISH] if taught else []) + self.recipe.data.scored)
        texts = [TextColumn(self.data.corpus, language) for language in languages]
        free = [FreeAnswersColumn(self.recipe, self.data.corpus)] if self.recipe.teacher_adds_answers else []
        questions = QuestionsColumn(self.recipe, self.data.corpus, free[0].answers if free else None)
        bridge = [BridgeColumn(self.recipe, self.data.corpus)] if self.recipe.blip else []
        outputs = [self.column] if taught else []
        return [self.data.regions, *free, questions, *texts, *outputs, *bridge, *self.states()]

    def states(self) -> list[TextStatesColumn]:
        languages = self.recipe.data.languages if self.recipe.cache.text_states else []
        return [TextStatesColumn(self.recipe, self.data.corpus, language) for language in languages]

    def cache_name(self) -> tuple[str, object]:
        data = self.recipe.data
        files = [*data.train, *data.test, data.holdout_from, data.answers, *(data.regions or [self.recipe.extractor])]
        names = [Path(name or "").name.removesuffix(".gz") for name in files]
        patterns = [data.train_translations, data.test_translations]
        shaping = [names, patterns, self.data.regions.settings(), data.answer_count, data.max_words]
        shaping += sorted(data.complete)
        shaping += [one for one in (data.validation, data.validation_translations, data.columns) if one]
        if self.recipe.teacher_adds_answers:
            teacher = self.recipe.teacher
            shaping += [Path(teacher.model).name, teacher.prompt, teacher.precision]
        return f"{data.root.name if data.root else data.corpus}-vqa", shaping

    def folder(self) -> Path:
        """An edited test file gets a cache beside the first, from which the teacher's work is then taken."""
        usual, corpus, test = super().folder(), self.data.corpus, self.recipe.data.test
        stored = None if self.recipe.cache.dir else stored_inputs(usual / REGIONS)
        if not (stored and test and all(map(corpus.find, test))):
            return usual
        digest = corpus.digest(map(corpus.file, test), with_languages=True)
        return usual if stored.sources["data.test"].digest == digest else usual.with_name(f"{usual.name}-{digest[:6]}")

    def check(self, assets: Assets | None) -> None:
        if assets:
            self._check_answers(assets)
            self._check_languages(assets)
        else:
            self._check_models()

    def _check_models(self) -> None:
        """Now, and not after the images' features or the teacher's training. A model that is absent is named later."""
        recipe, name = self.recipe, self.recipe.teacher.model
        if recipe.student.architecture == "vl-bert" and recipe.student.checkpoint:
            from dkd.tasks.vqa.models.vl_bert import read_checkpoint

            read_checkpoint(recipe.student.checkpoint)
        with suppress(hub.NotDownloaded):
            if recipe.needs_teacher or recipe.student.starts_from or recipe.blip == name:
                refuse_unfit(recipe)
            if recipe.blip:
                refuse_larger(recipe.blip, config := blip_config(recipe.blip), recipe.student.blip)
                depth = recipe.student.blip.layers or config.text_config.num_hidden_layers
                refuse_out_of_range(recipe, depth, config.text_config.num_attention_heads)
            elif recipe.needs_teacher and name != SEEDED and kind_of(name) is LxmertTeacher:
                refuse_out_of_range(recipe, (config := lxmert_config(name)).x_layers, config.num_attention_heads)

    def _check_answers(self, assets: Assets) -> None:
        path, recipe = assets[QUESTIONS] / UNANSWERED, self.recipe
        unanswered = json.loads(path.read_bytes()) if path.exists() else []
        if TRAIN in unanswered and (not recipe.loss.pred or recipe.teacher.fine_tune):
            raise UserError(
                "No training question has an answer, so only a teacher that is used as it is can train the head. "
                "Add answers, or set teacher.fine_tune=false and loss.pred above 0."
            )
        if VALIDATION in unanswered and not recipe.has_pseudo_labels:
            raise UserError(
                f"No validation question has an answer. Add some, or use a teacher with train.metric={PSEUDO_LABELLED}."
            )

    def _check_languages(self, assets: Assets) -> None:
        data, languages = self.recipe.data, self.recipe.data.languages
        coverage = {one: json.loads((assets[text_column(one)] / COVERAGE).read_bytes()) for one in data.scored}
        if untrained := [language for language in languages if not coverage[language][TRAIN]]:
            raise UserError(f"No training question is in {untrained[0]}. Add some, or move it to data.zero_shot.")
        if not any(coverage[language][VALIDATION] for language in languages):
            raise UserError(
                f"No held-out image has a question in {' or '.join(languages)}, so there is nothing to validate on. "
                "Set data.holdout_from to a file of the translated questions, or check data.validation_translations."
            )
        validated = [language for language in self.recipe.data.scored if coverage[language][VALIDATION]]
        if (metric := self.recipe.train.metric) and metric not in [*data.score_names(validated), PSEUDO_LABELLED]:
            raise UserError(f"train.metric is {metric}, and no validation question counts towards that.")
        self.data.warn_untested([language for language, splits in coverage.items() if splits.get(data.test_name) == 0])

    def training_recipe(self) -> VqaRecipe | None:
        """Nothing of the student's goes into its recipe, so that every student finds the same finished run."""
        recipe = self._for_training
        if not (recipe.needs_teacher and recipe.teacher.fine_tune):
            return None
        everything: dict[str, Any] = {"text_layers_trained": None, "object_layers_trained": None}
        own = recipe.teacher.model_dump(include={"dropout", "answer_embedding"})
        changes = {
            "output": self.column.run,
            "seed": recipe.teacher.seed,
            "data": recipe.data.model_copy(update={"languages": [ENGLISH], "zero_shot": []}),
            "cache": recipe.cache.model_copy(update={"dir": self.folder(), "text_states": False}),
            "student": VqaStudentConfig(start="base", text_encoder=None, **everything, **own),
            "loss": VqaLossConfig(cls=0, object=0, pred=0),
            "train": recipe.teacher.train,
        }
        return recipe.model_copy(update=changes)


def base_models(recipe: VqaRecipe) -> list[hub.Model]:
    """The teacher's checkpoint, and any model that it takes its tokenizer from."""
    return real_models((recipe.teacher.model, not recipe.teacher.tokenizer), (recipe.teacher.tokenizer, True))


def real_models(*wanted: tuple[str | None, bool]) -> list[hub.Model]:
    return [hub.Model(name, needs_tokenizer) for name, needs_tokenizer in wanted if name and not is_seeded(name)]
