"""Tells a teacher's kind from its configuration, and refuses a recipe that needs more than it gives."""

from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from dkd.config.recipe import SEEDED, SEEDED_BLIP
from dkd.errors import UserError
from dkd.tasks.vqa.data.batch import TEACHER_ARRAYS
from dkd.tasks.vqa.models.backbones import model_type
from dkd.tasks.vqa.recipe import VqaRecipe
from dkd.tasks.vqa.teachers.base import Teacher
from dkd.tasks.vqa.teachers.blip import BlipTeacher
from dkd.tasks.vqa.teachers.image_text import ImageTextTeacher
from dkd.tasks.vqa.teachers.lxmert import LxmertTeacher

_BY_MODEL_TYPE: dict[str, type[Teacher]] = dict.fromkeys(MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, ImageTextTeacher)
_BY_MODEL_TYPE |= {"lxmert": LxmertTeacher, "blip": BlipTeacher}


def kind_of(name: str) -> type[Teacher]:
    found = {SEEDED: "lxmert", SEEDED_BLIP: "blip"}.get(name) or model_type(name)
    if found not in _BY_MODEL_TYPE:
        raise UserError(f"{name} is a {found}. Set teacher.model to an LXMERT, a BLIP or an image-text-to-text model.")
    return _BY_MODEL_TYPE[found]


def refuse_unfit(recipe: VqaRecipe) -> None:
    name, student = recipe.teacher.model, recipe.student.architecture
    kind = kind_of(name)
    found, start = f"{name} is {kind.title}", "The recipe vqa/photos has settings to start from."
    if kind is not LxmertTeacher and student == "lxmert":
        raise UserError(f"{found}, and an lxmert student starts from an LXMERT. Set student.architecture=blip. {start}")
    if recipe.blip == name and kind is not BlipTeacher:
        raise UserError(
            f"{found}, and a blip student starts from a BLIP. Set student.checkpoint=Salesforce/blip-vqa-base, "
            "loss.cls=0 and loss.object=0."
        )
    if not recipe.needs_teacher:
        return
    if kind is LxmertTeacher and student == "blip":
        raise UserError(f"{found}, which cannot read a blip student's patches. Set student.architecture=lxmert.")
    if kind is not LxmertTeacher and (recipe.teacher.fine_tune or recipe.teacher.tokenizer):
        raise UserError(f"{found}, which is used as it is. Set teacher.fine_tune=false, and no teacher.tokenizer.")
    if kind is not ImageTextTeacher and "teacher.prompt" not in recipe.keys_at_default():
        raise UserError(f"{found}, which is asked the question alone. Leave teacher.prompt unset.")
    for term in TEACHER_ARRAYS.keys() & recipe.loss.weights():
        if TEACHER_ARRAYS[term] not in kind.outputs or (term != "pred" and student != kind.student):
            raise UserError(
                f"{found}, and gives a {student} student only its answers. Set loss.cls=0 and loss.object=0."
            )
