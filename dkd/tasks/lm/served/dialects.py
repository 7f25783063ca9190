"""Says what each kind of server must be told, beyond OpenAI's own fields, to sample as asked and to give token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dkd.tasks.lm.decoding.sampling import Sampling

_VLLM_MAX_LOGPROBS = 20
"""vLLM gives at most so many alternatives, unless it was started with `--max-logprobs`."""


@dataclass(frozen=True)
class Dialect:
    """The fields that one kind of server understands."""

    no_top_k: int | None = None
    """The value of `top_k` that keeps every token. None stands for a server that may refuse fields it does not know."""
    penalty_field: str = "repetition_penalty"
    sampler_fields: Mapping[str, Any] = field(default_factory=dict)
    """The fields that turn off the server's other samplers."""
    token_id_fields: Mapping[str, Any] | None = None
    """The fields that make it give the ids of the likeliest tokens, or None if it cannot."""
    scales_log_probs: bool = False
    """Whether its log-probabilities are those at the sampling temperature."""
    lists_chosen_token_first: bool = False
    """Whether the token that was drawn takes one of the alternatives' places, however unlikely it was."""

    def sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        """Returns every setting that the server takes, since its own defaults may truncate or penalize."""
        fields: dict[str, Any] = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        is_known = self.no_top_k is not None
        if is_known:
            fields |= {"presence_penalty": 0, "frequency_penalty": 0, **self.sampler_fields}
        if is_known or sampling.top_k:
            fields["top_k"] = sampling.top_k or self.no_top_k
        if is_known or sampling.min_p:
            fields["min_p"] = sampling.min_p
        if is_known or sampling.repetition_penalty != 1:
            fields[self.penalty_field] = sampling.repetition_penalty
        return fields

    def top_k_fields(self, top_k: int, sampling: Sampling) -> dict[str, Any]:
        """Returns the fields that ask for the model's own `top_k` likeliest tokens, or none if they cannot be had."""
        if not top_k or self.token_id_fields is None:
            return {}
        if self.scales_log_probs and (sampling.temperature not in (0, 1) or sampling.repetition_penalty != 1):
            return {}

        needs_spare_place = self.lists_chosen_token_first and top_k != _VLLM_MAX_LOGPROBS
        return {"logprobs": True, "top_logprobs": top_k + needs_spare_place, **self.token_id_fields}


PLAIN = Dialect()

DIALECTS = {
    "llamacpp": Dialect(
        no_top_k=0,
        penalty_field="repeat_penalty",
        # By default it truncates before it applies the temperature. This is the order of `transformers`.
        sampler_fields={
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            "mirostat": 0,
            "dynatemp_range": 0,
        },
        token_id_fields={"post_sampling_probs": False},
    ),
    "vllm": Dialect(no_top_k=-1, token_id_fields={"return_tokens_as_token_ids": True}, lists_chosen_token_first=True),
    "sglang": Dialect(no_top_k=-1, token_id_fields={"return_meta_info": True}, scales_log_probs=True),
}
"""The dialect of each server that names itself in the `owned_by` of its models."""
