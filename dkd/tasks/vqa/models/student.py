"""The VQA student in training: the weights that it starts from, the layers that train, and its loss terms."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from transformers import LxmertConfig

from dkd.api import DTYPES, Assets, StudentModel, UserError, choose_precision, open_column, read_json, set_dropout
from dkd.images.photographs import is_from_extractor
from dkd.images.regions import EXTRACTOR, FeatureKind
from dkd.tasks.vqa.data.batch import QuestionBatch, QuestionCollator
from dkd.tasks.vqa.data.columns import QUESTIONS, REGIONS, TRAINED_IMAGES
from dkd.tasks.vqa.data.questions.answers import ANSWERS_FILE, read_answers
from dkd.tasks.vqa.losses import mse_by_head
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.answer_layer import init_from_word_embeddings
from dkd.tasks.vqa.models.base import PassSize, VqaNetwork
from dkd.tasks.vqa.models.blip.network import BlipNetwork
from dkd.tasks.vqa.models.lxmert.network import LxmertNetwork
from dkd.tasks.vqa.models.predictor import VqaExport, VqaPredictor, single_stream_class
from dkd.tasks.vqa.models.shipped import LazyExtractor
from dkd.tasks.vqa.models.single_stream import SingleStreamNetwork
from dkd.tasks.vqa.recipe import VALIDATION, VqaRecipe
from dkd.tasks.vqa.teachers.bridge import BRIDGE_FILE, bridge_column_name
from dkd.tasks.vqa.teachers.identity import pretrained_teacher_digest, teacher_column_name
from dkd.tasks.vqa.teachers.lxmert import OBJECT_ENCODER_FILE
from dkd.tasks.vqa.teachers.text_states import text_states_column_name


class _FlopsPerUnit(NamedTuple):
    """The operations that each image, each question and each token adds to a training step."""

    image: int
    question: int
    token: int


class VqaStudent(StudentModel):
    """Wraps a network of the recipe's architecture with the paper's four loss terms."""

    def __init__(self, recipe: VqaRecipe, assets: Assets) -> None:
        super().__init__()
        self.recipe = recipe
        self.region_assets = assets[REGIONS]
        self.question_assets = assets[QUESTIONS]
        self.feature_kind = FeatureKind.read(self.region_assets)
        self.answers = read_answers(self.question_assets / ANSWERS_FILE)

        settings = recipe.student
        self.network: VqaNetwork
        if settings.text_encoder is None:
            lxmert = self._start_lxmert(assets)
            self.tokenizer = backbones.load_lxmert_tokenizer(recipe.teacher.tokenizer or recipe.teacher.model, lxmert)
            self.network = LxmertNetwork(lxmert)
        else:
            self.tokenizer = backbones.load_text_tokenizer(settings.text_encoder)
            self.network = self._start_with_text_encoder(settings.text_encoder, assets)

        if settings.answer_embedding:
            self._init_answer_layer(settings.answer_embedding)

        set_dropout(self.network, settings.dropout)
        for module in self.network.frozen_modules(settings):
            module.requires_grad_(False)
            set_dropout(module, 0)

    def _start_with_text_encoder(self, text_encoder_name: str, assets: Assets) -> VqaNetwork:
        """Builds a network of the recipe's architecture that reads questions with a pretrained text encoder."""
        settings = self.recipe.student
        if self.recipe.blip:
            return self._start_blip(self.recipe.blip, assets)
        if settings.is_single_stream:
            network_class = single_stream_class(settings.architecture)
            return network_class.from_settings(settings, self.feature_kind, len(self.answers), self.tokenizer)

        lxmert = self._start_lxmert(assets)
        text_encoder = backbones.load_text_encoder(text_encoder_name, settings.text_layers)
        return LxmertNetwork(lxmert, text_encoder)

    def _start_blip(self, name: str, assets: Assets) -> BlipNetwork:
        """Builds a student from the layers of the BLIP `name`, with the bridge that the cache job has pretrained."""
        if not is_from_extractor(self.feature_kind, name):
            raise UserError(
                f"The student reads the patches of {name}, and data.regions has {self.feature_kind}. Set it to []."
            )
        network = BlipNetwork.from_blip(name, self.recipe.student, self.answers)
        network.bridge.load_state_dict(load_file(assets[bridge_column_name(self.recipe)] / BRIDGE_FILE))

        config = network.encoder.config
        backbones.check_loss_layers_and_heads(self.recipe, config.num_hidden_layers, config.num_attention_heads)
        return network

    def _start_lxmert(self, assets: Assets) -> Any:
        """Returns a new stock LXMERT with the teacher's object encoder.

        With `student.start=base`, it returns the whole of `teacher.model` instead.
        """
        recipe = self.recipe
        if recipe.student.starts_from == "objects":
            teacher_assets = assets[teacher_column_name(recipe)]
            lxmert = backbones.new_lxmert(LxmertConfig.from_pretrained(teacher_assets))
            backbones.object_encoder(lxmert).load_state_dict(load_file(teacher_assets / OBJECT_ENCODER_FILE))
        else:
            lxmert = backbones.lxmert_for_training(
                recipe.teacher, self.feature_kind, self.answers, answers_are_from_file=bool(recipe.data.answers)
            )
            if recipe.student.text_encoder:
                backbones.drop_language_encoder(lxmert)

        backbones.check_loss_layers_and_heads(recipe, lxmert.config.x_layers, lxmert.config.num_attention_heads)
        return lxmert

    def _init_answer_layer(self, text_encoder_name: str) -> None:
        """Starts the answer layer from a text encoder's embeddings of the answers' words."""
        assert isinstance(self.network, LxmertNetwork | SingleStreamNetwork)  # The recipe refuses this for a BLIP.
        word_embeddings = backbones.load_word_embeddings(text_encoder_name)
        answer_token_ids = backbones.tokenize_answers(backbones.load_text_tokenizer(text_encoder_name), self.answers)
        init_from_word_embeddings(self.network.answer_layer, self.network.width, word_embeddings, answer_token_ids)

    def forward(self, batch: QuestionBatch) -> dict[str, torch.Tensor]:
        """Returns the weighted sum over the batch's examples of each loss term that the recipe uses."""
        image_states = self.network.encode_images(batch.features, batch.boxes)
        outputs = self.network(image_states, batch.text, batch.question_images, batch.states)
        targets = self.network.align_targets(batch.targets)

        loss = self.recipe.loss
        terms = {}  # Each has a value for each example.
        if loss.cls:
            # Head j of a CLS state is its j-th slice: [examples, layers, width] → [examples, layers, heads, head size].
            num_heads = outputs.attention_scores.shape[2]
            student_states = outputs.cls_states.unflatten(-1, (num_heads, -1))
            teacher_states = targets["cls"].unflatten(-1, (num_heads, -1))
            terms["cls"] = mse_by_head(student_states, teacher_states, loss.cls_layers, loss.cls_heads)
        if loss.object:
            teacher_scores = targets["object"]  # [examples, layers, heads, regions]
            terms["object"] = mse_by_head(
                outputs.attention_scores, teacher_scores, loss.object_layers, loss.object_heads
            )
        if loss.pred:
            teacher_probs = targets["pred"].float().sigmoid()  # The cache holds every teacher's answers as log-odds.
            terms["pred"] = self.network.answer_loss(outputs.logits, teacher_probs)
        if loss.nll:
            gold_scores = targets["nll"]  # [examples, answers]
            terms["nll"] = self.network.answer_loss(outputs.logits, gold_scores)

        return {term: (batch.weights[term] * values).sum() for term, values in terms.items()}

    def flops(self, batch: QuestionBatch) -> int:
        packing = batch.text.packing
        num_images = int(batch.question_images.max()) + 1  # Any further images in the batch are filler.
        flops_per = self._flops_per_unit
        return (
            flops_per.image * num_images
            + flops_per.question * packing.sequence_count
            + flops_per.token * packing.token_count
        )

    @cached_property
    def _flops_per_unit(self) -> _FlopsPerUnit:
        """Counts the operations only once, since counting walks the whole network.

        The count is linear in the images, questions and tokens, so a pass with just one of them gives its share.
        """
        num_regions = self.feature_kind.regions
        is_cached = self.recipe.cache.text_states
        return _FlopsPerUnit(
            image=self.network.flops(PassSize(num_regions, images=1), has_cached_text_states=is_cached),
            question=self.network.flops(PassSize(num_regions, questions=1), has_cached_text_states=is_cached),
            token=self.network.flops(PassSize(num_regions, tokens=1), has_cached_text_states=is_cached),
        )

    def collator(self) -> QuestionCollator:
        recipe = self.recipe
        language_weights = {language: recipe.loss.languages.get(language, 1.0) for language in recipe.data.languages}
        states_columns = {}
        if recipe.cache.text_states:
            states_columns = {language: text_states_column_name(recipe, language) for language in language_weights}

        return QuestionCollator(
            self.tokenizer.backend_tokenizer,
            language_weights,
            list(recipe.loss.weights()),
            len(self.answers),
            states_columns,
            self.network.groups_tokens_by_image,
        )

    def predictor(self) -> VqaPredictor:
        predictor = VqaPredictor(self.network, self.tokenizer, self.answers)
        predictor.extractor = LazyExtractor.saved_in(self.region_assets, predictor.device)
        configure_for_scoring(predictor, self.recipe)
        return predictor

    def export(self, folder: Path) -> None:
        recipe = self.recipe
        started_from = None
        if recipe.student.starts_from == "base":
            started_from = pretrained_teacher_digest(recipe.teacher, required=False)

        export = VqaExport(
            format_version=VqaExport.NEWEST_VERSION,
            languages=recipe.data.languages,
            regions=self.feature_kind,
            max_words=recipe.data.max_words,
            architecture=recipe.student.architecture,
            has_text_encoder=isinstance(self.network, LxmertNetwork) and self.network.text_encoder is not None,
            started_from=started_from,
        )
        self.predictor().save(folder, export, self.region_assets / EXTRACTOR)
        (folder / TRAINED_IMAGES).write_text(json.dumps(self._trained_images()))

    def _trained_images(self) -> list[str]:
        """Returns the training split's images, and those of the finished run that the student started from."""
        images = set(read_json(self.question_assets / TRAINED_IMAGES))
        earlier_run = self.recipe.train.start_from
        if earlier_run and (VqaExport.folder_in(earlier_run) / TRAINED_IMAGES).exists():
            images.update(read_json(VqaExport.folder_in(earlier_run) / TRAINED_IMAGES))
            # The run's own validation images were checked when it began, and scoring them must stay possible.
            validation_records = open_column(self.question_assets.parent).records(VALIDATION)
            images.difference_update(record["image"] for record in validation_records)
        return sorted(images)


def configure_for_scoring(predictor: VqaPredictor, recipe: VqaRecipe) -> None:
    """Makes a predictor answer in every scored language, in the training precision, but in fp32 for fp16."""
    precision = "fp32" if recipe.train.precision == "fp16" else recipe.train.precision
    predictor.dtype = DTYPES[choose_precision(precision, predictor.device)]
    predictor.languages = recipe.data.scored
