"""Searches for a pretrained model's translations, under `transformers` or under CTranslate2."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from dkd.sdk.generation.batches import generate_in_batches
from dkd.sdk.generation.outputs import Generation
from dkd.sdk.nn.precision import tf32

# The source tokens in a batch, counted once for each beam.
_CPU_BATCH_TOKENS = 2048
_GPU_BATCH_TOKENS = 16384

Search = Callable[[list[list[int]]], list[Generation]]
"""A function from the token ids of some sources to those of their translations."""


@dataclass(frozen=True)
class Decoding:
    """How a model's translations begin and end, under either runtime."""

    tokenizer: Any
    decoder_prompt_ids: list[int]
    """The decoder's start token, and then any token that is forced to follow it."""
    max_positions: int | None
    """The most tokens that the decoder can take, if it has such a limit."""
    max_length: int | None = None
    """A limit on every translation's length, in place of one that follows its source's."""

    def max_length_for(self, sources: list[list[int]]) -> int:
        """Returns the limit on the length of these sources' translations, the decoder's prompt included."""
        # A translation may be twice as long as the longest source. The 10 leaves slack for very short sources.
        max_length = self.max_length or 2 * max(len(source) for source in sources) + 10
        return min(max_length, self.max_positions) if self.max_positions else max_length


@dataclass(frozen=True)
class TransformersSearch:
    """A `Search` by the model's own `generate`."""

    decoding: Decoding
    model: Any
    device: torch.device
    beam: int
    length_penalty: float | None = None
    """None stands for the model's own."""
    uses_tf32: bool = True

    def __call__(self, sources: list[list[int]]) -> list[Generation]:
        def generate_batch(input_ids: torch.Tensor, attention_mask: torch.Tensor, indices: list[int]) -> torch.Tensor:
            max_length = self.decoding.max_length_for([sources[index] for index in indices])
            with tf32(self.device, enabled=self.uses_tf32):
                output = self._generate(max_length, input_ids=input_ids, attention_mask=attention_mask)
            # Each row begins with the decoder's prompt, which is not part of the translation.
            return output.sequences[:, len(self.decoding.decoder_prompt_ids) :]

        tokenizer = self.decoding.tokenizer
        batch_tokens = _CPU_BATCH_TOKENS if self.device.type == "cpu" else _GPU_BATCH_TOKENS
        return generate_in_batches(
            sources,
            generate_batch,
            device=self.device,
            batch_tokens=batch_tokens // self.beam,
            stop_token_ids=[tokenizer.eos_token_id],
            pad_token_id=tokenizer.pad_token_id,
            padding_side=tokenizer.padding_side,
        )

    def scores_by_step(self, source: list[int], max_length: int) -> list[torch.Tensor]:
        """Translates one source, and returns the scores of each step after the decoder's prompt, each [vocab_size].

        Call it only on a search that was made with `beam=1`. The search is then greedy, so each step's highest score is
        the written token's score. With a wider beam, the result would have the scores of just the first beam.
        """
        output = self._generate(max_length, input_ids=torch.tensor([source], device=self.device), output_scores=True)
        # The start token takes no step, but each forced token after it does.
        forced_steps = len(self.decoding.decoder_prompt_ids) - 1
        return [scores[0] for scores in output.scores[forced_steps:]]  # The batch has one row.

    def _generate(self, max_length: int, **arguments: Any) -> Any:
        """Calls the model's `generate` with the decoder's prompt: a start token, and at most one forced token."""
        start_token_id, *forced_token_ids = self.decoding.decoder_prompt_ids
        if self.beam > 1 and self.length_penalty is not None:
            arguments["length_penalty"] = self.length_penalty
        return self.model.generate(
            **arguments,
            num_beams=self.beam,
            do_sample=False,
            max_length=max_length,
            decoder_start_token_id=start_token_id,
            forced_bos_token_id=forced_token_ids[0] if forced_token_ids else None,
            forced_eos_token_id=None,  # A forced end would hide that a translation was cut.
            return_dict_in_generate=True,
        )


@dataclass(frozen=True)
class Ct2Search:
    """A `Search` by a conversion of the model."""

    decoding: Decoding
    engine: Any
    """A `ct2.Engine`. That module is imported only where CTranslate2 is used."""
    beam: int
    suppressed_sequences: list[list[int]]
    """The runs of tokens that the model must never write."""

    def __call__(self, sources: list[list[int]], max_length: int | None = None) -> list[Generation]:
        tokenizer = self.decoding.tokenizer
        to_tokens = tokenizer.convert_ids_to_tokens
        outputs = self.engine.generate(
            [to_tokens(source) for source in sources],
            decoder_prompt=to_tokens(self.decoding.decoder_prompt_ids),
            beam=self.beam,
            max_length=max_length or self.decoding.max_length_for(sources),
            suppress_sequences=[to_tokens(sequence) for sequence in self.suppressed_sequences] or None,
        )

        stop_token_ids = [tokenizer.eos_token_id]
        return [Generation.up_to_stop(tokenizer.convert_tokens_to_ids(tokens), stop_token_ids) for tokens in outputs]
