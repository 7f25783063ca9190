"""LXMERT as a teacher. It reads regions, and gives its object encoder to the student."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file

from dkd.api import DTYPES, SEEDED, Model, UserError, place
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.base import Outputs
from dkd.tasks.vqa.models.lxmert.network import LxmertNetwork
from dkd.tasks.vqa.models.predictor import VqaExport, VqaPredictor
from dkd.tasks.vqa.teachers.accuracy_check import check_accuracy
from dkd.tasks.vqa.teachers.base import ALL_ARRAYS, Teacher, TeacherContext, TeacherOutputs

OBJECT_ENCODER_FILE = "object_encoder.safetensors"
"""The asset of the teacher's column that holds the weights of its object encoder."""


class LxmertTeacher(Teacher):
    """Runs a pretrained, fine-tuned or random (`seeded`) LXMERT, in the same network that a student has."""

    description = "an LXMERT"
    reads = "regions"
    array_names = ALL_ARRAYS
    comparable_student = "lxmert"

    def __init__(self, context: TeacherContext) -> None:
        super().__init__(context)
        settings = context.recipe.teacher
        if context.name == SEEDED:
            self.model = backbones.seeded_lxmert(settings, context.feature_kind, len(context.answers))
        else:
            self.model = backbones.load_lxmert(context.name)

        tokenizer_name = context.name
        if settings.tokenizer and not settings.fine_tune:  # A fine-tuned teacher's export has that tokenizer in it.
            tokenizer_name = settings.tokenizer
        tokenizer = backbones.load_lxmert_tokenizer(tokenizer_name, self.model)

        network = place(LxmertNetwork(self.model), context.device)
        self.predictor = VqaPredictor(
            network, tokenizer, list(context.answers), dtype=DTYPES[settings.precision], batch_size=settings.batch_size
        )

    def encode_images(self, records: Sequence[ImageRecord]) -> list[torch.Tensor]:
        return list(self.predictor.encode_images(records))

    def answer(
        self, images: Sequence[torch.Tensor], questions_by_image: list[list[str]], counts: Counter[str]
    ) -> TeacherOutputs:
        batches = self.predictor.run_on_image_states(torch.stack(list(images)), questions_by_image, counts)
        outputs = Outputs.concatenate(batches)
        answers = [self.context.answers[answer_id] for answer_id in outputs.logits.argmax(dim=1).tolist()]
        return TeacherOutputs.from_network(answers, outputs)

    def values_per_question(self) -> int:
        """Counts a question's stored numbers: each layer's CLS state and attention scores, and the answers' logits."""
        config = self.model.config
        values_per_layer = config.hidden_size + config.num_attention_heads * self.context.feature_kind.regions
        return config.x_layers * values_per_layer + config.num_qa_labels

    def write_assets(self, folder: Path) -> None:
        """Writes the configuration of a student's LXMERT, and the object encoder that it starts with."""
        if self.context.name != SEEDED:
            self._check_answer_list()
            self._check_features()

        backbones.without_language_encoder(self.model.config).save_pretrained(folder)
        weights = backbones.object_encoder(self.model).state_dict()
        save_file({name: weight.cpu() for name, weight in weights.items()}, folder / OBJECT_ENCODER_FILE)

    def check(self, read_records: Callable[[int], list[ImageRecord]]) -> None:
        """Checks the accuracy of a pretrained teacher that is used as it is, unless the recipe turns that off."""
        name = self.context.name
        settings = self.context.recipe.teacher
        if settings.check_accuracy and not settings.fine_tune and name != SEEDED:
            # An export of dkd says which features it was trained on, and `_check_features` compares those.
            is_export = VqaExport.exists_in(self._model_folder())
            check_accuracy(self.predictor, read_records, name, features_are_checked=is_export)

    def _model_folder(self) -> Path:
        return Model(self.context.name, needs_tokenizer=False).locate()

    def _check_answer_list(self) -> None:
        """Refuses an answer list that is not the one of the teacher's head, as far as the checkpoint can show that."""
        name = self.context.name
        data = self.context.recipe.data
        answers = self.predictor.answers
        head_size = self.model.config.num_qa_labels
        head_answers = backbones.checkpoint_answers(name)
        origin = Corpus(data).file(data.answers) if data.answers else "The training set's answer list"

        if head_size != len(answers):
            problem = f"{origin} has {len(answers):,} answers, and the head of {name} has {head_size:,}"
        elif head_answers is None and not data.answers:
            problem = f"{name} does not say which answers its head gives"
        elif head_answers is not None and head_answers != answers:
            index = _first_difference(answers, head_answers)
            problem = f"{origin} has {answers[index]!r} as answer {index + 1}, and the head of {name} has another"
        else:
            return
        raise UserError(f"{problem}. Set data.answers to the teacher's own list, or set teacher.fine_tune=true.")

    def _check_features(self) -> None:
        """Refuses features of another size than the teacher's and, if it is an export of dkd, of another kind."""
        name = self.context.name
        kind = self.context.feature_kind
        backbones.check_feature_size(name, self.model.config.visual_feat_dim, kind)

        folder = self._model_folder()
        if VqaExport.exists_in(folder):
            trained_kind = VqaExport.of(folder).regions
            if not kind.matches(trained_kind):
                raise UserError(f"{name} was trained on {trained_kind}, not on {kind}. Set teacher.fine_tune=true.")


def _first_difference(answers: list[str], head_answers: list[str]) -> int:
    """Returns the index of the first of the `answers` that the head's list does not have at the same index.

    If there is none, the head's list is the longer, and this returns the last index.
    """
    for index, answer in enumerate(answers):
        if index >= len(head_answers) or answer != head_answers[index]:
            return index
    return len(answers) - 1
