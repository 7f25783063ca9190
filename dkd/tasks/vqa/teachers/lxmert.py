"""LXMERT as a teacher. It reads regions, and gives its object encoder to the student."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file

from dkd.api import DTYPES, SEEDED, Model, UserError, place
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.lxmert.network import LxmertNetwork
from dkd.tasks.vqa.models.predictor import VqaExport, VqaPredictor
from dkd.tasks.vqa.models.text import count_unknown_tokens
from dkd.tasks.vqa.teachers.accuracy_check import check_accuracy
from dkd.tasks.vqa.teachers.base import ALL_ARRAYS, Reading, Teacher

OBJECT_ENCODER_FILE = "object_encoder.safetensors"
"""The asset of the teacher's column that holds the weights of its object encoder."""
ANSWER_ID = "answer_id"
"""This note of a reading has the index of the highest logit, which was found before the logits were rounded."""


class LxmertTeacher(Teacher):
    """Runs a pretrained, fine-tuned or random (`seeded`) LXMERT, in the same network that a student has."""

    description = "an LXMERT"
    reads = "regions"
    array_names = ALL_ARRAYS
    read_array_names = ALL_ARRAYS  # Its head is for one answer list, so its logits need no second step.
    comparable_student = "lxmert"

    @cached_property
    def model(self) -> Any:
        context = self.context
        if context.name == SEEDED:
            return backbones.seeded_lxmert(context.recipe.teacher, context.feature_kind, len(context.answers))
        return backbones.load_lxmert(context.name)

    @cached_property
    def tokenizer(self) -> Any:
        settings = self.context.recipe.teacher
        name = self.context.name
        if settings.tokenizer and not settings.fine_tune:  # A fine-tuned teacher's export has that tokenizer in it.
            name = settings.tokenizer
        return backbones.load_lxmert_tokenizer(name, self.model)

    @cached_property
    def predictor(self) -> VqaPredictor:
        settings = self.context.recipe.teacher
        network = place(LxmertNetwork(self.model), self.context.device)
        answers = list(self.context.answers)
        dtype = DTYPES[settings.precision]
        return VqaPredictor(network, self.tokenizer, answers, dtype=dtype, batch_size=settings.batch_size)

    def array_shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.model.config
        return {
            "cls": (config.x_layers, config.hidden_size),
            "scores": (config.x_layers, config.num_attention_heads, self.context.feature_kind.regions),
            "logits": (config.num_qa_labels,),
        }

    def variant(self) -> int:
        """Returns the size of the head. A random LXMERT with a head of another size has other weights throughout."""
        return len(self.context.answers)

    def encode_images(self, records: Sequence[ImageRecord]) -> list[torch.Tensor]:
        return list(self.predictor.encode_images(records))

    def read(self, images: Sequence[torch.Tensor], questions_by_image: list[list[str]]) -> list[Reading]:
        readings = []
        for outputs in self.predictor.run_on_image_states(torch.stack(list(images)), questions_by_image, Counter()):
            for row, answer_id in enumerate(outputs.logits.argmax(dim=1).tolist()):
                arrays = {name: tensor[row].numpy() for name, tensor in zip(ALL_ARRAYS, outputs, strict=True)}
                readings.append(Reading({ANSWER_ID: answer_id}, arrays))
        return readings

    def best_answer(self, reading: Reading) -> str:
        return self.context.answers[reading.notes[ANSWER_ID]]

    def answer_freely(self, images: Sequence[torch.Tensor], questions_by_image: list[list[str]]) -> list[str]:
        """Returns the best answers of its head, which are all that it can say."""
        return [self.best_answer(reading) for reading in self.read(images, questions_by_image)]

    def logits(self, reading: Reading) -> np.ndarray:
        return reading.arrays["logits"]

    def count_unusual(self, question: str, reading: Reading, counts: Counter[str]) -> None:
        counts["unknown tokens"] += count_unknown_tokens(self.tokenizer, question)

    def write_assets(self, folder: Path) -> None:
        """Writes the configuration of a student's LXMERT, and the object encoder that it starts with."""
        self.check_fits_data()
        backbones.without_language_encoder(self.model.config).save_pretrained(folder)
        weights = backbones.object_encoder(self.model).state_dict()
        save_file({name: weight.cpu() for name, weight in weights.items()}, folder / OBJECT_ENCODER_FILE)

    def check_fits_data(self) -> None:
        """Refuses a tokenizer, an answer list or features that are not the model's own."""
        _ = self.tokenizer  # Loading it refuses one that does not fit the model.
        if self.context.name != SEEDED:
            self._check_answer_list()
            self._check_features()

    def check(self, read_records: Callable[[int], list[ImageRecord]]) -> None:
        # An export of dkd says which features it was trained on, and `_check_features` compares those.
        is_export = VqaExport.exists_in(self._model_folder())
        check_accuracy(self.predictor, read_records, self.context.name, features_are_checked=is_export)

    def _model_folder(self) -> Path:
        return Model(self.context.name, needs_tokenizer=False).locate()

    def _check_answer_list(self) -> None:
        """Refuses an answer list that is not the one of the teacher's head, as far as the checkpoint can show that."""
        name = self.context.name
        data = self.context.recipe.data
        answers = list(self.context.answers)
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
