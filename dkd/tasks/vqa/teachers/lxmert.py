"""LXMERT as a teacher. It reads regions, and gives its object encoder to the student."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from dkd.config.recipe import SEEDED
from dkd.errors import UserError
from dkd.images.regions import FeatureKind
from dkd.sdk.data import Record
from dkd.sdk.models import hub
from dkd.sdk.models.exports import DESCRIPTION
from dkd.sdk.nn.precision import DTYPES
from dkd.tasks.vqa.data.corpus import Corpus
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.network import Network
from dkd.tasks.vqa.models.predictor import Description, VqaPredictor
from dkd.tasks.vqa.teachers.base import Setting, Taught, Teacher
from dkd.tasks.vqa.teachers.check import QUESTIONS_TO_ASK, refuse_inaccurate
from dkd.weights import placement

OBJECT_ENCODER = "object_encoder.safetensors"


class LxmertTeacher(Teacher):
    title, reads, outputs, student = "an LXMERT", "regions", ("cls", "scores", "logits"), "lxmert"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        assert setting.kind
        name, teacher, answers, self.kind = setting.name, setting.recipe.teacher, list(setting.answers), setting.kind
        is_seeded = name == SEEDED
        self.model = (
            backbones.seeded_lxmert(teacher, self.kind, len(answers)) if is_seeded else backbones.load_lxmert(name)
        )
        tokenizer = backbones.teacher_tokenizer(name if teacher.fine_tune else teacher.tokenizer or name, self.model)
        network, dtype = placement.place(Network(self.model), setting.device), DTYPES[teacher.precision]
        self.predictor = VqaPredictor(network, tokenizer, answers, dtype=dtype, batch_size=teacher.batch_size)

    def see(self, records: Sequence[Record]) -> list[torch.Tensor]:
        return list(self.predictor.see(records))

    def answer(self, images: Sequence[torch.Tensor], asked: list[list[str]], counts: Counter[str]) -> Taught:
        batches = zip(*self.predictor.run_on(torch.stack(list(images)), asked, counts), strict=True)
        arrays = {name: torch.cat(each).numpy() for name, each in zip(self.outputs, batches, strict=True)}
        return Taught([self.setting.answers[place] for place in arrays["logits"].argmax(axis=1)], arrays)

    def values_a_question(self) -> int:
        config = self.model.config
        return (
            config.x_layers * (config.hidden_size + config.num_attention_heads * self.kind.regions)
            + config.num_qa_labels
        )

    def write_assets(self, folder: Path) -> None:
        config = self.model.config
        if self.setting.name != SEEDED:
            self._refuse_other_answers(config.num_qa_labels, self.predictor.answers)
            self._refuse_other_regions(config, self.kind)
        backbones.without_language_encoder(config).save_pretrained(folder)
        weights = backbones.object_encoder(self.model).state_dict()
        save_file({name: weight.cpu() for name, weight in weights.items()}, folder / OBJECT_ENCODER)

    def check(self, some_records: Callable[[int], list[Record]]) -> None:
        name, teacher = self.setting.name, self.setting.recipe.teacher
        if teacher.check_accuracy and not teacher.fine_tune and name != SEEDED:
            is_an_export = (hub.locate(name, tokenizer=False) / DESCRIPTION).exists()
            refuse_inaccurate(self.predictor, some_records(QUESTIONS_TO_ASK), name, knows_its_features=is_an_export)

    def _refuse_other_answers(self, outputs: int, answers: list[str]) -> None:
        model = self.setting.name
        name, listed = self.setting.recipe.data.answers, backbones.listed_answers(model)
        origin = Corpus(self.setting.recipe.data).file(name) if name else "The training set's answer list"
        if outputs != len(answers):
            fault = f"{origin} has {len(answers):,} answers, and the head of {model} has {outputs:,}"
        elif listed not in (None, answers):
            place = next(place for place, answer in enumerate(answers) if [answer] != (listed or [])[place : place + 1])
            fault = f"{origin} has {answers[place]!r} as answer {place + 1}, and the head of {model} has another"
        elif listed is None and not name:
            fault = f"{model} does not say which answers its head gives"
        else:
            return
        raise UserError(f"{fault}. Set data.answers to the teacher's own list, or set teacher.fine_tune=true.")

    def _refuse_other_regions(self, config: Any, kind: FeatureKind) -> None:
        model = self.setting.name
        backbones.refuse_other_size(model, config, kind)
        folder = hub.locate(model, tokenizer=False)
        if (folder / DESCRIPTION).exists() and not kind.matches(own := Description.of(folder).regions):
            raise UserError(f"{model} was trained on {own}, not on {kind}. Set teacher.fine_tune=true.")
