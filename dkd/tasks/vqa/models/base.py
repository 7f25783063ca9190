"""The interface that every VQA architecture implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import nn

from dkd.tasks.vqa import losses
from dkd.tasks.vqa.data.batch import PackedQuestions
from dkd.tasks.vqa.recipe import VqaStudentConfig


class Outputs(NamedTuple):
    """What a network computes for a batch of questions. The layers are its cross-modal layers."""

    cls_states: torch.Tensor
    """The CLS token's hidden state after each layer, of shape [questions, layers, width]."""
    attention_scores: torch.Tensor
    """The CLS token's scaled scores for the regions, before softmax, of shape [questions, layers, heads, regions]."""
    logits: torch.Tensor
    """A logit for each answer of the list, of shape [questions, answers]."""

    @staticmethod
    def concatenate(batches: Iterable["Outputs"]) -> "Outputs":
        """Joins the outputs of several batches, along their questions."""
        return Outputs._make(torch.cat(tensors) for tensors in zip(*batches, strict=True))


class PassSize(NamedTuple):
    """The numbers of images, questions and tokens that go through a network in one pass."""

    regions_per_image: int
    images: int = 0
    questions: int = 0
    tokens: int = 0
    """The tokens of all the questions together."""


class VqaNetwork(nn.Module, ABC):
    """A network that answers questions about images, by scoring a fixed list of answers.

    It runs in two steps, so that an image is encoded once for all of its questions: `encode_images`, then `forward`.
    """

    groups_tokens_by_image: ClassVar[bool] = False
    """Whether `forward` needs `text.by_image`."""
    has_attention_sinks: ClassVar[bool] = False
    """Whether a few regions draw most of its attention whatever it is asked, which a picture has to correct for."""

    @property
    @abstractmethod
    def num_answers(self) -> int:
        """The length of the answer list that the head scores."""

    @abstractmethod
    def encode_images(self, features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        """Does the work that an image's questions share.

        Takes features of [images, regions, feature size] and boxes of [images, regions, 4], and returns the
        `image_states` that `forward` takes, with a row for each image.
        """

    @abstractmethod
    def forward(
        self,
        image_states: torch.Tensor,
        text: PackedQuestions,
        question_images: torch.Tensor,
        cached_text_states: torch.Tensor | None = None,
    ) -> Outputs:
        """Answers a batch of questions.

        Args:
            image_states: The result of `encode_images`.
            text: The packed questions.
            question_images: The index of each question's image, of shape [questions].
            cached_text_states: The text encoder's output, where the cache holds it. Only an LXMERT is given this.
        """

    @abstractmethod
    def frozen_modules(self, settings: VqaStudentConfig) -> list[nn.Module]:
        """Returns the modules that do not train."""

    @abstractmethod
    def flops(self, size: PassSize, *, has_cached_text_states: bool) -> int:
        """Returns the operations in the linear layers of a forward and a backward pass."""

    @abstractmethod
    def save(self, folder: Path, answers: list[str]) -> None:
        """Writes the weights and configurations into an export's folder."""

    def answer_probs(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns each answer's probability. By default, the answers are independent of one another."""
        return logits.sigmoid()

    def answer_loss(self, logits: torch.Tensor, target_probs: torch.Tensor) -> torch.Tensor:
        """Returns each example's loss against target probabilities, of the kind that fits `answer_probs`."""
        return losses.bce(logits, target_probs)

    def align_targets(self, targets: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns the loss terms' targets in the shapes of this network's outputs."""
        return targets

    def attended_boxes(self, boxes: np.ndarray) -> np.ndarray:
        """Returns the box of each region that `attention_scores` covers, given an image's stored `boxes`."""
        return boxes


def frozen_part(embeddings: list[nn.Module], layers: nn.ModuleList, num_trained: int | None) -> list[nn.Module]:
    """Returns the embeddings and the layers below the top `num_trained`. With None, nothing is frozen."""
    if num_trained is None:
        return []
    num_frozen = max(0, len(layers) - num_trained)
    return [*embeddings, *layers[:num_frozen]]
