"""The LXMERT network, which serves as the teacher, as the student and as the LXMERT baselines."""

from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from dkd.api import explain_load_errors, flops_per_token, run_layer, save_model
from dkd.tasks.vqa.data.batch import PackedQuestions
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.answer_layer import set_answer_labels
from dkd.tasks.vqa.models.base import Outputs, PassSize, VqaNetwork, frozen_part
from dkd.tasks.vqa.models.lxmert.layers import cross_modal_layer, language_layer, object_layer
from dkd.tasks.vqa.models.text import TEXT_ENCODER, encode_text, padded_input_ids, text_encoder_layers, to_packed_tokens
from dkd.tasks.vqa.recipe import VqaStudentConfig

_PROJECTION_FILE = "projection.safetensors"
_LXMERT_FOLDER = "lxmert"
"""An LXMERT with no language encoder is exported into this folder, so that it cannot pass for the whole student."""


class LxmertNetwork(VqaNetwork):
    """An LXMERT that reads questions with its own language encoder, or with a `text_encoder` in its place.

    The weights stay in a stock `LxmertForQuestionAnswering`, but its `forward` is not used. This one runs on packed
    tokens, encodes an image once for all of its questions, and returns the attention scores from before the softmax.
    """

    def __init__(self, lxmert: Any, text_encoder: Any = None) -> None:
        super().__init__()
        self.lxmert = lxmert
        self.text_encoder = text_encoder

        width = lxmert.config.hidden_size
        text_width = text_encoder.config.hidden_size if text_encoder else width
        self.projection = nn.Identity() if text_width == width else nn.Linear(text_width, width)

    @classmethod
    def load(cls, folder: Path, *, has_text_encoder: bool) -> Self:
        """Loads the network of an export."""
        text_encoder = backbones.load_text_encoder(str(folder / TEXT_ENCODER)) if has_text_encoder else None
        # The LXMERT is at the top of the folder if it is the whole student, and in every export of format version 1.
        lxmert_folder = folder / _LXMERT_FOLDER if (folder / _LXMERT_FOLDER).is_dir() else folder
        network = cls(backbones.load_lxmert(str(lxmert_folder)), text_encoder)

        if has_text_encoder:
            with explain_load_errors(folder, "a student"):
                network.projection.load_state_dict(load_file(folder / _PROJECTION_FILE))
        return network

    def save(self, folder: Path, answers: list[str]) -> None:
        set_answer_labels(self.lxmert.config, answers)
        if self.text_encoder is None:
            save_model(self.lxmert, folder)
        else:
            save_model(self.lxmert, folder / _LXMERT_FOLDER)
            save_model(self.text_encoder, folder / TEXT_ENCODER)
            save_file(self.projection.state_dict(), folder / _PROJECTION_FILE)

    @property
    def num_answers(self) -> int:
        return self.lxmert.config.num_qa_labels

    @property
    def width(self) -> int:
        return self.lxmert.config.hidden_size

    @property
    def answer_layer(self) -> nn.Linear:
        return self.lxmert.answer_head.logit_fc[-1]

    @property
    def encoder(self) -> Any:
        """Returns the module with the language (`layer`), object (`r_layers`) and cross-modal (`x_layers`) layers."""
        return self.lxmert.lxmert.encoder

    def frozen_modules(self, settings: VqaStudentConfig) -> list[nn.Module]:
        # The regions' branch of the last layer never reaches the answer, so it would get no gradient.
        last_layer = self.encoder.x_layers[-1]
        frozen = [last_layer.visn_self_att, last_layer.visn_inter, last_layer.visn_output]

        lxmert_embeddings = self.lxmert.lxmert.embeddings
        if self.text_encoder is None:
            frozen += frozen_part([lxmert_embeddings], self.encoder.layer, settings.text_layers_trained)
        else:
            frozen.append(lxmert_embeddings)  # The text encoder replaces them.
            text_layers = text_encoder_layers(self.text_encoder)
            frozen += frozen_part([self.text_encoder.embeddings], text_layers, settings.text_layers_trained)

        frozen += frozen_part([self.encoder.visn_fc], self.encoder.r_layers, settings.object_layers_trained)
        return frozen

    def encode_images(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """Runs the object encoder, and returns region states of shape [images, regions, width]."""
        dtype = self.encoder.visn_fc.visn_fc.weight.dtype
        region_states = self.encoder.visn_fc(features.to(dtype), boxes.to(dtype))
        for layer in self.encoder.r_layers:
            region_states = run_layer(object_layer, layer, region_states)
        return region_states

    def encode_questions(self, text: PackedQuestions, cached_text_states: torch.Tensor | None = None) -> torch.Tensor:
        """Runs the language encoder or the text encoder, and returns word states of shape [tokens, width]."""
        if self.text_encoder is None:
            input_ids = padded_input_ids(text)  # [questions, length]
            token_type_ids = torch.zeros_like(input_ids)
            word_states = text.packing.from_grid(self.lxmert.lxmert.embeddings(input_ids, token_type_ids))
            for layer in self.encoder.layer:
                word_states = run_layer(language_layer, layer, word_states, text.packing)
            return word_states

        if cached_text_states is None:
            text_states = encode_text(self.text_encoder, text)  # [rows, row length, encoder width]
        else:
            text_states = cached_text_states.to(self.lxmert.dtype)
        return self.projection(to_packed_tokens(text_states, text))

    def forward(
        self,
        image_states: torch.Tensor,
        text: PackedQuestions,
        question_images: torch.Tensor | None = None,
        cached_text_states: torch.Tensor | None = None,
    ) -> Outputs:
        """Answers a batch of questions. Without `question_images`, the questions and the images go one to one."""
        word_states = self.encode_questions(text, cached_text_states)  # [tokens, width]
        region_states = image_states  # [images, regions, width]

        cls_states = []
        attention_scores = []
        for layer in self.encoder.x_layers:
            is_last = layer is self.encoder.x_layers[-1]
            word_states, region_states, layer_scores = run_layer(
                cross_modal_layer, layer, word_states, text.packing, region_states, question_images, is_last
            )
            question_images = None  # From here on, each question has its own region states.

            # The last layer returns the CLS states alone.
            cls_states.append(word_states if is_last else word_states[text.packing.first_token_indices])
            attention_scores.append(layer_scores)

        # The stock pooler takes a sequence and reads its first token, so it is given sequences of length 1.
        pooled = self.lxmert.lxmert.pooler(cls_states[-1][:, None])  # [questions, width]
        logits = self.lxmert.answer_head(pooled)  # [questions, answers]
        return Outputs(torch.stack(cls_states, dim=1), torch.stack(attention_scores, dim=1), logits)

    def flops(self, size: PassSize, *, has_cached_text_states: bool) -> int:
        encoder = self.encoder
        runs_text_encoder = self.text_encoder is not None and not has_cached_text_states
        # With cached text states no encoder counts, since an LXMERT that has a text encoder has no language layers.
        question_encoder = self.text_encoder if runs_text_encoder else encoder.layer
        num_regions = size.images * size.regions_per_image

        total = size.tokens * flops_per_token(question_encoder, self.projection, is_bottom=True)
        total += num_regions * flops_per_token(encoder.visn_fc, encoder.r_layers, is_bottom=True)

        for layer in encoder.x_layers:
            is_last = layer is encoder.x_layers[-1]
            cross_attention = layer.visual_attention
            self_attention = layer.lang_self_att

            # The words attend to the regions.
            total += size.tokens * flops_per_token(cross_attention.att.query, cross_attention.output)
            total += num_regions * flops_per_token(cross_attention.att.key, cross_attention.att.value)

            # The words attend to one another. In the last layer, only the CLS tokens are queries.
            num_queries = size.questions if is_last else size.tokens
            total += size.tokens * flops_per_token(self_attention.self.key, self_attention.self.value)
            total += num_queries * flops_per_token(self_attention.self.query, self_attention.output)
            total += num_queries * flops_per_token(layer.lang_inter, layer.lang_output)

            # The regions attend to the words. After that, each question has its own regions.
            if not is_last:
                total += size.tokens * flops_per_token(cross_attention.att.key, cross_attention.att.value)
                total += num_regions * flops_per_token(cross_attention.att.query)
                num_regions = size.questions * size.regions_per_image
                total += num_regions * flops_per_token(cross_attention.output, layer.visn_self_att)
                total += num_regions * flops_per_token(layer.visn_inter, layer.visn_output)

        return total + size.questions * flops_per_token(self.lxmert.lxmert.pooler, self.lxmert.answer_head)
