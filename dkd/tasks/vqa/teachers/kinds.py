"""Tells a teacher's kind from its configuration, and refuses a recipe that needs more than that kind gives."""

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from dkd.api import SEEDED, UserError
from dkd.images.model_names import SEEDED_BLIP
from dkd.tasks.vqa.data.batch import TEACHER_ARRAYS
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.recipe import VqaRecipe
from dkd.tasks.vqa.teachers.base import Teacher
from dkd.tasks.vqa.teachers.blip import BlipTeacher
from dkd.tasks.vqa.teachers.image_text import ImageTextTeacher
from dkd.tasks.vqa.teachers.lxmert import LxmertTeacher


def teacher_class(name: str) -> type[Teacher]:
    """Returns the class that runs the model of this hub name or folder as a teacher."""
    teacher_type = find_teacher_class(name)
    if teacher_type is None:
        raise UserError(
            f"{name} is a {backbones.model_type(name)}. Set teacher.model to an LXMERT, a BLIP or an "
            "image-text-to-text model."
        )
    return teacher_type


def find_teacher_class(name: str) -> type[Teacher] | None:
    """Returns the class that runs the model of this hub name or folder, or None if it is of no teacher's kind."""
    if name == SEEDED:
        return LxmertTeacher
    if name == SEEDED_BLIP:
        return BlipTeacher

    model_type = backbones.model_type(name)
    if model_type == "lxmert":
        return LxmertTeacher
    if model_type == "blip":
        return BlipTeacher
    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return ImageTextTeacher
    return None


def check_teacher_fits_recipe(recipe: VqaRecipe) -> None:
    """Refuses a recipe whose student cannot start from its teacher, or whose teacher cannot give what it asks for."""
    name = recipe.teacher.model
    architecture = recipe.student.architecture
    teacher_type = teacher_class(name)
    teacher_description = f"{name} is {teacher_type.description}"

    if architecture == "lxmert" and teacher_type is not LxmertTeacher:
        raise UserError(
            f"{teacher_description}, and an lxmert student starts from an LXMERT. Set student.architecture=blip. "
            "The recipe vqa/photos has settings to start from."
        )
    if recipe.blip == name and teacher_type is not BlipTeacher:
        raise UserError(
            f"{teacher_description}, and a blip student starts from a BLIP. "
            "Set student.checkpoint=Salesforce/blip-vqa-base, loss.cls=0 and loss.object=0."
        )
    if not recipe.needs_teacher:
        return

    if teacher_type is LxmertTeacher and architecture == "blip":
        raise UserError(
            f"{teacher_description}, which cannot read a blip student's patches. Set student.architecture=lxmert."
        )
    if teacher_type is not LxmertTeacher and (recipe.teacher.fine_tune or recipe.teacher.tokenizer):
        raise UserError(
            f"{teacher_description}, which dkd cannot fine-tune. Set teacher.fine_tune=false, and no teacher.tokenizer."
        )
    if teacher_type is not ImageTextTeacher and "teacher.prompt" not in recipe.keys_at_default():
        raise UserError(f"{teacher_description}, which is asked the question alone. Leave teacher.prompt unset.")

    for term in TEACHER_ARRAYS.keys() & recipe.loss.weights():
        # Any student can learn from a teacher's answers. The other terms compare the two models' layers.
        is_comparable = term == "pred" or architecture == teacher_type.comparable_student
        if TEACHER_ARRAYS[term] not in teacher_type.array_names or not is_comparable:
            raise UserError(
                f"{teacher_description}, and gives a {architecture} student only its answers. "
                "Set loss.cls=0 and loss.object=0."
            )
