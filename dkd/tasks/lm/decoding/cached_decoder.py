"""Runs a stock decoder on the next tokens of many sequences at once, after a prefix that it has read only once."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch

from dkd.api import PACKED_ATTENTION_NAMES, Progress, packed_attention_arguments
from dkd.tasks.lm.decoding.attention import Chunk, ChunkAttention, KeysAndValues, Prefix
from dkd.tasks.lm.long_rope import long_rope_threshold

MAX_CHUNK_TOKENS = 512
"""A long prompt is read so many tokens at a time, so that its mask does not grow with the square of its length."""

NO_PREFIX = Prefix([], [])
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")
"""`ChunkAttention` has no cap on the scores, no attention sinks and no bias."""


class CachedDecoder:
    """Keeps the keys, values and outputs of the tokens that it has read, in slots that the caller chooses.

    `decoder` is the part of a causal model before its output layer. No sequence may exceed `CachedDecoders.max_length`.
    """

    def __init__(self, decoder: Any, device: torch.device, prefix: Prefix = NO_PREFIX) -> None:
        self.decoder = decoder
        self.device = device
        self.prefix = prefix
        self.pool: list[KeysAndValues] = []
        self.outputs: torch.Tensor | None = None

    def read(self, chunks: Sequence[Chunk]) -> None:
        """Runs the decoder once, on the tokens of all the chunks."""
        attention = ChunkAttention(chunks, self.prefix, self.pool, self.device)
        token_ids = [token_id for chunk in chunks for token_id in chunk.token_ids]
        outputs = _run(self.decoder, token_ids, attention.position_ids, attention.offsets.tolist(), attention)
        self.outputs = attention.write_to_slots(outputs[:0] if self.outputs is None else self.outputs, outputs)
        Progress.moved()

    def read_whole(self, sequences: Sequence[list[int]]) -> list[list[int]]:
        """Reads some sequences that follow the prefix, in place of any earlier ones. Returns the slots of each."""
        offsets = accumulate(map(len, sequences), initial=0)
        slots = [list(range(start, stop)) for start, stop in pairwise(offsets)]
        for start in range(0, max(map(len, sequences)), MAX_CHUNK_TOKENS):
            stop = start + MAX_CHUNK_TOKENS
            chunks = [Chunk(ids[start:stop], row[:stop]) for ids, row in zip(sequences, slots, strict=True)]
            self.read([chunk for chunk in chunks if chunk.token_ids])
        return slots

    def hidden_states(self, slots: Sequence[int]) -> torch.Tensor:
        """Returns [slots, width]: the decoder's output for the tokens in these slots."""
        assert self.outputs is not None
        indices = torch.tensor(slots, dtype=torch.int64, device=self.outputs.device)
        return self.outputs.index_select(0, indices).to(self.device)


class CachedDecoders:
    """Makes a model's `CachedDecoder` for any prefix. The model's weights must not change while this is in use.

    It keeps the last prefix, since the next call's prompts usually start as the last call's did.
    """

    def __init__(self, model: Any, decoder: Any, device: torch.device) -> None:
        self.model = model
        self.decoder = decoder
        self.device = device
        self._last_prefix = NO_PREFIX

    def after(self, prefix_ids: list[int]) -> CachedDecoder:
        """Returns a decoder that has read only this prefix, which may be empty."""
        if not prefix_ids:
            return CachedDecoder(self.decoder, self.device)

        if prefix_ids != self._last_prefix.token_ids:
            self._last_prefix = NO_PREFIX  # This frees its memory for the new one.
            reader = CachedDecoder(self.decoder, self.device)
            reader.read_whole([prefix_ids])
            layers = [_first_tokens(layer, len(prefix_ids)) for layer in reader.pool]
            self._last_prefix = Prefix(prefix_ids, layers)
        return CachedDecoder(self.decoder, self.device, self._last_prefix)

    @cached_property
    def max_length(self) -> float:
        """The most tokens of a sequence that gets the stock model's hidden states. It is 0 for some families.

        `CausalModel` gives packed attention only to a model whose tokens meet nowhere but in its attention function.
        That leaves the options of its layers, which this reads from a pass over one token.
        """
        if self.model.config._attn_implementation not in PACKED_ATTENTION_NAMES.values():
            return 0
        options_seen: list[dict[str, Any]] = []

        def note_options(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: Any) -> torch.Tensor:
            options_seen.append(options)
            return value.new_zeros(1, 1, query.shape[1], value.shape[3])

        _run(self.decoder, [0], torch.tensor([0], device=self.device), [0, 1], note_options)
        if any(options.get(name) is not None for options in options_seen for name in _UNSUPPORTED_OPTIONS):
            return 0
        # Beyond this threshold, all of a sequence's tokens get other frequencies, and its prefix's would too.
        return long_rope_threshold(self.model.config) or math.inf


def _first_tokens(layer: KeysAndValues, count: int) -> KeysAndValues:
    """Copies the start of a pool. Each head's tokens then lie together in memory, as a matrix product reads them."""
    return KeysAndValues(*(states[:count].transpose(0, 1).contiguous().transpose(0, 1) for states in layer))


@torch.no_grad()
def _run(
    decoder: Any, token_ids: list[int], position_ids: torch.Tensor, offsets: list[int], attend: Any
) -> torch.Tensor:
    """Runs the decoder on one packed row, with `attend` as its attention. Returns [tokens, width]."""
    device = position_ids.device
    outputs = decoder(
        input_ids=torch.tensor([token_ids], device=device),
        position_ids=position_ids[None],
        use_cache=False,
        attend=attend,
        **packed_attention_arguments(torch.tensor(offsets, dtype=torch.int32, device=device), len(token_ids)),
    )
    return outputs[0][0]
