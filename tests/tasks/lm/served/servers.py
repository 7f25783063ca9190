"""Servers on loopback for the tests: stand-ins for those that cannot run here, and a relay in front of a real one.

The stand-ins for vLLM and SGLang follow those projects' sources: `ModelCard`, `SamplingParams`, `/tokenize`, vLLM's
`_create_chat_logprobs`, and SGLang's `Sampler.forward` and `meta_info`.
"""

import http.client
import json
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np

MODEL = "big/teacher"
CHAT = "/v1/chat/completions"
_INVALID_UTF8 = "Failed to parse input"
"""llama.cpp says this of a reply that it has finished, and that is not valid UTF-8."""


class Call(NamedTuple):
    path: str
    body: dict | None
    headers: dict


class Answer(NamedTuple):
    body: object
    status: int = 200
    headers: tuple = ()


HANG_UP = Answer(None, 0)


def error(status, message, headers=(), **fields):
    return Answer({"error": {"message": message, **fields}}, status, headers)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers.get("content-length", 0))
        body = json.loads(self.rfile.read(length)) if length else None
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = self.server.owner.handle(Call(self.path, body, headers))
        if answer is HANG_UP:
            return

        content = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        with suppress(OSError):  # The client may have been killed.
            self.send_response(answer.status)
            for name, value in [
                ("content-type", "application/json"),
                ("content-length", len(content)),
                *answer.headers,
            ]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


class _HttpServer(ThreadingHTTPServer):
    request_queue_size = 64


class Server:
    """Notes every call. `intercept(index, call)` is called for each chat, and may return an `Answer` in its place."""

    def __init__(self):
        self.calls = []
        self.answered = []
        """The last message of each chat that got a reply."""
        self.intercept = lambda index, call: None
        self._lock = threading.Lock()
        self._http = _HttpServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        self._http.shutdown()
        self._http.server_close()

    @property
    def chats(self):
        return [call for call in self.calls if call.path == CHAT]

    def handle(self, call):
        with self._lock:
            index = len(self.chats)
            self.calls.append(call)
        if call.path != CHAT:
            return self.answer(call)

        answer = self.intercept(index, call)
        if answer:
            return answer
        answer = self.answer(call)
        if answer.status == 200 or _INVALID_UTF8 in str(answer.body):
            self.answered.append(call.body["messages"][-1]["content"])
        return answer


class Relay(Server):
    """Passes every call on to the server at a port on loopback, and hangs up if that does."""

    def __init__(self, port):
        super().__init__()
        self.port = port

    def answer(self, call):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        try:
            connection.request("POST" if call.body else "GET", call.path, call.body and json.dumps(call.body))
            response = connection.getresponse()
            return Answer(response.read(), response.status)
        except (OSError, http.client.HTTPException):
            return HANG_UP
        finally:
            connection.close()


def reply_to(prompt):
    return f"It is {zlib.crc32(prompt.encode()) % 1000}."


def log_probs_of(token_id, vocab_size, temperature=1):
    """Returns the stand-ins' distribution wherever they write this token, which is often not among its likeliest."""
    logits = np.random.default_rng(token_id).normal(0, 2, vocab_size)
    logits[token_id] += 4
    logits /= temperature
    return logits - np.logaddexp.reduce(logits)


class Hosted(Server):
    """Gives only text, and refuses any field that OpenAI does not know."""

    owner = "system"
    known_fields = frozenset(
        {"model", "messages", "max_tokens", "max_completion_tokens", "temperature", "top_p", "seed"}
    )

    def __init__(self, tokenizer=None):
        super().__init__()
        self.tokenizer = tokenizer
        self.root = "/models/first"

    def answer(self, call):
        if call.path == "/v1/models":
            card = {"id": MODEL, "created": time.time_ns(), "owned_by": self.owner, "root": self.root}
            return Answer({"object": "list", "data": [card]})
        if call.path == "/tokenize" and self.tokenizer:
            return Answer({"tokens": self.tokenizer.encode(call.body["prompt"], add_special_tokens=False)})
        if call.path != CHAT or call.body["model"] != MODEL:
            return error(404, "Not found")

        unknown_fields = self.known_fields and call.body.keys() - self.known_fields
        if unknown_fields:
            return error(400, f"Unrecognized request argument supplied: {min(unknown_fields)}")
        text = reply_to(call.body["messages"][-1]["content"])
        choice = {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        if call.body.get("logprobs"):
            token_ids = [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]
            choice |= self.log_prob_fields(token_ids, call.body)
        return Answer({"model": MODEL, "choices": [choice]})


class Vllm(Hosted):
    """Lists the token that it chose before the likeliest ones, and cuts that list at `top_logprobs`."""

    owner = "vllm"
    known_fields = None

    def log_prob_fields(self, token_ids, body):
        def entry(token_id, log_probs):
            as_id = body.get("return_tokens_as_token_ids")
            token = f"token_id:{token_id}" if as_id else self.tokenizer.decode(token_id)
            return {"token": token, "logprob": log_probs[token_id], "bytes": list(token.encode())}

        content = []
        for token_id in token_ids:
            log_probs = log_probs_of(token_id, len(self.tokenizer))
            listed_ids = list(dict.fromkeys([token_id, *np.argsort(-log_probs).tolist()]))[: body["top_logprobs"]]
            top_entries = [entry(listed_id, log_probs) for listed_id in listed_ids]
            content.append(entry(token_id, log_probs) | {"top_logprobs": top_entries})
        return {"logprobs": {"content": content}}


class Sglang(Hosted):
    """Has ids only in `meta_info`, and gives log-probabilities at the sampling temperature."""

    owner = "sglang"
    known_fields = None

    def log_prob_fields(self, token_ids, body):
        chosen = []
        alternatives = []
        for token_id in token_ids:
            log_probs = log_probs_of(token_id, len(self.tokenizer), body["temperature"] or 1)
            top_ids = np.argsort(-log_probs)[: body["top_logprobs"]].tolist()
            chosen.append([log_probs[token_id], token_id, self.tokenizer.decode(token_id)])
            alternatives.append([[log_probs[top_id], top_id, self.tokenizer.decode(top_id)] for top_id in top_ids])

        content = [{"token": text, "logprob": log_prob, "top_logprobs": []} for log_prob, _, text in chosen]
        meta_info = {"output_token_logprobs": chosen, "output_top_logprobs": alternatives}
        return {"logprobs": {"content": content}, "meta_info": meta_info if body.get("return_meta_info") else None}
