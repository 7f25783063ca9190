"""The student spec of the VQA task: how a student is built, batched, weighted and loaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.api import Assets, ByExamples, CardInfo, Fields, Model, ParameterCount, StudentSpec, UserError, read_json
from dkd.images.features import REGION_ARRAYS
from dkd.images.model_names import is_seeded
from dkd.images.regions import FeatureKind
from dkd.tasks.vqa.data.batch import TEACHER_ARRAYS, states_field
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS, TRAINED_IMAGES, text_column
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, read_answers
from dkd.tasks.vqa.data.weights import image_repeats
from dkd.tasks.vqa.models.backbones import models_to_fetch
from dkd.tasks.vqa.models.blip.network import BlipNetwork
from dkd.tasks.vqa.models.memory import StudentSize
from dkd.tasks.vqa.models.predictor import VqaExport, VqaPredictor
from dkd.tasks.vqa.models.student import VqaStudent, configure_for_scoring
from dkd.tasks.vqa.recipe import VqaRecipe
from dkd.tasks.vqa.teachers.identity import pretrained_teacher_models
from dkd.tasks.vqa.teachers.predictor import TeacherPredictor, load_stock_model
from dkd.tasks.vqa.teachers.spec import VqaTeacher

# The model card's section on usage, and the two ways to ask a student that it may show.
_USAGE = """```python
# It needs only torch, transformers and Pillow.
import sys
sys.path.insert(0, FOLDER)
from vqa_student.model import VqaModel

{example}
```

With dkd: `dkd answer FOLDER photo.jpg "What colour is the car?"{options}`"""
_PHOTOGRAPH_EXAMPLE = 'print(VqaModel(FOLDER).answer("photo.jpg", "What colour is the car?"))'
_FEATURES_EXAMPLE = """# It reads stored features. Give an image's, with its boxes as shares of its size.
model = VqaModel(FOLDER)
print(model.answers[model.logits(features, boxes, "What colour is the car?").argmax()])"""


@dataclass
class VqaStudentSpec(StudentSpec):
    """Describes a VQA student to the engine. A sample is an image, and an example is a question about it."""

    eval_batch_size = 8

    recipe: VqaRecipe
    teacher: VqaTeacher

    def build(self, assets: Assets) -> VqaStudent:
        self.teacher.check(assets)
        return VqaStudent(self.recipe, assets)

    def repeats(self, assets: Assets) -> np.ndarray | None:
        return image_repeats(self.recipe.data, assets[QUESTIONS])

    def models(self) -> list[Model]:
        student = self.recipe.student
        models = models_to_fetch(student.text_encoder)
        if student.architecture != "vl-bert":  # A VL-BERT's checkpoint is a single file, and not on the hub.
            models += models_to_fetch(student.checkpoint, needs_tokenizer=False)
        models += models_to_fetch(student.answer_embedding, self.recipe.blip)
        if student.starts_from == "base":
            models += pretrained_teacher_models(self.recipe.teacher)
        return models

    def pretrained_name(self) -> str | None:
        """Returns the pretrained model whose cross-modal layers the student has. With random ones it only guesses."""
        name = self._first_weights()
        return name if name and not is_seeded(name) else None

    def _first_weights(self) -> str | None:
        recipe = self.recipe
        if recipe.student.starts_from == "base":
            return recipe.teacher.model
        return recipe.blip or recipe.student.checkpoint

    def parameter_count(self) -> ParameterCount:
        return StudentSize(self.recipe).parameters

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int:
        """Estimates the activations of a micro-batch, which is one of `shares` equal parts of the global batch."""
        size = StudentSize(self.recipe, num_questions=self.recipe.train.batch_size / shares)
        return int(size.activations * dtype.itemsize)

    def weights(self) -> dict[str, float]:
        return self.recipe.loss.weights()

    def training_fields(self, stored: Fields) -> Fields:
        fields = _input_fields(self.recipe.data.languages)
        for column in self.teacher.text_states_columns():
            fields[column.name] = [states_field(column.language)]

        teacher_arrays = [array for term, array in TEACHER_ARRAYS.items() if term in self.weights()]
        if teacher_arrays:
            fields[self.teacher.column.name] = teacher_arrays
        return fields

    def batching(self) -> ByExamples:
        return ByExamples(self.recipe.train.batch_size, self.recipe.train.examples_per_image)

    def evaluation_fields(self, split: str) -> Fields:
        fields = _input_fields(self.recipe.data.scored)
        if self.recipe.has_pseudo_labels:
            fields[self.teacher.column.name] = ()  # The teacher's answers are in the record, and need no array.
        return fields

    def load_export(self, folder: Path, device: torch.device) -> VqaPredictor:
        """Loads an export for scoring, and refuses it if the recipe is wrong about its trained languages."""
        data = self.recipe.data
        trained_languages = VqaExport.of(folder).languages
        has_untrained_language = any(language not in trained_languages for language in data.languages)
        has_trained_zero_shot_language = any(language in trained_languages for language in data.zero_shot)
        if has_untrained_language or has_trained_zero_shot_language:
            raise UserError(
                f"{folder} was trained on {', '.join(trained_languages)}, and data.languages has "
                f"{', '.join(sorted(data.languages))}. List its languages there, and only others in data.zero_shot."
            )

        predictor = VqaPredictor.load(folder, device)
        configure_for_scoring(predictor, self.recipe)
        if data.split_by == "question":  # The splits are meant to share images.
            predictor.trained_images = ()
        return predictor

    def load_any(self, name: str, device: torch.device) -> VqaPredictor | TeacherPredictor:
        """Loads an export, or a stock model of any kind that can be a teacher."""
        if VqaExport.exists_in(Path(name)):
            return self.load_export(Path(name), device)
        return load_stock_model(name, self.teacher.data, device)

    def can_score_from(self, assets: Assets, export: Path) -> bool:
        """Returns whether the cache has the export's kind of regions, and scores no image that it was trained on.

        Otherwise the split is read from the corpus, where `VqaPredictor.predict` refuses whichever is at fault.
        Either way, the log names any language that has no test questions.
        """
        if VqaExport.exists_in(export):
            if not VqaExport.of(export).regions.matches(FeatureKind.read(assets[REGIONS])):
                return False
            if not set(read_json(export / TRAINED_IMAGES)) <= set(read_json(assets[QUESTIONS] / TRAINED_IMAGES)):
                return False

        self.teacher.warn_of_untested_languages(assets)
        return True

    def row_labels(self, assets: Assets) -> list[str]:
        return list(read_answers(assets[QUESTIONS] / ANSWERS_FILE))

    def labelled_parameters(self, student: Any) -> list[torch.Tensor]:
        """Returns the weights and biases of the layers that score the answers."""
        network = student.network
        if isinstance(network, BlipNetwork):
            return [*network.head.inherited.parameters(), *network.head.correction.parameters()]
        return list(network.answer_layer.parameters())

    def card_info(self) -> CardInfo:
        recipe = self.recipe
        teacher_role = "teacher, before its training here" if recipe.teacher.fine_tune else "teacher"
        models_by_role = {
            teacher_role: recipe.teacher.model if recipe.needs_teacher else None,
            "first weights": self._first_weights(),
            "teacher's tokenizer": recipe.teacher.tokenizer,
            "text encoder": recipe.student.text_encoder,
            "answers' embedding": recipe.student.answer_embedding,
            "regions": None if recipe.data.regions else recipe.extractor,
        }

        if recipe.data.regions:
            usage = _USAGE.format(example=_FEATURES_EXAMPLE, options=" --regions FEATURES")
        else:
            usage = _USAGE.format(example=_PHOTOGRAPH_EXAMPLE, options="")
        title = f"Visual question answering in {', '.join(recipe.data.languages)}"
        return CardInfo(title, models_by_role, recipe.data.corpus, usage)


def _input_fields(languages: Sequence[str]) -> dict[str, Sequence[str]]:
    """Returns the fields that hold an image's regions, and its questions in these languages.

    It maps each column's name to the arrays to read from it. With no arrays, only the column's record is read.
    """
    fields: dict[str, Sequence[str]] = {REGIONS: REGION_ARRAYS, QUESTIONS: ()}
    for language in languages:
        fields[text_column(language)] = ()
    return fields
