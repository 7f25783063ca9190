"""The student that inherits BLIP's layers: a multilingual text encoder, a bridge, and then BLIP itself.

BLIP writes its answer token by token. The student takes only the decoder's first step, and scores the whole answer
list from that: each answer's row of the head starts as BLIP's own row for the answer's first token.
"""

import copy
import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import BlipTextConfig, BlipTextModel
from transformers.models.blip.modeling_blip_text import BlipTextPredictionHeadTransform

from dkd.api import UserError, explain_load_errors, flops_per_token, load_model, save_model
from dkd.images.blip import load_blip
from dkd.standalone.extractors import patch_boxes
from dkd.standalone.model import pool_patches
from dkd.tasks.vqa import losses
from dkd.tasks.vqa.data.batch import PackedQuestions
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.base import Outputs, PassSize, VqaNetwork, frozen_part
from dkd.tasks.vqa.models.blip.bridge import Bridge, bridge_inputs, remove_vocabulary
from dkd.tasks.vqa.models.blip.layers import decode_first_step, encode_questions
from dkd.tasks.vqa.models.text import TEXT_ENCODER, text_encoder_layers
from dkd.tasks.vqa.recipe import BlipStudentConfig, VqaStudentConfig

# An export has a folder for each stack, and one file for the linear layers that are in none of them.
_BRIDGE_FOLDER = "bridge"
_ENCODER_FOLDER = "question_encoder"
_DECODER_FOLDER = "answer_decoder"
_LINEAR_LAYERS_FILE = "linear_layers.safetensors"

_LATER_TOKENS_LOG_PROB = -1.0
"""The initial bias of an answer of several tokens has this added, for all its later tokens together."""


class AnswerHead(nn.Module):
    """Scores the answer list with frozen rows of BLIP's output layer, plus a correction that trains.

    The correction starts at 0 and is scaled down. Otherwise Adam would soon undo what BLIP's rows know.
    """

    def __init__(self, config: Any, num_answers: int) -> None:
        super().__init__()
        self.transform = BlipTextPredictionHeadTransform(config)
        self.inherited = nn.Linear(config.hidden_size, num_answers)
        self.correction = nn.Linear(config.hidden_size, num_answers)
        nn.init.zeros_(self.correction.weight)
        nn.init.zeros_(self.correction.bias)

    @torch.no_grad()
    def inherit(self, lm_head: Any, answer_token_ids: list[list[int]]) -> None:
        """Copies the transform of BLIP's output layer, and its row for each answer's first token.

        An answer of several tokens is less likely than its first token, so its bias is lowered by a fixed amount. An
        answer with no tokens takes the row of token 0.
        """
        first_token_ids = [token_ids[0] if token_ids else 0 for token_ids in answer_token_ids]
        later_log_probs = [_LATER_TOKENS_LOG_PROB if len(token_ids) > 1 else 0 for token_ids in answer_token_ids]

        self.transform.load_state_dict(lm_head.transform.state_dict())
        self.inherited.weight.copy_(lm_head.decoder.weight[first_token_ids])
        self.inherited.bias.copy_(lm_head.decoder.bias[first_token_ids] + torch.tensor(later_log_probs))

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        """Maps the decoder's states, of shape [questions, width], to fp32 logits of shape [questions, answers]."""
        hidden_states = self.transform(hidden_states)
        correction_scale = hidden_states.shape[1] ** -0.5
        return self.inherited(hidden_states).float() + self.correction(hidden_states).float() * correction_scale


class BlipNetwork(VqaNetwork):
    """Answers with BLIP's question `encoder` and answer `decoder`, or with some of their layers.

    The encoder's configuration has two more settings: `patch_grid`, and `kept_layers`, which lists the indices that its
    layers have in the teacher.
    """

    groups_tokens_by_image = True
    has_attention_sinks = True

    def __init__(self, text_encoder: Any, bridge: Bridge, encoder: Any, decoder: Any, num_answers: int) -> None:
        super().__init__()
        self.text_encoder = text_encoder
        self.bridge = bridge
        self.encoder = encoder
        self.decoder = decoder
        self.head = AnswerHead(decoder.config, num_answers)

    @classmethod
    def from_blip(cls, name: str, settings: VqaStudentConfig, answers: list[str]) -> Self:
        """Starts a student from a pretrained BLIP and a pretrained text encoder, with a random bridge between them."""
        blip = load_blip(name)
        text_encoder = backbones.load_text_encoder(str(settings.text_encoder), settings.text_layers)
        blip_embeddings = blip.text_encoder.get_input_embeddings().weight.data
        bridge = Bridge.between(text_encoder, blip_embeddings, settings.blip.bridge_width)

        bos_token_id = blip.config.text_config.bos_token_id
        encoder = _prune_stack(blip.text_encoder, settings.blip.layers, bos_token_id)
        encoder.config.patch_grid = settings.blip.patch_grid
        decoder = _prune_stack(blip.text_decoder.bert, settings.blip.decoder_layers, bos_token_id)

        network = cls(text_encoder, bridge, encoder, decoder, len(answers))
        answer_token_ids = backbones.tokenize_answers(backbones.load_text_tokenizer(name), answers)
        network.head.inherit(blip.text_decoder.cls.predictions, answer_token_ids)
        return network

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Loads the network of an export."""
        text_encoder = backbones.load_text_encoder(str(folder / TEXT_ENCODER))
        with explain_load_errors(folder, "a student"):
            bridge_stack = _load_stack(folder / _BRIDGE_FOLDER)
            encoder = _load_stack(folder / _ENCODER_FOLDER)
            decoder = _load_stack(folder / _DECODER_FOLDER)
            linear_weights = load_file(folder / _LINEAR_LAYERS_FILE)

            bridge = Bridge(bridge_stack.config)
            bridge.stack = bridge_stack
            num_answers = len(linear_weights["head.inherited.bias"])
            network = cls(text_encoder, bridge, encoder, decoder, num_answers)
            network._linear_layers().load_state_dict(linear_weights)
        return network

    def save(self, folder: Path, answers: list[str]) -> None:
        save_model(self.text_encoder, folder / TEXT_ENCODER)
        save_model(self.bridge.stack, folder / _BRIDGE_FOLDER)
        save_model(self.encoder, folder / _ENCODER_FOLDER)
        save_model(self.decoder, folder / _DECODER_FOLDER)
        save_file(self._linear_layers().state_dict(), folder / _LINEAR_LAYERS_FILE)

    def _linear_layers(self) -> nn.ModuleDict:
        """Returns the modules that belong to no stock model, under the names that they have in an export."""
        return nn.ModuleDict({"enter": self.bridge.enter, "leave": self.bridge.leave, "head": self.head})

    @property
    def num_answers(self) -> int:
        return self.head.inherited.out_features

    def frozen_modules(self, settings: VqaStudentConfig) -> list[nn.Module]:
        text_layers = text_encoder_layers(self.text_encoder)
        return [
            self.bridge.stack.embeddings.word_embeddings,  # The bridge is given embeddings, and never reads these.
            self.head.transform,
            self.head.inherited,
            *frozen_part([self.text_encoder.embeddings], text_layers, settings.text_layers_trained),
            *frozen_part([self.encoder.embeddings], self.encoder.encoder.layer, settings.blip.layers_trained),
            *frozen_part([self.decoder.embeddings], self.decoder.encoder.layer, settings.blip.decoder_layers_trained),
        ]

    def encode_images(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """Returns the cached patches of BLIP's image encoder, pooled to any `patch_grid`: [images, patches, width]."""
        patches = features.to(self.encoder.dtype)
        return pool_patches(patches.mT, self.encoder.config.patch_grid).mT

    def forward(
        self,
        image_states: torch.Tensor,
        text: PackedQuestions,
        question_images: torch.Tensor | None = None,
        cached_text_states: torch.Tensor | None = None,
    ) -> Outputs:
        """Answers a batch of questions. It finds each question's image in `text.by_image`, not in `question_images`."""
        assert text.by_image is not None
        inputs_embeds = self.bridge(bridge_inputs(self.text_encoder, text), text.packing)  # [tokens, width]
        questions = encode_questions(self.encoder, inputs_embeds, text.packing, image_states, text.by_image)

        # The decoder's vocabulary was cut down to the start token, whose id is therefore 0.
        start_ids = torch.zeros_like(text.packing.first_token_indices)
        decoder_states = decode_first_step(self.decoder, start_ids, questions)  # [questions, width]
        return Outputs(questions.cls_states, questions.attention_scores, self.head(decoder_states))

    def answer_probs(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns each answer's probability. Like the tokens of BLIP's output layer, the answers share one softmax."""
        return logits.softmax(dim=-1)

    def answer_loss(self, logits: torch.Tensor, target_probs: torch.Tensor) -> torch.Tensor:
        return losses.kl(logits, target_probs)

    def align_targets(self, targets: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the teacher's outputs at only the layers that this student keeps, and pooled to its grid."""
        config = self.encoder.config
        targets = dict(targets)
        # These two terms' targets have the teacher's layers on axis 1.
        for term in ("cls", "object"):
            if term in targets and len(config.kept_layers) < targets[term].shape[1]:
                targets[term] = torch.stack([targets[term][:, layer] for layer in config.kept_layers], dim=1)

        # A logit is linear in its patch, so the mean of some patches' logits is the logit of their mean patch.
        if "object" in targets and config.patch_grid:
            targets["object"] = pool_patches(targets["object"].float(), config.patch_grid)
        return targets

    def attended_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Returns the boxes of the pooled grid or, with no pooling, of the stored patches' own square grid."""
        # The stored regions are the CLS token and a square of patches. `isqrt` rounds the extra one away.
        return patch_boxes(self.encoder.config.patch_grid or math.isqrt(len(boxes)))

    def flops(self, size: PassSize, *, has_cached_text_states: bool) -> int:
        patch_grid = self.encoder.config.patch_grid
        # A pooled image has the CLS token and then its grid.
        patches_per_image = 1 + patch_grid**2 if patch_grid else size.regions_per_image

        total = size.tokens * flops_per_token(self.text_encoder, is_bottom=True)
        total += size.tokens * flops_per_token(self.bridge)
        total += _stack_flops(self.encoder, size.tokens, size.images * patches_per_image, keys_need_gradient=False)
        total += _stack_flops(self.decoder, size.questions, size.tokens, keys_need_gradient=True)
        return total + size.questions * flops_per_token(self.head)


def check_student_fits_blip(name: str, blip_config: Any, settings: BlipStudentConfig) -> None:
    """Refuses settings that ask for more layers, or for a finer grid of patches, than the BLIP has."""
    num_layers = blip_config.text_config.num_hidden_layers
    patches_per_side = blip_config.vision_config.image_size // blip_config.vision_config.patch_size
    limits = {"layers": num_layers, "decoder_layers": num_layers, "patch_grid": patches_per_side}
    for key, limit in limits.items():
        value = getattr(settings, key)
        if value is not None and value > limit:
            raise UserError(f"student.blip.{key} is {value}, and {name} has {limit}. Lower it.")


def _prune_stack(stack: Any, num_layers: int | None, token_id: int) -> Any:
    """Cuts a stack down, in place, to `num_layers` evenly spaced layers and to the embedding of one token.

    The last layer is always kept, and None keeps them all.
    """
    layers = stack.encoder.layer
    num_layers = num_layers or len(layers)
    kept_layers = [len(layers) * (index + 1) // num_layers - 1 for index in range(num_layers)]
    stack.encoder.layer = nn.ModuleList(layers[index] for index in kept_layers)

    token_embedding = stack.embeddings.word_embeddings.weight.data[token_id, None]  # [1, width]
    stack.embeddings.word_embeddings = nn.Embedding.from_pretrained(token_embedding.clone())

    stack.config = copy.deepcopy(stack.config)  # BLIP's encoder and decoder share one configuration.
    remove_vocabulary(stack.config)
    stack.config.update({"num_hidden_layers": num_layers, "kept_layers": kept_layers})
    return stack


def _load_stack(folder: Path) -> Any:
    config = BlipTextConfig.from_pretrained(folder)
    model_kwargs = {"add_pooling_layer": False}
    return load_model(BlipTextModel, folder, config=config, model_kwargs=model_kwargs, role="a part of a student")


def _stack_flops(stack: Any, num_queries: int, num_keys: int, *, keys_need_gradient: bool) -> int:
    """Returns the operations of a stack that has `num_queries` tokens, which attend to `num_keys` from elsewhere.

    The cross-attention's key and value projections run once for each key, and all else once for each query.
    `keys_need_gradient` says whether the gradient goes on into the states that the keys are made from.
    """
    key_projections = []
    for layer in stack.encoder.layer:
        key_projections += [layer.crossattention.self.key, layer.crossattention.self.value]

    flops_per_query = flops_per_token(stack) - flops_per_token(*key_projections)
    flops_per_key = flops_per_token(*key_projections, is_bottom=not keys_need_gradient)
    return num_queries * flops_per_query + num_keys * flops_per_key
