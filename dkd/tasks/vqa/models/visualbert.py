"""VisualBERT (Li et al. 2019), one BERT over a question's tokens and an image's regions, with `Network`'s methods.

It is a baseline, and runs as stock `transformers` has it, on padded batches.
"""

from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers import AutoConfig, VisualBertConfig, VisualBertForQuestionAnswering

from dkd.errors import UserError
from dkd.images.regions import FeatureKind
from dkd.sdk.models import hub
from dkd.sdk.models.pretrained import load_weights, loading
from dkd.sdk.models.saving import save_model
from dkd.sdk.nn.flops import flops_per_row
from dkd.tasks.vqa.data.batch import Text
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.network import Outputs
from dkd.tasks.vqa.recipe import VqaStudentConfig

AS_IN_BERT = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "hidden_act"),
    *("max_position_embeddings", "type_vocab_size", "initializer_range", "layer_norm_eps", "pad_token_id"),
)


class VisualBert(nn.Module):
    def __init__(self, model: Any) -> None:
        """`model` is a `VisualBertForQuestionAnswering`."""
        super().__init__()
        self.model = model

    @classmethod
    def start(cls, settings: VqaStudentConfig, kind: FeatureKind, answers: int, tokenizer: Any) -> Self:
        """With a new head."""
        if name := settings.checkpoint:
            model = _load(name, may_lack="cls.")
            if model.config.visual_embedding_dim != kind.size:
                raise UserError(f"{name} reads features of size {model.config.visual_embedding_dim}, not {kind}.")
            if model.config.vocab_size != (pieces := len(tokenizer)):
                raise UserError(
                    f"{name} reads {model.config.vocab_size:,} pieces, and {settings.text_encoder} has {pieces:,}. "
                    "Set student.text_encoder to the BERT that it was made from."
                )
        else:
            model = _from_bert(settings, kind)
        model.config.num_labels = model.num_labels = answers
        model.cls = nn.Linear(model.config.hidden_size, answers)
        backbones.start_output(model.cls)
        return cls(model)

    @classmethod
    def load(cls, name: str) -> Self:
        return cls(_load(name))

    def save(self, folder: Path, answers: list[str]) -> None:
        backbones.name_answers(self.model.config, answers)
        save_model(self.model, folder)

    @property
    def answers(self) -> int:
        return self.model.config.num_labels

    @property
    def width(self) -> int:
        return self.model.config.hidden_size

    @property
    def output(self) -> nn.Linear:
        return self.model.cls

    def frozen(self, settings: VqaStudentConfig) -> list[nn.Module]:
        """What embeds the regions always trains."""
        bert = self.model.visual_bert
        tables = [getattr(bert.embeddings, f"{one}_embeddings") for one in ("word", "position", "token_type")]
        return [bert.pooler, *backbones.untrained(tables, bert.encoder.layer, settings.text_layers_trained)]

    def see(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """It reads no boxes, and no image without its question."""
        return features.to(self.model.dtype)

    def forward(self, objects: torch.Tensor, text: Text, images: torch.Tensor, states: None = None) -> Outputs:
        """It answers from the question's last token, which stands in for CLS. Only the last layer's is given."""
        mask, ids = text.packing.mask.long(), text.packing.spread(text.ids.flatten()[text.at])
        seen = self.model(ids, mask, visual_embeds=objects[images], output_attentions=True, output_hidden_states=True)
        rows, last = torch.arange(ids.shape[0], device=ids.device), mask.sum(dim=1) - 2
        scores = seen.attentions[-1][rows, :, last, ids.shape[1] :].detach().float().log()
        return Outputs(seen.hidden_states[-1][rows, last, None], scores[:, None], seen.logits)

    def flops(self, images: int, regions: int, questions: int, words: int, *, reads_states: bool) -> int:
        bert, objects = self.model.visual_bert, questions * regions
        total = objects * flops_per_row(bert.embeddings) + (words + objects) * flops_per_row(bert.encoder)
        return total + questions * flops_per_row(self.model.cls)


def _load(name: str, may_lack: str | None = None) -> Any:
    folder = hub.locate(name, tokenizer=False)
    with loading(name, "a VisualBERT"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if config.model_type != "visual_bert":
            raise ValueError(f"it is a {config.model_type}")
        return load_weights(VisualBertForQuestionAnswering, folder, config, may_lack)


def load_bert(settings: VqaStudentConfig) -> Any:
    bert = backbones.load_text_encoder(str(settings.text_encoder), settings.text_layers)
    if (kind := bert.config.model_type) != "bert":
        raise UserError(f"{settings.architecture} starts from a BERT, and {settings.text_encoder} is a {kind}.")
    return bert


def _from_bert(settings: VqaStudentConfig, kind: FeatureKind) -> Any:
    """As its authors start it: the regions' tables are copies of the tokens'."""
    bert = load_bert(settings)
    shape = {key: getattr(bert.config, key) for key in AS_IN_BERT}
    model = VisualBertForQuestionAnswering(VisualBertConfig(visual_embedding_dim=kind.size, **shape))
    weights = bert.state_dict()
    for table in ("token_type_embeddings.weight", "position_embeddings.weight"):
        weights[f"embeddings.visual_{table}"] = weights[f"embeddings.{table}"]
    model.visual_bert.load_state_dict(model.visual_bert.state_dict() | weights)
    return model
