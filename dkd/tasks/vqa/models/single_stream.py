"""What VisualBERT and VL-BERT share. Each is a baseline in which one BERT reads both the words and the regions."""

from abc import abstractmethod
from pathlib import Path
from typing import Any, Self

from torch import nn

from dkd.api import UserError, save_model
from dkd.images.regions import FeatureKind
from dkd.tasks.vqa.models import backbones
from dkd.tasks.vqa.models.answer_layer import set_answer_labels
from dkd.tasks.vqa.models.base import VqaNetwork
from dkd.tasks.vqa.recipe import VqaStudentConfig

_INHERITED_SETTINGS = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "hidden_act",
    "max_position_embeddings",
    "type_vocab_size",
    "initializer_range",
    "layer_norm_eps",
    "pad_token_id",
)


class SingleStreamNetwork(VqaNetwork):
    """Wraps a `transformers` model whose answer layer is `cls`, and runs it unchanged, on padded batches.

    It has no cross-modal layers to distil, so its outputs cover only its last layer, for the analysis.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    @classmethod
    @abstractmethod
    def from_settings(cls, settings: VqaStudentConfig, kind: FeatureKind, num_answers: int, tokenizer: Any) -> Self:
        """Starts a student with a new head, from `student.checkpoint` or else from the BERT `student.text_encoder`."""

    @classmethod
    @abstractmethod
    def load(cls, folder: Path) -> Self:
        """Loads the network of an export."""

    def save(self, folder: Path, answers: list[str]) -> None:
        set_answer_labels(self.model.config, answers)
        save_model(self.model, folder)

    @property
    def num_answers(self) -> int:
        return self.model.config.num_labels

    @property
    def width(self) -> int:
        return self.model.config.hidden_size

    @property
    def answer_layer(self) -> nn.Linear:
        return self.model.cls


def load_bert(settings: VqaStudentConfig) -> Any:
    """Loads `student.text_encoder`, and refuses it unless it is a BERT."""
    bert = backbones.load_text_encoder(str(settings.text_encoder), settings.text_layers)
    model_type = bert.config.model_type
    if model_type != "bert":
        raise UserError(f"{settings.architecture} starts from a BERT, and {settings.text_encoder} is a {model_type}.")
    return bert


def inherited_settings(bert: Any) -> dict[str, Any]:
    """Returns the settings that a single-stream model takes over from the configuration of the BERT it starts from."""
    return {key: getattr(bert.config, key) for key in _INHERITED_SETTINGS}
