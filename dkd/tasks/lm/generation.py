"""Has a causal model write replies: the teacher for the cache, a model that is scored, and `dkd generate`."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dkd.api import Generation
from dkd.tasks.lm.decoding.drafts import Drafts, OnLogits, Request
from dkd.tasks.lm.decoding.sampling import GREEDY, Sampling
from dkd.tasks.lm.decoding.stock import write_with_stock_generate
from dkd.tasks.lm.recipe import LmRecipe


@dataclass(frozen=True)
class ReplyWriter:
    """Writes replies in batches. Each is the reply that the model would write to its prompt alone."""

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

    def write(self, prompts: Sequence[list[int]], limits: Sequence[int]) -> list[Generation]:
        """Returns each prompt's greedy reply, up to its stop token or its limit. A limit of 0 gives no tokens."""
        return self.generate([Request(prompt, limit) for prompt, limit in zip(prompts, limits, strict=True)])

    def generate(
        self, requests: Sequence[Request], sampling: Sampling = GREEDY, *, on_logits: OnLogits | None = None
    ) -> list[Generation]:
        """Returns the replies that `stream` yields, in the order of the requests."""
        replies = dict(self.stream(requests, sampling, on_logits=on_logits))
        return [replies[index] for index in range(len(requests))]

    @torch.inference_mode()
    def stream(
        self, requests: Sequence[Request], sampling: Sampling = GREEDY, *, on_logits: OnLogits | None = None
    ) -> Generator[tuple[int, Generation], None, None]:
        """Yields each request's index with its reply, as the replies end. It may be closed at any of them.

        `on_logits` is given the logits of every step, and has had all of a reply's before that is yielded.
        """
        message = f"The logits of {self.name} are not finite. {self.remedy}"
        drafts = Drafts(requests, sampling, self.stop_token_ids, self.vocab_size, message, on_logits)
        for index in self._finish(drafts):
            yield index, drafts.reply(index)

    def _finish(self, drafts: Drafts) -> Iterator[int]:
        """Writes the drafts, and yields the index of each once it is finished."""
        unfinished = []
        for index in range(len(drafts.requests)):
            if drafts.is_finished(index):
                yield index
            else:
                unfinished.append(index)
        yield from write_with_stock_generate(self.model, drafts, unfinished, self.batch_tokens, self.device)


def context_length(model: Any) -> int | None:
    """Returns how many tokens a model can read, or None if its configuration does not say."""
    config = model.config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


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
    return ReplyWriter(model, teacher.model, stop_token_ids, vocab_size, teacher.batch_tokens, device, remedy)


def generate_replies(
    model: Any,
    prompts: Sequence[list[int]],
    stop_token_ids: list[int],
    vocab_size: int,
    recipe: LmRecipe,
    device: torch.device,
) -> list[list[int]]:
    """Returns the teacher's replies for the cache, each up to its stop token or its `reply_limit`."""
    writer = teacher_writer(model, stop_token_ids, vocab_size, recipe, device)
    limits = [reply_limit(len(prompt), recipe) for prompt in prompts]
    return [generation.token_ids for generation in writer.write(prompts, limits)]
