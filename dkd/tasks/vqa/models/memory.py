"""Estimates a student's parameters and activations from its models' configurations, before there is a cache."""

from dataclasses import dataclass
from typing import Any

from dkd.config.recipe import SEEDED
from dkd.images.blip import blip_config
from dkd.sdk.nn.sizes import Stack
from dkd.sdk.student import ParameterCount
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.recipe import VqaRecipe

_TOKENS_A_QUESTION = 12
_USUAL_REGIONS, _USUAL_FEATURES = 36, 2048
_UNEVENNESS = 1.5
"""Not every image brings a batch its full number of questions, and attention pads them all to the most."""


@dataclass
class StudentSize:
    """Adds up a student's parts, for a pass over so many questions. Its answer list is not known yet, and is small."""

    recipe: VqaRecipe
    questions: float = 0
    trained: int = 0
    frozen: int = 0
    activations: float = 0
    """The numbers that are kept for the backward pass."""

    def __post_init__(self) -> None:
        self.words = self.questions * _TOKENS_A_QUESTION
        self.images = min(self.questions, _UNEVENNESS * self.questions / self.recipe.train.examples_per_image)
        student = self.recipe.student
        if student.is_single_stream:
            self._add_text_encoder(self.words + self.questions * _USUAL_REGIONS)
            return

        if student.text_encoder:
            self._add_text_encoder(self.words)
        if self.recipe.blip:
            self._add_blip(blip_config(self.recipe.blip))
        else:
            self._add_lxmert()

    @property
    def parameters(self) -> ParameterCount:
        return ParameterCount(self.trained, self.frozen)

    def _add_stack(self, stack: Stack, trained: int | None, embedding: int = 0) -> None:
        """Only its top `trained` layers train. None trains them all, and the `embedding` below them too."""
        trained_parameters = stack.top(trained).parameters() + (embedding if trained is None else 0)
        self.trained += trained_parameters
        self.frozen += stack.parameters() + embedding - trained_parameters

    def _add_activations(self, stack: Stack, tokens: float, more_a_layer: float = 0) -> None:
        is_checkpointed = self.recipe.train.activation_checkpointing
        self.activations += stack.activations(tokens, is_checkpointed=is_checkpointed, more_a_layer=more_a_layer)

    def _add_text_encoder(self, tokens: float) -> None:
        student = self.recipe.student
        config = backbones.text_encoder_config(str(student.text_encoder), student.text_layers)
        feed_forward = getattr(config, "intermediate_size", None) or config.hidden_dim
        stack = Stack(config.num_hidden_layers, config.hidden_size, feed_forward)
        self._add_stack(stack, student.text_layers_trained, embedding=config.vocab_size * config.hidden_size)
        self._add_activations(stack.top(student.text_layers_trained), tokens)

    def _add_lxmert(self) -> None:
        student = self.recipe.student
        teacher = self.recipe.teacher
        is_seeded = teacher.model == SEEDED
        config = backbones.seeded_lxmert_config(teacher) if is_seeded else backbones.lxmert_config(teacher.model)
        width = config.hidden_size
        layer = Stack(1, width, config.intermediate_size)

        if not student.text_encoder:
            language = layer._replace(layers=config.l_layers)
            self._add_stack(language, student.text_layers_trained, embedding=config.vocab_size * width)
            self._add_activations(language.top(student.text_layers_trained), self.words)

        objects = layer._replace(layers=config.r_layers)
        self._add_stack(objects, student.object_layers_trained, embedding=_USUAL_FEATURES * width)
        self._add_activations(objects.top(student.object_layers_trained), self.images * _USUAL_REGIONS)
        self.activations += self.images * _USUAL_REGIONS * _USUAL_FEATURES

        # A cross-modal layer has a branch for the words and one for the objects, which the last layer does not use.
        words_branch = layer._replace(layers=config.x_layers, has_cross_attention=True)
        objects_branch = layer._replace(layers=config.x_layers)
        self._add_stack(words_branch, None)
        self._add_stack(objects_branch, config.x_layers - 1)
        self._add_activations(words_branch, self.words)
        self._add_activations(words_branch.top(config.x_layers - 1), self.questions * _USUAL_REGIONS)

    def _add_blip(self, config: Any) -> None:
        """The gradient reaches the bridge through all of BLIP's layers, so frozen ones keep activations too."""
        shape = self.recipe.student.blip
        text = config.text_config
        bridge = Stack(1, shape.bridge_width, 2 * shape.bridge_width)
        self._add_stack(
            bridge, None, embedding=shape.bridge_width * (text.max_position_embeddings + 2 * text.hidden_size)
        )
        self._add_activations(bridge, self.words)

        whole = Stack(text.num_hidden_layers, text.hidden_size, text.intermediate_size, has_cross_attention=True)
        positions = text.max_position_embeddings * text.hidden_size
        encoder = whole.top(shape.layers)
        decoder = whole.top(shape.decoder_layers)
        self._add_stack(encoder, shape.layers_trained, embedding=positions)
        self._add_stack(decoder, shape.decoder_layers_trained, embedding=positions)

        side = shape.patch_grid or config.vision_config.image_size // config.vision_config.patch_size
        patches = side**2 + 1
        keys_and_values = 2 * self.images * patches * text.hidden_size
        attention = 2 * _UNEVENNESS * self.words * text.num_attention_heads * patches
        self._add_activations(encoder, self.words, more_a_layer=keys_and_values + attention)
        self._add_activations(decoder, self.questions, more_a_layer=2 * self.words * text.hidden_size)
