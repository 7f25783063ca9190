"""VL-BERT as a student: what it starts from, and `Network`'s methods. It is a baseline, like VisualBERT."""

import pickle
import re
from typing import Any, Self

import torch
from torch import nn

from dkd.errors import UserError
from dkd.images.regions import FeatureKind
from dkd.io.paths import expanded
from dkd.sdk.models.pretrained import load_weights, loading
from dkd.sdk.nn.flops import flops_per_row
from dkd.standalone.vl_bert import BOX_SIZE, VlBertConfig, VlBertForQuestionAnswering
from dkd.tasks.vqa.data.batch import Text
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.network import Outputs
from dkd.tasks.vqa.models.visualbert import AS_IN_BERT, VisualBert, load_bert
from dkd.tasks.vqa.recipe import VqaStudentConfig

_ROLE = "a VL-BERT checkpoint for precomputed features"
_OUR_NAMES = {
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


class VlBert(VisualBert):
    @classmethod
    def start(cls, settings: VqaStudentConfig, kind: FeatureKind, answers: int, tokenizer: Any) -> Self:
        bert = load_bert(settings)
        shape = {key: getattr(bert.config, key) for key in AS_IN_BERT} | {"type_vocab_size": 3}
        tokens = {"mask_token_id": tokenizer.mask_token_id or 0, "sep_token_id": tokenizer.sep_token_id}
        config = VlBertConfig(
            **shape, **tokens, feature_size=kind.size, num_labels=answers, attn_implementation="eager"
        )
        model = VlBertForQuestionAnswering(config)
        backbones.start_output(model.cls)
        weights = model.state_dict()
        if settings.checkpoint:
            started = _fitting(settings, kind, weights)
        else:  # The image's share starts at 0, so that the stream is BERT's own at first.
            started = {f"bert.{name}": value for name, value in bert.state_dict().items()}
            started |= {name: torch.zeros(config.hidden_size) for name in ("text_norm.weight", "region_norm.weight")}
            types = "bert.embeddings.token_type_embeddings.weight"
            started[types] = torch.cat([started[types], weights[types][len(started[types]) :]])[:3]
        model.load_state_dict(weights | started)
        return cls(model)

    @classmethod
    def load(cls, name: str) -> Self:
        with loading(name, "a VL-BERT"):
            config = VlBertConfig.from_pretrained(name, attn_implementation="eager")
            return cls(load_weights(VlBertForQuestionAnswering, expanded(name), config, None))

    def frozen(self, settings: VqaStudentConfig) -> list[nn.Module]:
        """What embeds the regions always trains, and so do the segments, of which one is theirs."""
        bert = self.model.bert
        tables = [bert.embeddings.word_embeddings, bert.embeddings.position_embeddings]
        return backbones.untrained(tables, bert.encoder.layer, settings.text_layers_trained)

    def see(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return self.model.see(features, boxes)

    def forward(self, objects: torch.Tensor, text: Text, images: torch.Tensor, states: None = None) -> Outputs:
        ids = text.packing.spread(text.ids.flatten()[text.at])
        logits, state, attention = self.model(ids, text.packing.mask.long(), objects[images])
        return Outputs(state[:, None], attention[:, None].detach().float().log(), logits)

    def flops(self, images: int, regions: int, questions: int, words: int, *, reads_states: bool) -> int:
        model, tokens = self.model, words + questions * (regions + 4)
        total = images * (regions + 1) * flops_per_row(model.projection) + tokens * flops_per_row(model.bert.encoder)
        return total + questions * flops_per_row(model.transform, model.cls)


def read_checkpoint(name: str) -> dict[str, torch.Tensor]:
    """Its authors' file, under dkd's names. Nothing in it is run."""
    with loading(name, _ROLE):
        try:
            saved = torch.load(expanded(name), map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, EOFError):
            raise ValueError("it is damaged, or holds more than weights") from None
        if not isinstance(saved, dict):
            raise ValueError("it is not a dictionary of weights")
        weights = {key.removeprefix("module."): value for key, value in saved.get("state_dict", saved).items()}
        if any(key.startswith("image_feature_extractor.backbone.") for key in weights):
            raise ValueError("it was trained end to end, and reads the features of its own ResNet")
        for theirs, ours in _OUR_NAMES.items():
            weights = {re.sub(f"^(?:{theirs})", ours, key): value for key, value in weights.items()}
        if "projection.weight" not in weights:
            raise ValueError("it has no projection of regions")
    return weights


def _fitting(settings: VqaStudentConfig, kind: FeatureKind, own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The checkpoint's weight for each of the student's `own`, but for the answers' layer."""
    name, given = settings.checkpoint, read_checkpoint(str(settings.checkpoint))
    if (size := given["projection.weight"].shape[1] - BOX_SIZE) != kind.size:
        raise UserError(f"{name} reads features of size {size}, not {kind}.")
    wanted = [key for key in own if not key.startswith("cls.")]
    unfit = [key for key in wanted if key not in given or given[key].shape != own[key].shape]
    if unfit := unfit or [key for key in given if key.startswith("bert.") and key not in own]:
        raise UserError(
            f"{name} differs from {settings.text_encoder} in {unfit[0]}. Set student.text_encoder to the BERT that it "
            "was made from."
        )
    return {key: given[key] for key in wanted}
