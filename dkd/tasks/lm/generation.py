"""Has a causal model write replies: the teacher for the cache, a model that is scored, and `dkd generate`."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from dkd.api import Generation
from dkd.tasks.lm.decoding.cached_decoder import CachedDecoders
from dkd.tasks.lm.decoding.continuous import ContinuousBatch
from dkd.tasks.lm.decoding.drafts import Drafts, FinishedReply, Request
from dkd.tasks.lm.decoding.prefixes import group_by_prefix
from dkd.tasks.lm.decoding.sampling import GREEDY, Sampling
from dkd.tasks.lm.decoding.stock import write_with_stock_generate
from dkd.tasks.lm.network import decoder_of, output_layer_of
from dkd.tasks.lm.recipe import LmRecipe

_MIN_PREFIX_TOKENS = 8
_MAX_BATCH_GROWTH = 4
_CHEAP_KEY_BYTES = 1 << 30
"""Any machine that runs a teacher can spare this much for keys and values."""


@dataclass(frozen=True)
class ReplyWriter:
    """Writes replies in batches. Each is the reply that the model would write to its prompt alone.

    The model's weights must not change while it has a writer. Only a model that a `CausalModel` has given packed
    attention gets continuous batching.
    """

    model: Any
    name: str
    """What messages call the model."""
    stop_token_ids: list[int]
    vocab_size: int
    """The number of real tokens. The model never writes any that its output layer has beyond those."""
    batch_tokens: int
    device: torch.device
    remedy: str = "Check its weights."
    """What to tell the user if the model's logits are not finite."""

    @cached_property
    def decoders(self) -> CachedDecoders:
        return CachedDecoders(self.model, decoder_of(self.model), self.device)

    def write(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[Generation]:
        """Returns each prompt's greedy reply, up to its stop token or its limit. A limit of 0 gives no tokens."""
        return self.generate([Request(prompt, limit) for prompt, limit in zip(prompts, limits, strict=True)])

    def generate(self, requests: Sequence[Request], sampling: Sampling = GREEDY) -> list[Generation]:
        """Returns the replies that `stream` yields, in the order of the requests."""
        replies = {reply.request_index: reply.generation for reply in self.stream(requests, sampling)}
        return [replies[index] for index in range(len(requests))]

    @torch.inference_mode()
    def stream(
        self, requests: Sequence[Request], sampling: Sampling = GREEDY, *, keeps_states: bool = False
    ) -> Generator[FinishedReply, None, None]:
        """Yields the replies as they end, in any order. It may be closed at any of them.

        With `keeps_states`, a reply that has tokens comes with the hidden states from which they were chosen.
        """
        message = f"The logits of {self.name} are not finite. {self.remedy}"
        drafts = Drafts(requests, sampling, self.stop_token_ids, self.vocab_size, message, keeps_states)

        prompts = {}
        stock_indices = []
        for index, request in enumerate(requests):
            if drafts.is_finished(index):
                yield drafts.report(index)
            elif drafts.final_length(index) <= self.decoders.max_length:
                prompts[index] = request.prompt_ids
            else:
                stock_indices.append(index)

        for prefix_ids, indices in group_by_prefix(prompts, _MIN_PREFIX_TOKENS, self.batch_tokens):
            yield from self._continuous_batch(prefix_ids, drafts).write(indices)
        yield from write_with_stock_generate(self.model, drafts, stock_indices, self.batch_tokens, self.device)

    def _continuous_batch(self, prefix_ids: list[int], drafts: Drafts) -> ContinuousBatch:
        logits_of = partial(output_layer_of(self.model).logits, linear=self.model.get_output_embeddings())
        return ContinuousBatch(self.decoders.after(prefix_ids), logits_of, drafts, self.batch_tokens)


def context_length(config: Any) -> int | None:
    """Returns how many tokens a model can read, or None if its configuration does not say."""
    text_config = config.get_text_config()
    return getattr(text_config, "max_position_embeddings", None) or getattr(text_config, "max_seq_len", None)


def reply_limit(prompt_length: int, recipe: LmRecipe) -> int:
    """Returns the most tokens that the teacher's reply may have in the cache. An empty prompt cannot have a reply."""
    if not prompt_length:
        return 0
    room = max(0, recipe.data.max_tokens - prompt_length)
    return min(recipe.teacher.generate, room)


def teacher_writer(
    model: Any, stop_token_ids: list[int], vocab_size: int, recipe: LmRecipe, device: torch.device
) -> ReplyWriter:
    """Returns the writer of the replies of the recipe's teacher, which is loaded as `model`."""
    teacher = recipe.teacher
    remedy = (
        "Check its weights." if teacher.precision == "fp32" else "Set teacher.precision=fp32, or check its weights."
    )
    batch_tokens = _tokens_to_hold(model, teacher.batch_tokens)
    return ReplyWriter(model, teacher.model, stop_token_ids, vocab_size, batch_tokens, device, remedy)


def _tokens_to_hold(model: Any, batch_tokens: int) -> int:
    """Returns how many tokens a teacher's batch holds while it writes. That is more for a small teacher.

    A step of a small model takes so little arithmetic that only a wide batch keeps the processor busy.
    """
    config = model.config.get_text_config()
    if not (hasattr(config, "hidden_size") and hasattr(config, "num_hidden_layers")):
        return batch_tokens
    bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize  # At most so many.
    return max(batch_tokens, min(_MAX_BATCH_GROWTH * batch_tokens, _CHEAP_KEY_BYTES // bytes_per_token))
