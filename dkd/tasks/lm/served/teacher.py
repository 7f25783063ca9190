"""Defines the teacher that `teacher.url` names: what identifies it, what a job will cost, and how it is asked."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from dkd.api import Source, UserError, format_count
from dkd.tasks.lm.decoding.sampling import GREEDY, Sampling
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.served.connection import Connection
from dkd.tasks.lm.served.identity import ServerIdentity
from dkd.tasks.lm.served.responses import TOP_PROBS, empty_arrays
from dkd.tasks.lm.served.session import Session
from dkd.tasks.lm.text_teacher import ChatRequest, TextReply, TextTeacher

_SOURCE = "the served model"
_BYTES_PER_TOKEN = 4
"""About how much English text a token stands for. A hosted model's tokenizer is not to be had."""
_TEMPLATE_TOKENS_PER_MESSAGE = 5


class ServedTeacher(TextTeacher):
    """Answers chats through a server. It samples, and asks for the likeliest tokens, only for the training split."""

    is_remote = True
    dtypes = MappingProxyType({TOP_PROBS: "float32"})

    def __init__(self, recipe: LmRecipe, *, is_training: bool) -> None:
        self.keys = recipe.teacher
        self.name = self.keys.model
        self.sampling = _training_sampling(recipe) if is_training else GREEDY
        self.top_k = (self.keys.top_k or 0) if is_training else 0
        self.identity = ServerIdentity(self.keys)

    def settings(self) -> dict[str, Any]:
        """Returns what is asked of the server. Its address is left out, since it may move."""
        return {
            "teacher.model": self.name,
            "teacher.replies.max_tokens": self.keys.replies.max_tokens,
            "teacher.replies.temperature": float(self.sampling.temperature),
            "teacher.replies.top_p": float(self.sampling.top_p),
            "teacher.top_k": self.top_k,
        }

    def sources(self, *, required: bool) -> dict[str, Source]:
        model = self.identity.require() if required else self.identity.look_up()
        return {_SOURCE: Source(model.digest()) if model else Source.absent()}

    def check_request(self, request: ChatRequest, location: str) -> None:
        if request.tools or any("tool_calls" in message for message in request.messages):
            raise UserError(
                f"{location} has tools. A server parses their calls out of its reply, so the text that a student would "
                "learn is lost. Give the row its own reply, or use a teacher without teacher.url."
            )

    def cost(self, request: ChatRequest) -> Mapping[str, int]:
        text_bytes = sum(len(message["content"].encode()) for message in request.messages)
        prompt_tokens = round(text_bytes / _BYTES_PER_TOKEN) + _TEMPLATE_TOKENS_PER_MESSAGE * len(request.messages)
        return {"requests": 1, "prompt tokens": prompt_tokens, "reply tokens": self.keys.replies.max_tokens}

    def describe_cost(self, totals: Mapping[str, int]) -> str:
        return (
            f"Asking {self.name} at {self.keys.url}: {format_count(totals['requests'], 'requests')}, with about "
            f"{totals['prompt tokens']:,} tokens of prompts and at most {totals['reply tokens']:,} of replies."
        )

    def stream(
        self, requests: Sequence[ChatRequest], device: torch.device
    ) -> Generator[tuple[int, TextReply], None, None]:
        model = self.identity.require()
        with closing(Connection(self.keys)) as connection:
            if self.identity.is_remembered:  # A server that this job has never reached is not waited for.
                self.identity.ask(connection)
            yield from Session(connection, model, self.keys, self.sampling, self.top_k).stream(requests)

    def empty_arrays(self) -> dict[str, np.ndarray]:
        return empty_arrays(self.top_k)


def _training_sampling(recipe: LmRecipe) -> Sampling:
    """Returns how replies are drawn. A server's own defaults are unknown, so one reply to a prompt is greedy."""
    replies = recipe.teacher.replies
    temperature = replies.temperature
    if temperature is None:
        temperature = 1 if replies.count > 1 or replies.top_p is not None else 0
    return Sampling(temperature, replies.top_p or 1)
