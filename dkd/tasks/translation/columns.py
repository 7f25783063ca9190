"""Which text a recipe trains on, and what its columns are called.

A column's name has a digest of the settings in which students differ, so that one cache can serve them all.
"""

from pathlib import Path
from typing import Any, NamedTuple

from dkd.io import digests
from dkd.tasks.translation.recipe import TranslationRecipe

_USUAL_VOCABULARY_SIZE = 8000


class Generated(NamedTuple):
    """The teacher's translations of one text."""

    text: str
    is_backward: bool
    lines: int | None
    """The first so many, or all."""
    model: str
    weight: float

    def settings(self, recipe: TranslationRecipe) -> dict[str, Any]:
        teacher, languages = recipe.teacher, [recipe.data.source, recipe.data.target]
        return {
            "text": self.text,
            "lines": self.lines,
            "direction": languages[::-1] if self.is_backward else languages,
            "teacher.prefix": None if self.is_backward else teacher.prefix,
            "teacher.beam": teacher.beam,
            "teacher.quantize": teacher.quantize,
        }

    def name(self, recipe: TranslationRecipe) -> str:
        return f"translations-{_digest([_model_name(self.model), self.settings(recipe)])}.{self.text.replace('/', '.')}"


def generated_texts(recipe: TranslationRecipe) -> list[Generated]:
    data, teacher = recipe.data, recipe.teacher
    if not recipe.generates:
        return []
    texts = []
    for name, weight in (dict.fromkeys(data.monolingual, 1.0) | data.real).items() if teacher.translator else ():
        lines = data.max_pairs if name == data.train and name not in data.monolingual else None
        texts.append(Generated(name, False, lines, str(teacher.translator), weight))
    backward = str(teacher.back_translator or teacher.translator)
    return [*texts, *(Generated(name, True, None, backward, 1) for name in dict.fromkeys(data.back_translate))]


def own_vocabulary_size(recipe: TranslationRecipe) -> int | None:
    """None where the student takes an export's vocabulary, or a teacher's pieces."""
    has_pieces = recipe.student.start or recipe.loss.kd or recipe.teacher.model
    return recipe.student.vocabulary_size or (None if has_pieces else _USUAL_VOCABULARY_SIZE)


def cuts_targets_as_the_translator(recipe: TranslationRecipe) -> bool:
    """NST on the target side needs the student's own tokens. `loss.kd` then skips a target that they cut otherwise."""
    return bool(recipe.loss.kd) and not (recipe.student.bidirectional and recipe.loss.nst)


def pairs_variant(recipe: TranslationRecipe) -> dict[str, Any]:
    """How its pairs differ from the plain training split in the text encoder's pieces."""
    data, student, kd = recipe.data, recipe.student, recipe.loss.kd
    settings = {
        "data.corpora": list(data.real)[1:],
        "data.max_pairs": data.max_pairs,
        "data.exclude_duplicates": data.exclude_duplicates,
        "data.max_length_ratio": data.max_length_ratio,
        "the generated pairs": [one.name(recipe) for one in generated_texts(recipe)],
        "student.vocabulary_size": own_vocabulary_size(recipe),
        "student.start": student.start and _model_name(str(student.start)),
        "the translator's pieces": kd and [_model_name(str(recipe.teacher.translator)), student.trim_vocabulary],
        "the translator's cuts": cuts_targets_as_the_translator(recipe),
    }
    return {key: value for key, value in settings.items() if value}


def pairs_name(recipe: TranslationRecipe) -> str:
    return f"pairs{_variant_suffix(recipe)}"


def outputs_name(recipe: TranslationRecipe, side: str) -> str:
    precision = "" if recipe.teacher.precision == "fp32" else f"-{recipe.teacher.precision}"
    return f"{side}_{recipe.cache.store}{precision}{_variant_suffix(recipe)}"


def distributions_settings(recipe: TranslationRecipe) -> dict[str, Any]:
    return {f"teacher.{key}": getattr(recipe.teacher, key) for key in ("top_k", "tail_samples", "precision", "prefix")}


def distributions_name(recipe: TranslationRecipe) -> str:
    return f"distributions-{_digest([pairs_variant(recipe), distributions_settings(recipe)])}"


def _variant_suffix(recipe: TranslationRecipe) -> str:
    return f"-{_digest([variant])}" if (variant := pairs_variant(recipe)) else ""


def _model_name(name: str) -> str:
    """The same on every machine. Every export's folder is called `model`, so it goes by its run's name."""
    path = Path(name)
    return path.parent.name if path.name == "model" else path.name


def _digest(values: list[object]) -> str:
    return digests.of_values(values)[:6]
