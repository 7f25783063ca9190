"""Declares a teacher that answers chats with text, which is all that a student with other tokens can learn from."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from dkd.api import Model, ModelInfo, Source


class ChatRequest(NamedTuple):
    """What a teacher is asked for one reply. It fits in JSON, and is the key under which the reply is found again."""

    messages: list[dict[str, Any]]
    """The chat up to the reply, in the form that `messages.py` describes. It includes the teacher's own context."""
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]
    """Further variables of the chat template, such as `enable_thinking`."""
    seed: int
    """Seeds the reply if it is sampled. Each of a prompt's replies has its own, and it is below 2**31."""
    is_plain: bool = False
    """Whether the prompt is a text that goes into no chat template, as `data.as_chat=false` asks."""


class TextReply(NamedTuple):
    """What a teacher wrote for one request."""

    text: str
    has_ended: bool
    """Whether the teacher ended the reply by itself, and was not cut off by a limit of tokens."""
    arrays: Mapping[str, np.ndarray] = MappingProxyType({})
    """Whatever else the teacher tells of the reply, under the names of `TextTeacher.empty_arrays`."""
    token_ids: list[int] | None = None
    """The reply in the teacher's tokens, with any stop token, if the teacher runs in this process."""


class TextTeacher(ABC):
    """Answers chats with text. Making one reads no file and opens no connection."""

    name: str
    """What messages, the table that ends a run and the model card call the teacher."""
    is_remote: bool = False
    """Whether it runs elsewhere. The cache job then says what it will ask of the teacher, and does not time it."""
    dtypes: Mapping[str, str] = MappingProxyType({})
    """The types to store a reply's arrays in, as `Column.dtypes` gives them."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Returns the recipe keys that shape the reply to a given request, such as its most tokens, with values."""

    @abstractmethod
    def sources(self, *, required: bool) -> dict[str, Source]:
        """Returns what identifies the model, as `Column.sources` does. Training asks without `required`."""

    @abstractmethod
    def stream(
        self, requests: Sequence[ChatRequest], device: torch.device
    ) -> Generator[tuple[int, TextReply], None, None]:
        """Yields each request's index and reply as soon as that is finished, in any order.

        The teacher is loaded on `device` if it runs in this process.
        """

    def empty_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays that every reply has, each with no rows. They stand where there is no reply."""
        return {}

    def info(self, device: torch.device) -> ModelInfo:
        """Returns the teacher's size and what runs it, as far as those are known."""
        return ModelInfo()

    def models(self) -> list[Model]:
        """Returns the models that `dkd fetch` downloads for the teacher."""
        return []

    def check(self) -> None:
        """Refuses a teacher that cannot answer, before the long work begins."""

    def check_request(self, request: ChatRequest, location: str) -> None:
        """Refuses a request that the teacher is known not to take. `location` is its row's file and line."""

    def cost(self, request: ChatRequest) -> Mapping[str, int]:
        """Returns what a request takes of a remote teacher, by unit."""
        return {"requests": 1}

    def describe_cost(self, totals: Mapping[str, int]) -> str:
        """Returns the sentence that tells the user of the sums of `cost`."""
        return f"{self.name} will be sent {totals['requests']:,} requests."
