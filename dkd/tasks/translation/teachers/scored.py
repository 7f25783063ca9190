"""The teacher as the table that ends a run shows it."""

from dataclasses import dataclass
from typing import Any

import torch

from dkd.api import Assets, Model, Predictor, Record, ScoredTeacher, Source, UnscoredTeacher, resolve_model
from dkd.tasks.translation.models.any_translator import load_translator
from dkd.tasks.translation.recipe import TranslationRecipe


def scored_teacher(recipe: TranslationRecipe) -> ScoredTeacher | UnscoredTeacher | None:
    """Returns the teacher that the student learns from. Of several, it is the one that can do the student's task."""
    data = recipe.data
    teacher = recipe.teacher
    if recipe.learns_from_translator:
        return ScoredTranslator(recipe)
    if recipe.generates_pairs:
        reason = f"It only translates {data.target} back into {data.source}, and the student is scored the other way."
        return UnscoredTeacher(str(teacher.back_translator), reason)
    if recipe.loss.nst:
        return UnscoredTeacher(str(teacher.model), "It is a text encoder, which cannot translate.")
    return None


@dataclass
class ScoredTranslator(ScoredTeacher):
    """Runs `teacher.translator` under `transformers`, as the student's export is run.

    CTranslate2 writes the training pairs faster. But beside a student under `transformers`, its speed would say more
    about the two runtimes than about the two models.
    """

    recipe: TranslationRecipe

    def __post_init__(self) -> None:
        self.name = str(self.recipe.teacher.translator)

    def settings(self) -> dict[str, Any]:
        data = self.recipe.data
        teacher = self.recipe.teacher
        return {
            "direction": [data.source, data.target],
            "teacher.prefix": teacher.prefix,
            "teacher.beam": teacher.beam,
            "teacher.precision": teacher.precision,
        }

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {"the translator": Model(resolve_model(self.name)).source(required=required)}

    def key(self, record: Record) -> str:
        return record["source"]

    def load(self, assets: Assets, device: torch.device) -> Predictor:
        return load_translator(self.name, self.recipe, device, self.recipe.teacher.beam, length_penalty=None)
