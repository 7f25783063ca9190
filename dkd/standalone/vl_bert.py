"""VL-BERT (Su et al. 2020) for question answering, on a stock BERT."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers import BertConfig, BertModel, BertPreTrainedModel
from transformers.models.bert.modeling_bert import BertPredictionHeadTransform

_NUM_WAVELENGTHS = 256
BOX_SIZE = 4 * 2 * _NUM_WAVELENGTHS
"""A box's embedding has a sine and a cosine of each of its four coordinates at each wavelength."""

_QUESTION_SEGMENT = 0
_ANSWER_SEGMENT = 1
_IMAGE_SEGMENT = 2


def embed_boxes(boxes: torch.Tensor) -> torch.Tensor:
    """Maps [..., 4] to [..., BOX_SIZE]: sines and cosines of each box's centre and size, in percent of the image."""
    top_left, bottom_right = (100 * boxes).chunk(2, dim=-1)
    centre_and_size = torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], dim=-1)
    wavelengths = 1000 ** (torch.arange(_NUM_WAVELENGTHS, device=boxes.device) / _NUM_WAVELENGTHS)
    angles = centre_and_size[..., None] / wavelengths  # [..., 4, wavelengths]
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class VlBertConfig(BertConfig):
    """Adds `feature_size`, `mask_token_id` and `sep_token_id` to BERT's configuration.

    It has a type of its own, because under BERT's, `AutoModel` would load half of the model.
    """

    model_type = "vl-bert"


class VlBertForQuestionAnswering(BertPreTrainedModel):
    """Answers from a [MASK] token, in the sequence `[CLS] question [SEP] [MASK] [SEP] image regions [END]`."""

    config_class = VlBertConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.bert = BertModel(config, add_pooling_layer=False)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.projection = nn.Linear(BOX_SIZE + config.feature_size, width)
        self.text_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.region_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.image_token = nn.Embedding(1, width)
        self.end_token = nn.Embedding(1, width)
        self.transform = BertPredictionHeadTransform(config)
        self.cls = nn.Linear(width, config.num_labels)
        self.post_init()

    def encode_images(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """Returns the regions' states, as [images, 1 + regions, width].

        `features` is [images, regions, feature size], and `boxes` is [images, regions, 4]. The added first state stands
        for the whole image, by its mean features.
        """
        features = features.float()
        features = torch.cat([features.mean(dim=1, keepdim=True), features], dim=1)

        boxes = boxes.float()
        whole_image_box = nn.functional.pad(torch.zeros_like(boxes[:, :1, :2]), (0, 2), value=1)  # (0, 0, 1, 1)
        boxes = torch.cat([whole_image_box, boxes], dim=1)

        inputs = torch.cat([embed_boxes(boxes), features], dim=2)
        return self.projection(self.dropout(inputs.to(self.dtype))).relu()

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, region_states: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Returns the logits, the state of [MASK], and the last layer's attention from [MASK] to the regions.

        `region_states` is [questions, 1 + regions, width], from `encode_images`. The attention is [questions, heads,
        regions], and leaves out the whole image and [END].
        """
        mask_index = input_ids.shape[1]  # Any padding stands before [MASK].
        hidden_states = self._embed(input_ids, attention_mask, region_states)

        # The layers run one by one, since `BertModel` reads its mask on the host, and cannot be compiled to give its
        # attention.
        # The 3 are [MASK], [SEP] and [END], which like the regions are never padding.
        is_padding = nn.functional.pad(1 - attention_mask, (0, region_states.shape[1] + 3))[:, None, None]
        additive_mask = is_padding.to(hidden_states.dtype) * torch.finfo(hidden_states.dtype).min
        *layers, last_layer = self.bert.encoder.layer
        for layer in layers:
            hidden_states = layer(hidden_states, additive_mask)
        hidden_states, attention_probs = last_layer.attention(hidden_states, additive_mask)
        mask_state = last_layer.feed_forward_chunk(hidden_states)[:, mask_index]

        logits = self.cls(self.dropout(self.transform(mask_state)))
        first_region_index = mask_index + 3  # [MASK], [SEP] and the whole image come before it.
        return logits, mask_state, attention_probs[:, :, mask_index, first_region_index:-1]

    def _embed(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, region_states: torch.Tensor
    ) -> torch.Tensor:
        """Returns the embeddings of the whole sequence, as [questions, positions, width]."""
        mask_index = input_ids.shape[1]
        end_index = mask_index + 2 + region_states.shape[1]  # [MASK] and [SEP] come before the regions.
        zeros = torch.zeros_like(input_ids[:, :1])  # [questions, 1], from which each single token is made.

        input_ids = torch.cat([input_ids, zeros + self.config.mask_token_id, zeros + self.config.sep_token_id], dim=1)
        # Each text token has the whole image's state added to it, and each region has the image token added.
        text = self.bert.embeddings.word_embeddings(input_ids) + self.text_norm(region_states[:, :1])
        image = self.image_token(zeros) + self.region_norm(region_states)
        inputs_embeds = torch.cat([text, image, self.end_token(zeros)], dim=1)

        indices = torch.arange(inputs_embeds.shape[1], device=input_ids.device)
        is_question = indices < mask_index
        later_segment_ids = torch.where(indices < mask_index + 2, _ANSWER_SEGMENT, _IMAGE_SEGMENT)
        segment_ids = torch.where(is_question, _QUESTION_SEGMENT, later_segment_ids)

        # The positions go on from the question's real length, and all the regions share one.
        question_lengths = attention_mask.sum(dim=1, keepdim=True)
        # So the offset is 0 for [MASK], 1 for [SEP], 2 for every region, and 3 for [END].
        offsets = (indices - mask_index).clamp(max=2) + (indices == end_index)
        position_ids = torch.where(is_question, indices, question_lengths + offsets)
        return self.bert.embeddings(
            inputs_embeds=inputs_embeds, token_type_ids=segment_ids[None], position_ids=position_ids
        )
