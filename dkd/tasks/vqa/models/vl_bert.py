"""The VL-BERT baseline (Su et al. 2020), and the weights that it starts from.

`transformers` has no VL-BERT. The model is in `dkd.standalone.vl_bert`, which every export has a copy of.
"""

import pickle
import re
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from dkd.api import UserError, expand_user, explain_load_errors, flops_per_token, load_model
from dkd.images.regions import FeatureKind
from dkd.standalone.vl_bert import BOX_SIZE, VlBertConfig, VlBertForQuestionAnswering
from dkd.tasks.vqa.data.batch import PackedQuestions
from dkd.tasks.vqa.models.answer_layer import init_answer_layer
from dkd.tasks.vqa.models.backbones import check_feature_size
from dkd.tasks.vqa.models.base import Outputs, PassSize, frozen_part
from dkd.tasks.vqa.models.single_stream import SingleStreamNetwork, inherited_settings, load_bert
from dkd.tasks.vqa.models.text import padded_input_ids
from dkd.tasks.vqa.recipe import VqaStudentConfig

_Weights = dict[str, torch.Tensor]

_NUM_SEGMENTS = 3
"""The sequence has a segment for the question, one for the answer's [MASK], and one for the image."""
_NUM_ADDED_TOKENS = 4
"""The sequence has these beside the question and the regions: [MASK], [SEP], the whole image and an end token."""
_WEIGHT_RENAMES = {
    r"vlbert\.(word|position|token_type)_embeddings": r"bert.embeddings.\1_embeddings",
    r"vlbert\.embedding_LayerNorm": "bert.embeddings.LayerNorm",
    r"vlbert\.encoder": "bert.encoder",
    r"vlbert\.end_embedding": "end_token",
    r"vlbert\.visual_ln_text": "text_norm",
    r"vlbert\.visual_ln_object": "region_norm",
    r"vlbert\.mlm_head\.predictions\.transform|final_mlp\.0": "transform",
    r"image_feature_extractor\.obj_downsample\.1": "projection",
    r"object_linguistic_embeddings": "image_token",
}
"""Maps a pattern for the start of a weight's name in the authors' checkpoints to the start of dkd's name for it."""


class VlBertNetwork(SingleStreamNetwork):
    """Wraps a `VlBertForQuestionAnswering`, which answers from a [MASK] token that follows the question."""

    @classmethod
    def from_settings(cls, settings: VqaStudentConfig, kind: FeatureKind, num_answers: int, tokenizer: Any) -> Self:
        bert = load_bert(settings)
        bert_settings = inherited_settings(bert) | {"type_vocab_size": _NUM_SEGMENTS}
        config = VlBertConfig(
            **bert_settings,
            # The tokenizer of a model with random weights (`seeded`) has no [MASK], so token 0 stands in.
            mask_token_id=tokenizer.mask_token_id or 0,
            sep_token_id=tokenizer.sep_token_id,
            feature_size=kind.size,
            num_labels=num_answers,
            attn_implementation="eager",
        )
        model = VlBertForQuestionAnswering(config)
        init_answer_layer(model.cls)

        random_weights = model.state_dict()
        if settings.checkpoint:
            pretrained_weights = _weights_from_checkpoint(settings, kind, random_weights)
        else:
            pretrained_weights = _weights_from_bert(bert, random_weights)
        model.load_state_dict(random_weights | pretrained_weights)
        return cls(model)

    @classmethod
    def load(cls, folder: Path) -> Self:
        role = "a VL-BERT"
        with explain_load_errors(folder, role):
            config = VlBertConfig.from_pretrained(folder, attn_implementation="eager")
        return cls(load_model(VlBertForQuestionAnswering, folder, config=config, role=role))

    def frozen_modules(self, settings: VqaStudentConfig) -> list[nn.Module]:
        """Returns the modules that do not train.

        What embeds the regions always trains. So does the table of segments, since one segment is the image's.
        """
        bert = self.model.bert
        text_embeddings = [bert.embeddings.word_embeddings, bert.embeddings.position_embeddings]
        return frozen_part(text_embeddings, bert.encoder.layer, settings.text_layers_trained)

    def encode_images(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return self.model.encode_images(features, boxes)

    def forward(
        self,
        image_states: torch.Tensor,
        text: PackedQuestions,
        question_images: torch.Tensor,
        cached_text_states: torch.Tensor | None = None,
    ) -> Outputs:
        """Answers a batch of questions. The [MASK] token stands in for CLS."""
        input_ids = padded_input_ids(text)  # [questions, length]
        attention_mask = text.packing.attention_mask.long()
        logits, answer_states, attention_probs = self.model(input_ids, attention_mask, image_states[question_images])

        # The model gives only probabilities. Their logarithms serve as scores, from which a softmax restores their
        # ratios.
        attention_scores = attention_probs.detach().float().log()  # [questions, heads, regions]
        return Outputs(answer_states[:, None], attention_scores[:, None], logits)

    def flops(self, size: PassSize, *, has_cached_text_states: bool) -> int:
        num_regions = size.images * (size.regions_per_image + 1)  # The whole image is one more region.
        num_positions = size.tokens + size.questions * (size.regions_per_image + _NUM_ADDED_TOKENS)
        total = num_regions * flops_per_token(self.model.projection)
        total += num_positions * flops_per_token(self.model.bert.encoder)
        return total + size.questions * flops_per_token(self.model.transform, self.model.cls)


def read_checkpoint(name: str) -> _Weights:
    """Reads a checkpoint file of VL-BERT's authors, and returns its weights under dkd's names. No code in it is run."""
    with explain_load_errors(name, "a VL-BERT checkpoint for precomputed features"):
        try:
            checkpoint = torch.load(expand_user(name), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, EOFError):
            raise ValueError("it is damaged, or holds more than weights") from None
        if not isinstance(checkpoint, dict):
            raise ValueError("it is not a dictionary of weights")

        state_dict = checkpoint.get("state_dict", checkpoint)
        # A checkpoint from distributed training has `module.` before every name.
        weights = {key.removeprefix("module."): value for key, value in state_dict.items()}
        if any(key.startswith("image_feature_extractor.backbone.") for key in weights):
            raise ValueError("it was trained end to end, and reads the features of its own ResNet")

        for pattern, replacement in _WEIGHT_RENAMES.items():
            weights = {re.sub(f"^(?:{pattern})", replacement, key): value for key, value in weights.items()}
        if "projection.weight" not in weights:
            raise ValueError("it has no projection of regions")
    return weights


def _weights_from_checkpoint(settings: VqaStudentConfig, kind: FeatureKind, model_weights: _Weights) -> _Weights:
    """Returns the checkpoint's value for each of the model's weights but the answer layer's. Refuses another shape."""
    name = str(settings.checkpoint)
    checkpoint = read_checkpoint(name)
    # The projection reads the encoding of a region's box beside its features.
    check_feature_size(name, checkpoint["projection.weight"].shape[1] - BOX_SIZE, kind)

    needed_keys = [key for key in model_weights if not key.startswith("cls.")]
    mismatched_keys = []
    for key in needed_keys:
        if key not in checkpoint or checkpoint[key].shape != model_weights[key].shape:
            mismatched_keys.append(key)
    # A BERT weight that only the checkpoint has is a mismatch too, such as one of a further layer.
    for key in checkpoint:
        if key.startswith("bert.") and key not in model_weights:
            mismatched_keys.append(key)
    if mismatched_keys:
        raise UserError(
            f"{name} differs from {settings.text_encoder} in {mismatched_keys[0]}. Set student.text_encoder to the "
            "BERT that it was made from."
        )
    return {key: checkpoint[key] for key in needed_keys}


def _weights_from_bert(bert: Any, model_weights: _Weights) -> _Weights:
    """Returns the weights that a VL-BERT takes from a BERT, given the VL-BERT's random `model_weights`."""
    weights = {f"bert.{key}": value for key, value in bert.state_dict().items()}

    # These norms scale the image's share of each input. They start at 0, so that the model is BERT itself at first.
    weights["text_norm.weight"] = torch.zeros(bert.config.hidden_size)
    weights["region_norm.weight"] = torch.zeros(bert.config.hidden_size)

    # A segment that BERT has no embedding for keeps its random one.
    key = "bert.embeddings.token_type_embeddings.weight"
    num_bert_segments = len(weights[key])
    weights[key] = torch.cat([weights[key], model_weights[key][num_bert_segments:]])[:_NUM_SEGMENTS]
    return weights
