"""Has a server answer a list of chats: words each request, and makes sure that the same model answers all of them."""

from collections.abc import Generator, Sequence
from http import HTTPStatus
from typing import Any

import numpy as np
import torch.distributed

from dkd.api import UserError, warn_once
from dkd.tasks.lm.decoding.sampling import Sampling
from dkd.tasks.lm.served.connection import Connection, Refused, RequestFailed, Withheld
from dkd.tasks.lm.served.listing import ServedModel, find_model
from dkd.tasks.lm.served.responses import PROBE, PROBE_IDS, empty_arrays, read_probe_ids, read_reply
from dkd.tasks.lm.served.retrying import Retrier, run_concurrently
from dkd.tasks.lm.teacher_keys import LmTeacherConfig
from dkd.tasks.lm.text_teacher import ChatRequest, TextReply

_MESSAGE_FIELDS = ("role", "content", "name")
_BAD_REQUEST = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_QUOTED_CHARACTERS = 60


class Session:
    """Asks the `model` at a server for replies with one setting of sampling, and for each token's `top_k`."""

    def __init__(
        self, connection: Connection, model: ServedModel, keys: LmTeacherConfig, sampling: Sampling, top_k: int
    ) -> None:
        self.connection = connection
        self.model = model
        self.keys = keys
        self.top_k = top_k
        self.retrier = Retrier(keys.patience)

        self.is_sampled = bool(sampling.temperature)
        self.sampling_fields = model.dialect.sampling_fields(sampling)
        self.top_k_fields = model.dialect.top_k_fields(top_k, sampling)
        self.probe_ids = np.zeros(0, np.int32)
        self.limit_field = "max_tokens"
        self.takes_seed = True

    def stream(self, requests: Sequence[ChatRequest]) -> Generator[tuple[int, TextReply], None, None]:
        """Yields each request's index and reply as it arrives."""
        self.retrier.call(self.confirm_model)
        if self.top_k_fields:
            self.probe_ids = self.retrier.call(self._tokenize_probe, self.confirm_model)
        if not len(self.probe_ids):  # Nothing could show whose ids these are.
            self.top_k_fields = {}

        rank_count = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        limit = max(1, self.keys.concurrency // rank_count)
        yield from run_concurrently(self._answer, requests, limit, self.retrier.is_cancelled)

    def confirm_model(self) -> None:
        """Refuses a server that has come back with another model, whose replies would be mixed with the first one's."""
        if find_model(self.connection, self.keys.model).digest() != self.model.digest():
            raise UserError(
                f"{self.connection.title} now serves another {self.keys.model} than when the job began. Start the "
                "first one again to resume, or run the command again to have the new one answer everything."
            )

    def _tokenize_probe(self) -> np.ndarray:
        # llama.cpp reads `content`, and vLLM and SGLang read `prompt`.
        body = {"model": self.model.id, "content": PROBE, "prompt": PROBE, "add_special_tokens": False}
        try:
            return read_probe_ids(self.connection.tokenize(body, self.keys.patience))
        except Refused:
            return read_probe_ids(None)

    def _answer(self, request: ChatRequest) -> TextReply:
        try:
            return self.retrier.call(lambda: self._ask(request), self.confirm_model)
        except (Refused, RequestFailed) as error:
            text = request.messages[-1]["content"][:_QUOTED_CHARACTERS]
            raise UserError(f"{error} The request's last message begins {text!r}. Finished replies are kept.") from None

    def _ask(self, request: ChatRequest) -> TextReply:
        body = self._body(request)
        try:
            response = self.connection.complete_chat(body, self.keys.patience)
        except Withheld:
            return TextReply("", has_ended=False, arrays=empty_arrays(self.top_k))
        except Refused as error:
            if error.status in _BAD_REQUEST and self._adapt_to(str(error), body):
                return self._ask(request)
            raise

        reply = read_reply(response, self.top_k, self.connection.title)
        return reply._replace(arrays={**reply.arrays, PROBE_IDS: self.probe_ids})

    def _body(self, request: ChatRequest) -> dict[str, Any]:
        messages = []
        for message in request.messages:
            messages.append({name: message[name] for name in _MESSAGE_FIELDS if name in message})

        body = {"model": self.model.id, "messages": messages, self.limit_field: self.keys.replies.max_tokens}
        body |= self.sampling_fields | self.top_k_fields
        if self.is_sampled and self.takes_seed:
            body["seed"] = request.seed
        if request.options:
            body["chat_template_kwargs"] = request.options
        return body

    def _adapt_to(self, refusal: str, body: dict[str, Any]) -> bool:
        """Returns whether later requests can do without a field that a hosted server has refused, and notes how."""
        if "max_tokens" in body and "use 'max_completion_tokens'" in refusal.lower():
            self.limit_field = "max_completion_tokens"
            return True
        if "seed" in body and "seed" in refusal:
            warn_once(f"{self.connection.title} takes no seed, so it would not write the same replies again.")
            self.takes_seed = False
            return True
        return False
