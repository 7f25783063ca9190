"""The student: what it starts from, which of its layers train, and its loss terms."""

import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from dkd.errors import UserError
from dkd.images.photographs import is_from_extractor
from dkd.images.regions import EXTRACTOR, FeatureKind
from dkd.sdk.nn import precision
from dkd.sdk.nn.dropout import set_dropout
from dkd.sdk.student import StudentModel
from dkd.sdk.teacher import Assets
from dkd.tasks.vqa import losses
from dkd.tasks.vqa.data.batch import QuestionBatch, QuestionCollator
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS, TRAINED_IMAGES
from dkd.tasks.vqa.data.questions.answers import ANSWERS, read_answers
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.blip.network import BlipStudent
from dkd.tasks.vqa.models.network import Network
from dkd.tasks.vqa.models.predictor import AnyNetwork, Description, VqaPredictor, single_stream
from dkd.tasks.vqa.recipe import VqaRecipe
from dkd.tasks.vqa.teachers import bridge, text_states
from dkd.tasks.vqa.teachers import column as teacher
from dkd.tasks.vqa.teachers.lxmert import OBJECT_ENCODER


class VqaStudent(StudentModel):
    def __init__(self, recipe: VqaRecipe, assets: Assets) -> None:
        super().__init__()
        self.recipe, self.regions, self.questions = recipe, assets[REGIONS], assets[QUESTIONS]
        self.answers = read_answers(self.questions / ANSWERS)
        self.tokenizer, self.network = self._start(assets)
        if (name := recipe.student.answer_embedding) and not isinstance(self.network, BlipStudent):
            backbones.start_answers(self.network.output, self.network.width, self.answers, name)
        set_dropout(self.network, recipe.student.dropout)
        for module in self.network.frozen(recipe.student):  # A frozen layer has no dropout either.
            set_dropout(module.requires_grad_(False), 0)

    def _start(self, assets: Assets) -> tuple[Any, AnyNetwork]:
        recipe, settings = self.recipe, self.recipe.student
        if not settings.text_encoder:
            lxmert = self._lxmert(assets)
            tokenizer = backbones.teacher_tokenizer(recipe.teacher.tokenizer or recipe.teacher.model, lxmert)
            return tokenizer, Network(lxmert)
        tokenizer = backbones.load_tokenizer(settings.text_encoder)
        if recipe.blip:
            return tokenizer, self._blip(recipe.blip, assets)
        if settings.is_single_stream:
            kind = FeatureKind.read(self.regions)
            return tokenizer, single_stream(settings.architecture).start(settings, kind, len(self.answers), tokenizer)
        lxmert = self._lxmert(assets)
        return tokenizer, Network(lxmert, backbones.load_text_encoder(settings.text_encoder, settings.text_layers))

    def _blip(self, name: str, assets: Assets) -> BlipStudent:
        kind = FeatureKind.read(self.regions)
        if not is_from_extractor(kind, name):
            raise UserError(f"The student reads the patches of {name}, and data.regions has {kind}. Set it to [].")
        network = BlipStudent.start(name, self.recipe.student, self.answers)
        network.bridge.load_state_dict(load_file(assets[bridge.column_name(self.recipe)] / bridge.WEIGHTS))
        config = network.encoder.config
        backbones.refuse_out_of_range(self.recipe, config.num_hidden_layers, config.num_attention_heads)
        return network

    def _lxmert(self, assets: Assets) -> Any:
        recipe = self.recipe
        if recipe.student.starts_from == "objects":
            folder = assets[teacher.column_name(recipe)]
            lxmert = backbones.new_lxmert(backbones.read_config(folder))
            backbones.object_encoder(lxmert).load_state_dict(load_file(folder / OBJECT_ENCODER))
        else:
            kind, from_file = FeatureKind.read(self.regions), bool(recipe.data.answers)
            lxmert = backbones.base_lxmert(recipe.teacher, kind, self.answers, from_file=from_file)
            lxmert = backbones.drop_language_encoder(lxmert) if recipe.student.text_encoder else lxmert
        backbones.refuse_out_of_range(recipe, lxmert.config.x_layers, lxmert.config.num_attention_heads)
        return lxmert

    def forward(self, batch: QuestionBatch) -> dict[str, torch.Tensor]:
        objects = self.network.see(batch.features, batch.boxes)
        outputs = self.network(objects, batch.text, batch.images, batch.states)
        loss, targets, of_answers, terms = self.recipe.loss, batch.targets, losses.bce, {}
        if isinstance(self.network, BlipStudent):  # Its answers share one softmax.
            targets, of_answers = self.network.comparable(targets), losses.kl
        if loss.cls:
            by_head = (outputs.scores.shape[2], -1)
            states = outputs.cls.unflatten(-1, by_head), targets["cls"].unflatten(-1, by_head)
            terms["cls"] = losses.mse_by_head(*states, loss.cls_layers, loss.cls_heads)
        if loss.object:
            scores = outputs.scores, targets["object"]
            terms["object"] = losses.mse_by_head(*scores, loss.object_layers, loss.object_heads)
        if loss.pred:
            terms["pred"] = of_answers(outputs.logits, targets["pred"].float().sigmoid())
        if loss.nll:
            terms["nll"] = of_answers(outputs.logits, targets["nll"])
        return {term: (batch.weights[term] * values).sum() for term, values in terms.items()}

    def flops(self, batch: QuestionBatch) -> int:
        packing, (an_image, a_question, a_word) = batch.text.packing, self._flops_for_each
        return an_image * (int(batch.images.max()) + 1) + a_question * packing.real_sentences + a_word * packing.real

    @cached_property
    def _flops_for_each(self) -> list[int]:
        """Of an image, a question and a word. Counting them walks the whole network."""
        regions, reads_states = FeatureKind.read(self.regions).regions, self.recipe.cache.text_states
        return [
            self.network.flops(images, regions, questions, words, reads_states=reads_states)
            for images, questions, words in ((1, 0, 0), (0, 1, 0), (0, 0, 1))
        ]

    def collator(self) -> QuestionCollator:
        loss = self.recipe.loss
        languages = {language: loss.languages.get(language, 1.0) for language in self.recipe.data.languages}
        states = {one: text_states.column_name(self.recipe, one) for one in languages if self.recipe.cache.text_states}
        tokenizer = self.tokenizer.backend_tokenizer
        return QuestionCollator(
            tokenizer, languages, list(loss.weights()), len(self.answers), states, bool(self.recipe.blip)
        )

    def predictor(self) -> VqaPredictor:
        return as_recipe_scores(VqaPredictor(self.network, self.tokenizer, self.answers), self.recipe)

    def export(self, folder: Path) -> None:
        recipe, from_base = self.recipe, self.recipe.student.starts_from == "base"
        description = Description(
            format_version=Description.NEWEST_VERSION,
            languages=recipe.data.languages,
            regions=FeatureKind.read(self.regions),
            max_words=recipe.data.max_words,
            architecture=recipe.student.architecture,
            has_text_encoder=isinstance(self.network, Network) and bool(self.network.text_encoder),
            started_from=teacher.base_digest(recipe.teacher, required=False) if from_base else None,
        )
        self.predictor().save(folder, description, self.regions / EXTRACTOR)
        shutil.copy(self.questions / TRAINED_IMAGES, folder)


def as_recipe_scores(predictor: VqaPredictor, recipe: VqaRecipe) -> VqaPredictor:
    """In every language of the recipe, and in bf16 if it trains in that."""
    wanted = "fp32" if recipe.train.precision == "fp16" else recipe.train.precision
    predictor.dtype = precision.DTYPES[precision.choose(wanted, predictor.device)]
    predictor.languages = [*recipe.data.languages, *recipe.data.zero_shot]
    return predictor
