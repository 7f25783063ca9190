"""Says which text a recipe trains on, and what its columns are called.

A column's name has a digest of the settings in which students differ, so that one cache can serve them all. These
names and settings are stored in caches, and must not change.
"""

from pathlib import Path
from typing import Any, NamedTuple

from dkd.api import digest
from dkd.tasks.translation.recipe import TranslationRecipe

_DEFAULT_VOCABULARY_SIZE = 8000


class GeneratedText(NamedTuple):
    """One text that a teacher translates, so that the student can train on the resulting pairs."""

    text: str
    """The text's name in the corpus, such as `train`."""
    is_backward: bool
    """Whether the text is in the target language, and is translated back into the source language."""
    max_lines: int | None
    """How many of the first lines are translated. None stands for all."""
    model: str
    """The translator, as the recipe names it."""
    weight: float
    """How often its pairs come in an epoch, before `data.generated_weight` is applied."""

    def settings(self, recipe: TranslationRecipe) -> dict[str, Any]:
        """Returns the settings that shape the translations."""
        data = recipe.data
        teacher = recipe.teacher
        return {
            "text": self.text,
            "lines": self.max_lines,
            "direction": [data.target, data.source] if self.is_backward else [data.source, data.target],
            "teacher.prefix": None if self.is_backward else teacher.prefix,
            "teacher.beam": teacher.beam,
            "teacher.quantize": teacher.quantize,
        }

    def column_name(self, recipe: TranslationRecipe) -> str:
        """Returns the name of the column that holds the translations."""
        variant = _short_digest([_portable_model_name(self.model), self.settings(recipe)])
        return f"translations-{variant}.{self.text.replace('/', '.')}"


def generated_texts(recipe: TranslationRecipe) -> list[GeneratedText]:
    """Returns the texts that teachers translate for a recipe, in the order in which their pairs are stored."""
    if not recipe.generates_pairs:
        return []
    data = recipe.data
    teacher = recipe.teacher

    texts = []
    if teacher.translator:
        # The translator translates the monolingual texts, and the source side of each real corpus.
        weights = dict.fromkeys(data.monolingual, 1.0) | data.real_corpora
        for name, weight in weights.items():
            max_lines = None
            if name in data.monolingual:
                max_lines = data.max_monolingual
            elif name == data.train:
                max_lines = data.max_pairs
            texts.append(
                GeneratedText(
                    name, is_backward=False, max_lines=max_lines, model=str(teacher.translator), weight=weight
                )
            )

    back_translator = str(teacher.back_translator or teacher.translator)
    for name in dict.fromkeys(data.back_translate):
        texts.append(
            GeneratedText(name, is_backward=True, max_lines=data.max_monolingual, model=back_translator, weight=1)
        )
    return texts


def bpe_vocabulary_size(recipe: TranslationRecipe) -> int | None:
    """Returns the size of the vocabulary to learn by BPE, or None if the student takes an export's or a teacher's."""
    if recipe.student.vocabulary_size:
        return recipe.student.vocabulary_size
    takes_a_vocabulary = recipe.student.start or recipe.loss.kd or recipe.teacher.model
    return None if takes_a_vocabulary else _DEFAULT_VOCABULARY_SIZE


def uses_translator_segmentation(recipe: TranslationRecipe) -> bool:
    """Returns whether each target is stored in just the tokens that the translator cuts it into, as `loss.kd` needs.

    NST on the target side needs the student's own segmentation. `loss.kd` then skips a target where the two differ.
    """
    has_nst_on_targets = recipe.student.bidirectional and recipe.loss.nst
    return bool(recipe.loss.kd) and not has_nst_on_targets


def pairs_variant(recipe: TranslationRecipe) -> dict[str, Any]:
    """Returns the settings in which a recipe's pairs differ from the plain pairs, for which the result is empty.

    The plain pairs are the whole training split and nothing else, in a vocabulary of the text encoder's pieces.
    """
    data = recipe.data
    student = recipe.student

    translator_pieces = None
    if recipe.loss.kd:
        translator_pieces = [_portable_model_name(str(recipe.teacher.translator)), student.trim_vocabulary]

    settings = {
        "data.corpora": list(data.real_corpora)[1:],  # The first is the training split.
        "data.max_pairs": data.max_pairs,
        "data.exclude_duplicates": data.exclude_duplicates,
        "data.max_length_ratio": data.max_length_ratio,
        "the generated pairs": [text.column_name(recipe) for text in generated_texts(recipe)],
        "student.vocabulary_size": bpe_vocabulary_size(recipe),
        "student.start": _portable_model_name(str(student.start)) if student.start else None,
        "the translator's pieces": translator_pieces,
        "the translator's cuts": uses_translator_segmentation(recipe),
    }
    # A setting that is off is left out, so that the plain pairs have none.
    return {key: value for key, value in settings.items() if value}


def pairs_name(recipe: TranslationRecipe) -> str:
    """Returns the name of the column of training pairs."""
    return f"pairs{_variant_suffix(recipe)}"


def outputs_name(recipe: TranslationRecipe, side: str) -> str:
    """Returns the name of the column of the text encoder's outputs for the pairs' `source` or `target` side."""
    precision_suffix = "" if recipe.teacher.precision == "fp32" else f"-{recipe.teacher.precision}"
    return f"{side}_{recipe.cache.store}{precision_suffix}{_variant_suffix(recipe)}"


def distributions_settings(recipe: TranslationRecipe) -> dict[str, Any]:
    """Returns the settings that shape the translator's next-token distributions."""
    teacher = recipe.teacher
    return {
        "teacher.top_k": teacher.top_k,
        "teacher.tail_samples": teacher.tail_samples,
        "teacher.precision": teacher.precision,
        "teacher.prefix": teacher.prefix,
    }


def distributions_name(recipe: TranslationRecipe) -> str:
    """Returns the name of the column of the translator's next-token distributions."""
    return f"distributions-{_short_digest([pairs_variant(recipe), distributions_settings(recipe)])}"


def _variant_suffix(recipe: TranslationRecipe) -> str:
    variant = pairs_variant(recipe)
    return f"-{_short_digest([variant])}" if variant else ""


def _portable_model_name(name: str) -> str:
    """Returns a name that is the same on every machine. An export's folder is `model`, so it gets its run's name."""
    path = Path(name)
    return path.parent.name if path.name == "model" else path.name


def _short_digest(values: list[object]) -> str:
    return digest(values)[:6]
