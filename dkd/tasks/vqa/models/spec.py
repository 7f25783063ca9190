"""How a VQA student is batched, weighted, built and loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from dkd.errors import UserError
from dkd.images.features import ARRAYS
from dkd.sdk.models import hub
from dkd.sdk.student import ByExamples, CardInfo, ParameterCount, StudentSpec
from dkd.sdk.teacher import Assets, Fields
from dkd.tasks.vqa.data.batch import TEACHER_ARRAYS, states_field
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS, text_column
from dkd.tasks.vqa.models.memory import StudentSize
from dkd.tasks.vqa.models.predictor import Description, VqaPredictor
from dkd.tasks.vqa.models.student import VqaStudent, as_recipe_scores
from dkd.tasks.vqa.recipe import VqaRecipe
from dkd.tasks.vqa.teachers.spec import VqaTeacher, base_models, real_models

_USAGE = """```python
# It needs only torch, transformers and Pillow.
import sys
sys.path.insert(0, FOLDER)
from vqa_student.model import VqaModel

{asking}
```

With dkd: `dkd answer FOLDER photo.jpg "What colour is the car?\""""
_FROM_A_PHOTOGRAPH = 'print(VqaModel(FOLDER).answer("photo.jpg", "What colour is the car?"))'
_FROM_FEATURES = """# It reads stored features. Give an image's, with its boxes as shares of its size.
model = VqaModel(FOLDER)
print(model.answers[model.logits(features, boxes, "What colour is the car?").argmax()])"""


@dataclass
class VqaStudentSpec(StudentSpec):
    eval_batch_size = 8

    recipe: VqaRecipe
    teacher: VqaTeacher

    def build(self, assets: Assets) -> VqaStudent:
        self.teacher.check(assets)
        return VqaStudent(self.recipe, assets)

    def models(self) -> list[hub.Model]:
        student = self.recipe.student
        checkpoint = None if student.architecture == "vl-bert" else student.checkpoint  # That one is a single file.
        own = real_models((student.text_encoder, True), (checkpoint, False), (student.answer_embedding, True))
        own += real_models((self.recipe.blip, True))
        return own + base_models(self.recipe) if student.starts_from == "base" else own

    def parameter_count(self) -> ParameterCount:
        return StudentSize(self.recipe).parameters

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int:
        size = StudentSize(self.recipe, questions=self.recipe.train.batch_size / shares)
        return int(size.activations * dtype.itemsize)

    def weights(self) -> dict[str, float]:
        return self.recipe.loss.weights()

    def training_fields(self, stored: Fields) -> Fields:
        arrays = [name for term, name in TEACHER_ARRAYS.items() if term in self.weights()]
        states = {column.name: [states_field(column.language)] for column in self.teacher.states()}
        return _fields(self.recipe.data.languages) | states | ({self.teacher.column.name: arrays} if arrays else {})

    def batching(self) -> ByExamples:
        return ByExamples(self.recipe.train.batch_size, self.recipe.train.examples_per_image)

    def evaluation_fields(self, split: str) -> Fields:
        taught = {self.teacher.column.name: ()} if self.recipe.has_pseudo_labels else {}
        return _fields(self.recipe.data.scored) | taught

    def load_export(self, folder: Path, device: torch.device) -> VqaPredictor:
        trained = Description.of(folder).languages
        if (mine := set(self.recipe.data.languages)) - set(trained) or set(self.recipe.data.zero_shot) & set(trained):
            raise UserError(
                f"{folder} was trained on {', '.join(trained)}, and data.languages has {', '.join(sorted(mine))}. "
                "List its languages there, and only others in data.zero_shot."
            )
        predictor = as_recipe_scores(VqaPredictor.load(folder, device), self.recipe)
        if self.recipe.data.split_by == "question":
            predictor.trained_images = ()
        return predictor

    def card_info(self) -> CardInfo:
        data, student, teacher = self.recipe.data, self.recipe.student, self.recipe.teacher
        role = "teacher, before its training here" if teacher.fine_tune else "teacher"
        used = {
            role: teacher.model if self.recipe.needs_teacher else None,
            "first weights": teacher.model if student.starts_from == "base" else self.recipe.blip or student.checkpoint,
            "teacher's tokenizer": teacher.tokenizer,
            "text encoder": student.text_encoder,
            "answers' embedding": student.answer_embedding,
            "regions": None if data.regions else self.recipe.extractor,
        }
        usage = _USAGE.format(asking=_FROM_FEATURES if data.regions else _FROM_A_PHOTOGRAPH)
        usage += " --regions FEATURES`" if data.regions else "`"
        return CardInfo(f"Visual question answering in {', '.join(data.languages)}", used, data.corpus, usage)


def _fields(languages: Sequence[str]) -> dict[str, Sequence[str]]:
    return {REGIONS: ARRAYS, QUESTIONS: ()} | {text_column(language): () for language in languages}
