"""Decides whether a student has tokens of its own, and so learns from its teacher's text alone."""

from functools import cache

from dkd.api import UserError, load_tokenizer, source_of_model, warn_once
from dkd.tasks.lm.checks import first_difference
from dkd.tasks.lm.recipe import LmLoss, LmRecipe
from dkd.tasks.lm.teacher_keys import LmTeacherConfig


def has_own_tokens(recipe: LmRecipe) -> bool | None:
    """Returns whether the student's tokens are not the teacher's, or None if a model is not here to tell.

    A student with the teacher's vocabulary gets the teacher's chat template, unless `student.tokenizer` is set.
    """
    if recipe.teacher.url or recipe.student.tokenizer:
        return True

    student_name = recipe.student.model
    needs_teacher_tokens = recipe.has_teacher and not recipe.teacher.replies.max_tokens
    if not student_name or needs_teacher_tokens:  # `check_student` refuses another tokenizer then.
        return False

    names = (student_name, recipe.teacher.model)
    digests = tuple(source_of_model(name, required=False, weights=False).digest for name in names)
    if None in digests:
        return None
    return _tokenizers_differ(names, digests)


@cache
def _tokenizers_differ(names: tuple[str, str], digests: tuple[str, ...]) -> bool:
    """Compares two models' tokenizers. Their `digests` keep an answer from outliving the files."""
    student_name, teacher_name = names
    return first_difference(load_tokenizer(student_name), load_tokenizer(teacher_name)) is not None


def student_recipe(recipe: LmRecipe) -> LmRecipe:
    """Returns the recipe as it is for a student with its own tokens, once the teacher's replies are in the rows.

    That is a recipe with no teacher, in which `teacher.model` only names the tokenizer.
    """
    tokenizer_name = recipe.student.tokenizer or recipe.student.model
    has_start = recipe.student.model or recipe.student.config or not recipe.teacher.url
    if not tokenizer_name or not has_start:
        raise UserError(
            "A served teacher gives the student neither weights nor a tokenizer. Set student.model, or both "
            "student.config and student.tokenizer."
        )

    start_name = None if recipe.student.config else recipe.student_start
    return recipe.model_copy(
        update={
            "teacher": LmTeacherConfig(model=tokenizer_name, template_options=recipe.teacher.template_options),
            "student": recipe.student.model_copy(update={"model": start_name}),
            "loss": recipe.loss.model_copy(update={"kl": kl_weight(recipe)}),
        }
    )


def kl_weight(recipe: LmRecipe) -> float:
    """Returns the weight of the KL term, which is 0 unless a server gives targets, and refuses a loss that needs it."""
    loss = recipe.loss
    if not loss.kl or recipe.has_served_targets:
        return loss.kl

    cause = _why_no_kl(recipe)
    if not recipe.teacher.replies.max_tokens:
        raise UserError(
            f"{cause}, so it can learn only from the teacher's replies. Set teacher.replies.max_tokens, or set "
            "loss.kl=0 to train with no teacher."
        )
    if _is_kl_set(loss):
        raise UserError(f"loss.kl is {loss.kl:g}. {cause}, so there is no KL term. Unset loss.kl, or set it to 0.")
    if not loss.ce:
        raise UserError(f"loss.ce is 0. {cause}, so there is no KL term, and no other. Set loss.ce=1.")
    return 0


def announce_no_kl(recipe: LmRecipe) -> None:
    """Tells the user if the default weight of the KL term is not used."""
    if recipe.loss.kl and not kl_weight(recipe):
        warn_once(f"{_why_no_kl(recipe)}. So it has no KL term, and learns from the teacher's text by cross-entropy.")


def _why_no_kl(recipe: LmRecipe) -> str:
    """Returns a clause that says why the teacher's distributions do not fit the student."""
    if recipe.teacher.url:
        return "The student has only a served teacher's text"
    if recipe.student.tokenizer:
        return "The student has its own tokenizer and chat template, by student.tokenizer"
    return "The student has another tokenizer than the teacher"


def _is_kl_set(loss: LmLoss) -> bool:
    """Returns whether the user has asked for a KL term.

    A recipe that dkd has written out, as for a run or a sweep, has every key. There the default counts as unset.
    """
    if loss.kl != LmLoss().kl:
        return True
    is_written_out = loss.model_fields_set == LmLoss.model_fields.keys()
    return "kl" in loss.model_fields_set and not is_written_out
