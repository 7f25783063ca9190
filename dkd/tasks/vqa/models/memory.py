"""Estimates a student's parameters and activations from its models' configurations, before there is a cache."""

from typing import Any

from dkd.api import SEEDED, LayerStack, ParameterCount
from dkd.images.blip import blip_config
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.recipe import VqaRecipe

# The data has not been read yet, so the estimate assumes these usual sizes.
_TOKENS_PER_QUESTION = 12
_REGIONS_PER_IMAGE = 36
_FEATURE_SIZE = 2048
_UNEVENNESS = 1.5
"""A safety factor on the number of images, and on the size of BLIP's attention to them.

Some images have fewer than `train.examples_per_image` questions in a batch, so a batch has more images than it would
otherwise. And attention pads each image's tokens to the largest number of tokens that any image has.
"""


class StudentSize:
    """Adds up a student's parts, for a pass over `num_questions`. The head is left out: it is small, and not known yet.

    `activations` counts the elements that the forward pass keeps for the backward pass.
    """

    def __init__(self, recipe: VqaRecipe, num_questions: float = 0) -> None:
        self.recipe = recipe
        self.num_questions = num_questions
        self.num_tokens = num_questions * _TOKENS_PER_QUESTION
        self.num_images = min(num_questions, _UNEVENNESS * num_questions / recipe.train.examples_per_image)

        self.trained_parameters = 0
        self.frozen_parameters = 0
        self.activations = 0.0

        if recipe.student.is_single_stream:
            self._add_text_encoder(self.num_tokens + num_questions * _REGIONS_PER_IMAGE)
            return

        if recipe.student.text_encoder:
            self._add_text_encoder(self.num_tokens)
        if recipe.blip:
            self._add_blip(blip_config(recipe.blip))
        elif recipe.teacher.model == SEEDED:
            self._add_lxmert(backbones.seeded_lxmert_config(recipe.teacher))
        else:
            self._add_lxmert(backbones.lxmert_config(recipe.teacher.model))

    @property
    def parameters(self) -> ParameterCount:
        return ParameterCount(self.trained_parameters, self.frozen_parameters)

    def _add_parameters(self, stack: LayerStack, layers_trained: int | None, embedding_size: int = 0) -> None:
        """Adds a stack of which the top `layers_trained` train. If that is None, all of it and its embedding train."""
        trained = stack.top(layers_trained).parameters()
        if layers_trained is None:
            trained += embedding_size
        self.trained_parameters += trained
        self.frozen_parameters += stack.parameters() + embedding_size - trained

    def _add_activations(self, stack: LayerStack, num_tokens: float, extra_per_layer: float = 0) -> None:
        """Adds what the stack keeps for `num_tokens`, with `extra_per_layer` more elements in each of its layers."""
        is_checkpointed = self.recipe.train.activation_checkpointing
        self.activations += stack.activations(
            num_tokens, is_checkpointed=is_checkpointed, extra_per_layer=extra_per_layer
        )

    def _add_text_encoder(self, num_tokens: float) -> None:
        """Adds the text encoder. Only its trainable top layers keep activations, since no gradient goes below them."""
        student = self.recipe.student
        config = backbones.text_encoder_config(str(student.text_encoder), student.text_layers)
        feed_forward = getattr(config, "intermediate_size", None) or config.hidden_dim  # DistilBERT's name differs.
        stack = LayerStack(config.num_hidden_layers, config.hidden_size, feed_forward)

        self._add_parameters(stack, student.text_layers_trained, config.vocab_size * config.hidden_size)
        self._add_activations(stack.top(student.text_layers_trained), num_tokens)

    def _add_lxmert(self, config: Any) -> None:
        """Adds LXMERT's object encoder and cross-modal layers, and its language encoder unless that is replaced."""
        student = self.recipe.student
        width = config.hidden_size
        feed_forward = config.intermediate_size

        if not student.text_encoder:
            language_encoder = LayerStack(config.l_layers, width, feed_forward)
            self._add_parameters(language_encoder, student.text_layers_trained, config.vocab_size * width)
            self._add_activations(language_encoder.top(student.text_layers_trained), self.num_tokens)

        object_encoder = LayerStack(config.r_layers, width, feed_forward)
        num_regions = self.num_images * _REGIONS_PER_IMAGE
        # The object encoder's embedding is the linear layer that projects a region's features.
        self._add_parameters(object_encoder, student.object_layers_trained, _FEATURE_SIZE * width)
        self._add_activations(object_encoder.top(student.object_layers_trained), num_regions)
        self.activations += num_regions * _FEATURE_SIZE  # These are the input features themselves.

        # A cross-modal layer has a branch for the words and one for the regions, which the last layer does not use.
        # The two share their cross-attention, so its weights are counted once, and its activations twice.
        with_cross_attention = LayerStack(config.x_layers, width, feed_forward, has_cross_attention=True)
        without_cross_attention = LayerStack(config.x_layers, width, feed_forward)
        self._add_parameters(with_cross_attention, layers_trained=None)
        self._add_parameters(without_cross_attention, layers_trained=config.x_layers - 1)
        self._add_activations(with_cross_attention, self.num_tokens)
        self._add_activations(with_cross_attention.top(config.x_layers - 1), self.num_questions * _REGIONS_PER_IMAGE)

    def _add_blip(self, config: Any) -> None:
        """Adds the bridge and the layers of BLIP.

        The gradient reaches the bridge through all of those layers, so the frozen ones keep their activations too.
        """
        settings = self.recipe.student.blip
        text_config = config.text_config
        width = text_config.hidden_size
        max_positions = text_config.max_position_embeddings

        # The bridge has one transformer layer, whose feed-forward block is twice as wide as the layer.
        bridge = LayerStack(1, settings.bridge_width, 2 * settings.bridge_width)
        # It also has a table of `max_positions` positions, and a linear layer at each end. Each linear layer is taken
        # to map between the bridge's width and BLIP's `width`, which is only roughly true of the first.
        positions_and_linear_layers = settings.bridge_width * (max_positions + 2 * width)
        self._add_parameters(bridge, layers_trained=None, embedding_size=positions_and_linear_layers)
        self._add_activations(bridge, self.num_tokens)

        num_layers = text_config.num_hidden_layers
        whole_stack = LayerStack(num_layers, width, text_config.intermediate_size, has_cross_attention=True)
        encoder = whole_stack.top(settings.layers)
        decoder = whole_stack.top(settings.decoder_layers)
        # The word embeddings are cut down to one token, so only the tables of positions count.
        self._add_parameters(encoder, settings.layers_trained, max_positions * width)
        self._add_parameters(decoder, settings.decoder_layers_trained, max_positions * width)

        patches_per_side = settings.patch_grid or config.vision_config.image_size // config.vision_config.patch_size
        patches_per_image = patches_per_side**2 + 1  # The 1 is the image encoder's CLS token.
        patch_keys_and_values = 2 * self.num_images * patches_per_image * width
        logits_and_probs = 2 * _UNEVENNESS * self.num_tokens * text_config.num_attention_heads * patches_per_image
        self._add_activations(encoder, self.num_tokens, extra_per_layer=patch_keys_and_values + logits_and_probs)

        # The decoder runs on one start token for each question, which attends to the question's tokens.
        question_keys_and_values = 2 * self.num_tokens * width
        self._add_activations(decoder, self.num_questions, extra_per_layer=question_keys_and_values)
