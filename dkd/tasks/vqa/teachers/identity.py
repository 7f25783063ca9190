"""Tells one teacher from another, by the recipe keys that shape it and by the files of its models.

Existing caches are named after these values, so they must not change.
"""

from collections.abc import Container
from pathlib import Path
from typing import Any

from dkd.api import SEEDED, Model, Source, digest, digest_of_models
from dkd.tasks.vqa.models.backbones import models_to_fetch
from dkd.tasks.vqa.recipe import TEACHER_LAYOUT, VqaRecipe, VqaTeacherConfig

_ORIGINAL_KEYS = frozenset(
    {
        "teacher.fine_tune",
        "teacher.seed",
        "teacher.dropout",
        "teacher.answer_embedding",
        "teacher.precision",
        "teacher.seeded.width",
        "teacher.seeded.heads",
        "teacher.seeded.feed_forward",
        "teacher.seeded.language_layers",
        "teacher.seeded.object_layers",
        "teacher.seeded.cross_layers",
        "teacher.seeded.pretrained_embedding",
        "teacher.train.steps",
        "teacher.train.epochs",
        "teacher.train.shuffle_shards",
        "teacher.train.lr",
        "teacher.train.warmup_steps",
        "teacher.train.schedule",
        "teacher.train.betas",
        "teacher.train.eps",
        "teacher.train.weight_decay",
        "teacher.train.clip_norm",
        "teacher.train.precision",
        "teacher.train.validate_every",
        "teacher.train.patience",
        "teacher.train.batch_size",
        "teacher.train.examples_per_image",
    }
)
"""These keys identify a teacher even at their defaults. Never add to them: a newer key counts only if it is set."""


def teacher_column_name(recipe: VqaRecipe) -> str:
    """Returns the name of the teacher's column. The name differs by teacher, so one cache can hold several."""
    model_names = [Path(name or "").name for name in (recipe.teacher.model, recipe.teacher.tokenizer)]
    return f"teacher-{digest([model_names, teacher_settings(recipe)])[:6]}"


def teacher_settings(recipe: VqaRecipe) -> dict[str, Any]:
    """Returns the keys under `teacher` that shape its outputs, with their values."""
    teacher = recipe.teacher
    ignored_prefixes = ["teacher.model", "teacher.tokenizer"]  # A column knows its models by their files' digests.
    ignored_prefixes += ["teacher.output", "teacher.batch_size", "teacher.check_accuracy", *TEACHER_LAYOUT]
    if not teacher.fine_tune:
        ignored_prefixes += ["teacher.train.", "teacher.dropout"]
    if not (teacher.fine_tune and teacher.answer_embedding):
        ignored_prefixes.append("teacher.answer_embedding")
    if teacher.model != SEEDED:
        ignored_prefixes.append("teacher.seeded.")
    # A key that a later release added counts only if it is set, so that existing caches keep their names.
    unset_later_keys = recipe.keys_at_default() - _ORIGINAL_KEYS

    settings = {}
    for key, value in recipe.flat().items():
        is_ignored = key in unset_later_keys or key.startswith(tuple(ignored_prefixes))
        if key.startswith("teacher.") and not is_ignored:
            settings[key] = value
    return settings


def select_settings(recipe: VqaRecipe, keys: Container[str]) -> dict[str, Any]:
    """Returns the values of these dotted keys, in the recipe's order."""
    return {key: value for key, value in recipe.flat().items() if key in keys}


def pretrained_teacher_models(teacher: VqaTeacherConfig) -> list[Model]:
    """Returns the checkpoint that the teacher starts from, and any other model that it takes its tokenizer from."""
    if teacher.tokenizer in (None, teacher.model):
        return models_to_fetch(teacher.model)
    return models_to_fetch(teacher.model, needs_tokenizer=False) + models_to_fetch(teacher.tokenizer)


def pretrained_teacher_source(teacher: VqaTeacherConfig, *, required: bool) -> Source:
    """Returns the part that the `pretrained_teacher_models` have in a column's fingerprint."""
    models_digest = pretrained_teacher_digest(teacher, required=required)
    return Source.absent() if models_digest is None else Source(models_digest)


def pretrained_teacher_digest(teacher: VqaTeacherConfig, *, required: bool) -> str | None:
    """Returns the digest of the `pretrained_teacher_models`, or None if they are absent and not `required`."""
    return digest_of_models(pretrained_teacher_models(teacher), required=required)
