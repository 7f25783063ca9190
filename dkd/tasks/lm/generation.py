"""Has a causal model write greedy replies: the teacher for the cache, a model that is scored, and `dkd generate`."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from dkd.api import Generation, Progress, UserError, generate_in_batches
from dkd.tasks.lm.long_rope import long_rope_threshold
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
        """Returns each prompt's reply, up to its stop token or its limit of tokens. A limit of 0 gives no tokens."""
        # A batch has one limit, so that no row goes on past the model's last position while another is unfinished.
        indices_by_limit = defaultdict(list)
        for index, limit in enumerate(limits):
            if limit > 0:
                indices_by_limit[limit].append(index)

        replies = [Generation([], is_cut=True) for _ in prompts]
        with self._greedy_settings():
            for limit, indices in indices_by_limit.items():
                generations = self._write_up_to(limit, [prompts[index] for index in indices])
                for index, generation in zip(indices, generations, strict=True):
                    replies[index] = generation
        return replies

    @contextmanager
    def _greedy_settings(self) -> Iterator[None]:
        """Sets aside the model's own settings, which may ask for sampling or penalties. An export still needs them."""
        own_settings = self.model.generation_config
        pad_token_id = self.stop_token_ids[0] if self.stop_token_ids else 0
        eos_token_ids = self.stop_token_ids or None
        self.model.generation_config = GenerationConfig(eos_token_id=eos_token_ids, pad_token_id=pad_token_id)
        try:
            yield
        finally:
            self.model.generation_config = own_settings

    def _write_up_to(self, limit: int, prompts: Sequence[list[int]]) -> list[Generation]:
        def generate_batch(input_ids: torch.Tensor, attention_mask: torch.Tensor, _indices: list[int]) -> torch.Tensor:
            logits_check = _LogitsCheck(self.vocab_size)
            output_ids = self.model.generate(
                input_ids,
                attention_mask=attention_mask,
                max_new_tokens=limit,
                logits_processor=[logits_check],
                synced_gpus=False,  # Ranks write different numbers of batches. The engine keeps them in step.
            )
            if logits_check.has_failed:
                raise UserError(f"The logits of {self.name} are not finite. {self.remedy}")
            return output_ids[:, input_ids.shape[1] :]

        rope_threshold = long_rope_threshold(self.model.config)
        return generate_in_batches(
            prompts,
            generate_batch,
            device=self.device,
            batch_tokens=self.batch_tokens,
            stop_token_ids=self.stop_token_ids,
            reserved_tokens=limit,
            groups=[_rope_group(index, len(prompt), limit, rope_threshold) for index, prompt in enumerate(prompts)],
            padding_side="left",
        )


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


def _rope_group(index: int, prompt_length: int, limit: int, rope_threshold: int | None) -> Hashable:
    """Returns a key that is equal for prompts that can share a batch without changing each other's replies.

    Under LongRoPE a batch has one set of frequencies, which its longest prompt decides. So a prompt whose reply may
    cross the threshold has a key of its own: its index.
    """
    if rope_threshold is None or prompt_length + limit <= rope_threshold:
        return "short"
    if prompt_length > rope_threshold:
        return "long"
    return index


class _LogitsCheck:
    """A logits processor that notes a NaN, which a greedy search would silently turn into token 0.

    It also rules out the rows of the output layer beyond the vocabulary, which are only padding.
    """

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.has_failed: torch.Tensor | bool = False
        """This stays a tensor on the device, so that no step makes the host wait."""

    def __call__(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        Progress.moved()  # A batch of long replies can take longer than the watchdog waits.
        logits[:, self.vocab_size :] = -torch.inf
        # A row's maximum is NaN if any of its logits is, so checking the maxima is enough.
        is_finite = logits.amax(dim=1).isfinite().all()
        self.has_failed = ~is_finite | self.has_failed
        return logits
