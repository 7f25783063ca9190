"""VL-BERT (Su et al. 2020) for question answering, on a stock BERT."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers import BertConfig, BertModel, BertPreTrainedModel
from transformers.models.bert.modeling_bert import BertPredictionHeadTransform

_WAVES = 256
BOX_SIZE = 4 * 2 * _WAVES
_QUESTION, _ANSWER, _IMAGE = 0, 1, 2


def embed_boxes(boxes: torch.Tensor) -> torch.Tensor:
    """... × 4 → ... × BOX_SIZE: sines and cosines of each box's centre and size, in percent of the image."""
    near, far = (100 * boxes).chunk(2, dim=-1)
    wavelengths = 1000 ** (torch.arange(_WAVES, device=boxes.device) / _WAVES)
    angles = torch.cat([(near + far) / 2, far - near], dim=-1)[..., None] / wavelengths
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2)


class VlBertConfig(BertConfig):
    """With `feature_size`, `mask_token_id` and `sep_token_id`. Under BERT's type, `AutoModel` would load half of it."""

    model_type = "vl-bert"


class VlBertForQuestionAnswering(BertPreTrainedModel):
    config_class = VlBertConfig

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.bert = BertModel(config, add_pooling_layer=False)
        self.dropout = nn.Dropout(config.hidden_dropout_prob)
        self.projection = nn.Linear(BOX_SIZE + config.feature_size, width)
        self.text_norm, self.region_norm = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.image_token, self.end_token = nn.Embedding(1, width), nn.Embedding(1, width)
        self.transform = BertPredictionHeadTransform(config)
        self.cls = nn.Linear(width, config.num_labels)
        self.post_init()

    def see(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """images × (1 + regions) × width. The first is the whole image, with the mean of its regions' features."""
        features, boxes = features.float(), boxes.float()
        whole = nn.functional.pad(torch.zeros_like(boxes[:, :1, :2]), (0, 2), value=1)
        features = torch.cat([features.mean(dim=1, keepdim=True), features], dim=1)
        both = torch.cat([embed_boxes(torch.cat([whole, boxes], dim=1)), features], dim=2)
        return self.projection(self.dropout(both.to(self.dtype))).relu()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, objects: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The logits, the state of [MASK], and its last attention to the regions, as questions × heads × regions.

        The stream is `[CLS] question [SEP] [MASK] [SEP] regions [END]`. Any padding stands before [MASK].
        """
        at, regions, zero = ids.shape[1], objects.shape[1], torch.zeros_like(ids[:, :1])
        ids = torch.cat([ids, zero + self.config.mask_token_id, zero + self.config.sep_token_id], dim=1)
        text = self.bert.embeddings.word_embeddings(ids) + self.text_norm(objects[:, :1])
        stream = torch.cat([text, self.image_token(zero) + self.region_norm(objects), self.end_token(zero)], dim=1)

        place, length = torch.arange(stream.shape[1], device=ids.device), mask.sum(dim=1, keepdim=True)
        after = (place - at).clamp(max=2) + (place == at + 2 + regions)  # All regions share one position.
        segments = torch.where(place < at, _QUESTION, torch.where(place < at + 2, _ANSWER, _IMAGE))
        positions = torch.where(place < at, place, length + after)
        x = self.bert.embeddings(inputs_embeds=stream, token_type_ids=segments[None], position_ids=positions)

        # Layer by layer, since `BertModel` reads its mask on the host, and cannot be compiled to give its attention.
        is_padding = nn.functional.pad(1 - mask, (0, regions + 3))[:, None, None]
        bias, (*layers, last) = is_padding.to(x.dtype) * torch.finfo(x.dtype).min, self.bert.encoder.layer
        for layer in layers:
            x = layer(x, bias)
        x, attention = last.attention(x, bias)
        state = last.feed_forward_chunk(x)[:, at]
        return self.cls(self.dropout(self.transform(state))), state, attention[:, :, at, at + 3 : -1]
