"""Has the teacher write a greedy reply to each prompt."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from dkd.api import UserError, generate_in_batches
from dkd.tasks.lm.long_rope import long_rope_threshold
from dkd.tasks.lm.recipe import LmRecipe


def reply_limit(prompt_length: int, recipe: LmRecipe) -> int:
    """Returns the most tokens that the reply to a prompt may have. An empty prompt cannot have a reply."""
    if not prompt_length:
        return 0
    room = max(0, recipe.data.max_tokens - prompt_length)
    return min(recipe.teacher.generate, room)


def generate_replies(
    model: Any,
    prompts: Sequence[list[int]],
    stop_token_ids: list[int],
    vocab_size: int,
    recipe: LmRecipe,
    device: torch.device,
) -> list[list[int]]:
    """Returns each reply up to its stop token or its `reply_limit`, which must be above 0.

    `vocab_size` is the number of real tokens. The model never writes any that its output layer has beyond those.
    """
    # These replace the model's own settings, which may ask for sampling or for penalties.
    pad_token_id = stop_token_ids[0] if stop_token_ids else 0
    model.generation_config = GenerationConfig(eos_token_id=stop_token_ids or None, pad_token_id=pad_token_id)

    def generate_batch(input_ids: torch.Tensor, attention_mask: torch.Tensor, _indices: list[int]) -> torch.Tensor:
        prompt_length = input_ids.shape[1]
        logits_check = _LogitsCheck(vocab_size)
        output_ids = model.generate(
            input_ids,
            attention_mask=attention_mask,
            max_new_tokens=reply_limit(prompt_length, recipe),
            logits_processor=[logits_check],
        )
        if logits_check.has_failed:
            remedy = "Set teacher.precision=fp32, or check" if recipe.teacher.precision != "fp32" else "Check"
            raise UserError(f"The logits of {recipe.teacher.model} are not finite. {remedy} its weights.")
        return output_ids[:, prompt_length:]

    rope_threshold = long_rope_threshold(model.config)
    generations = generate_in_batches(
        prompts,
        generate_batch,
        device=device,
        batch_tokens=recipe.teacher.batch_tokens,
        stop_token_ids=stop_token_ids,
        reserved_tokens=recipe.teacher.generate,
        groups=[_batch_group(index, len(prompt), recipe, rope_threshold) for index, prompt in enumerate(prompts)],
        padding_side="left",
    )
    return [generation.token_ids for generation in generations]


def _batch_group(index: int, prompt_length: int, recipe: LmRecipe, rope_threshold: int | None) -> Hashable:
    """Returns a key that is equal for prompts that can share a batch without changing each other's replies.

    A batch has one limit of new tokens, and under LongRoPE one set of frequencies, and its longest prompt decides
    both. So a prompt whose reply may reach `data.max_tokens` or cross the threshold has a key of its own: its index.
    """
    full_length = prompt_length + recipe.teacher.generate
    if full_length > recipe.data.max_tokens:
        return index
    if rope_threshold is None or full_length <= rope_threshold:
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
        logits[:, self.vocab_size :] = -torch.inf
        # A row's maximum is NaN if any of its logits is, so checking the maxima is enough.
        is_finite = logits.amax(dim=1).isfinite().all()
        self.has_failed = ~is_finite | self.has_failed
        return logits
