"""Two other ways to answer many requests after one long prompt: stock `transformers`, and `llama-server`.

Both read the prompt's prefix only once. They write only text, and their start and their loading are not timed.
"""

import sys
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from dkd.distributed.heap import keep_freed_memory
from dkd.sdk.nn.precision import DTYPES
from dkd.tasks.lm.decoding.prefixes import group_by_prefix
from dkd.tasks.lm.llama_cpp.export import export_gguf
from dkd.tasks.lm.llama_cpp.server import LlamaServer
from speed.setting import Setting

_TRIAL_REQUESTS = 32
_GGUF_TYPES = {"fp32": "f32", "bf16": "bf16"}


class Timing(NamedTuple):
    """Holds the CPU seconds of a rival's run, and how many tokens it wrote."""

    prefix_seconds: float
    reply_seconds: float
    reply_tokens: int

    @property
    def seconds(self) -> float:
        return self.prefix_seconds + self.reply_seconds


class Rival(ABC):
    """Writes greedy replies on one thread."""

    @abstractmethod
    def run(self, prompts: list[list[int]]) -> Timing:
        """Answers the prompts."""

    def trial(self, prompts: list[list[int]]) -> float:
        """Returns the reply tokens a second for the first few prompts, once their prefix has been read."""
        timing = self.run(prompts[:_TRIAL_REQUESTS])
        print(timing, file=sys.stderr)
        return timing.reply_tokens / timing.reply_seconds


@dataclass
class StockRival(Rival):
    """Calls `generate` on batches of similar length, with a static cache that starts with the prefix in each row."""

    model: Any
    limit: int
    batch_size: int

    @torch.inference_mode()
    def run(self, prompts: list[list[int]]) -> Timing:
        start_time = time.process_time()
        prefix_ids = _shared_prefix(prompts)
        prefix_cache = self.model(torch.tensor([prefix_ids]), logits_to_keep=1).past_key_values
        prefix_time = time.process_time()

        tails = sorted((prompt[len(prefix_ids) :] for prompt in prompts), key=len)
        reply_tokens = 0
        for start in range(0, len(tails), self.batch_size):
            reply_tokens += self._answer(prefix_ids, prefix_cache, tails[start : start + self.batch_size])
        return Timing(prefix_time - start_time, time.process_time() - prefix_time, reply_tokens)

    def _answer(self, prefix_ids: list[int], prefix_cache: Any, tails: list[list[int]]) -> int:
        """Answers one batch, whose padding is between the prefix and the tails. Returns how many tokens it wrote."""
        rows = len(tails)
        tail_ids = pad_sequence([torch.tensor(tail) for tail in tails], True, padding_value=-1, padding_side="left")
        input_ids = torch.cat([torch.tensor([prefix_ids] * rows), tail_ids], dim=1)

        cache = transformers.StaticCache(self.model.config, max_cache_len=input_ids.shape[1] + self.limit)
        for index, layer in enumerate(prefix_cache.layers):
            cache.update(layer.keys.expand(rows, -1, -1, -1), layer.values.expand(rows, -1, -1, -1), index)

        output_ids = self.model.generate(
            input_ids.clamp(min=0),
            attention_mask=(input_ids >= 0).long(),
            cache=cache,
            max_new_tokens=self.limit,
            do_sample=False,
            disable_compile=True,
        )
        stop_token_ids = torch.tensor(self.model.generation_config.eos_token_id)
        is_stop = torch.isin(output_ids[:, input_ids.shape[1] :], stop_token_ids)
        stops_before = is_stop.cumsum(dim=1) - is_stop.long()
        return int((stops_before == 0).sum())


@dataclass
class ServerRival(Rival):
    """Keeps all the slots of a `llama-server` busy. One slot reads the prefix, and the others load it from a file."""

    file: Path
    limit: int
    slots: int
    flash_attention: str

    def run(self, prompts: list[list[int]]) -> Timing:
        context_size = self.slots * (max(map(len, prompts)) + self.limit + 1)
        options = ["--threads", 1, "--poll", 0, "--threads-http", self.slots + 1, "--flash-attn", self.flash_attention]
        options += ["--parallel", self.slots, "--ctx-size", context_size, "--no-kv-unified", "--cache-ram", 0]
        with LlamaServer(self.file, [*options, "--slot-save-path", self.file.parent]) as server:

            def answer(prompt: list[int]) -> int:
                response = server.post("/completion", prompt=prompt, n_predict=self.limit, temperature=0, top_k=1)
                return response["tokens_predicted"]

            start_time = _cpu_seconds(server)
            server.post("/completion", prompt=_shared_prefix(prompts), n_predict=1, id_slot=0)
            server.post("/slots/0?action=save", filename="prefix.bin")
            for slot in range(1, self.slots):
                server.post(f"/slots/{slot}?action=restore", filename="prefix.bin")
            prefix_time = _cpu_seconds(server)
            with ThreadPoolExecutor(self.slots) as pool:
                reply_tokens = sum(pool.map(answer, prompts))
            return Timing(prefix_time - start_time, _cpu_seconds(server) - prefix_time, reply_tokens)


def all_rivals(teacher: Path, setting: Setting, limit: int) -> dict[str, Rival]:
    """Returns each rival at each of the settings that are worth a trial, by name."""
    torch.set_num_threads(1)
    keep_freed_memory()  # dkd's own jobs do so.
    model = transformers.AutoModelForCausalLM.from_pretrained(teacher, dtype=DTYPES[setting.precision])
    file = export_gguf(teacher, setting.folder / "teacher.gguf", _GGUF_TYPES[setting.precision])

    rivals: dict[str, Rival] = {}
    for batch_size in (8, 16):
        rivals[f"transformers_{batch_size}"] = StockRival(model, limit, batch_size)
    for slots, flash_attention in ((8, "off"), (16, "off"), (16, "on")):
        rivals[f"llama_server_{slots}_flash_{flash_attention}"] = ServerRival(file, limit, slots, flash_attention)
    return rivals


def _shared_prefix(prompts: list[list[int]]) -> list[int]:
    (group,) = group_by_prefix(dict(enumerate(prompts)), min_length=1, batch_tokens=sys.maxsize)
    return group.prefix_ids


def _cpu_seconds(server: LlamaServer) -> float:
    times = psutil.Process(server.process.pid).cpu_times()
    return times.user + times.system
