"""Runs any `transformers` causal model on a batch of sequences, up to its output layer."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn

from dkd.api import (
    PACKED_ATTENTION_NAMES,
    OutputLayer,
    Progress,
    UserError,
    freeze_linear_layers,
    packed_attention_arguments,
)
from dkd.tasks.lm.decoding.cached_decoder import CachedDecoder, CachedDecoders
from dkd.tasks.lm.decoding.prefixes import group_by_prefix
from dkd.tasks.lm.long_rope import RotaryBySequence, long_rope_threshold
from dkd.tasks.lm.records import SequenceRecord
from dkd.tasks.lm.rows import Rows, batches_by_tokens, input_length, make_rows
from dkd.tasks.lm.tokens import predicted_positions

_log = logging.getLogger("dkd")

_PROBE_IDS = [5, 6, 7, 8]
"""The probe: the tokens that `CausalModel` tries each model on."""
_LOGITS_TOLERANCE = 0.02
"""The probe's logits may differ by this fraction from the stock model's."""
_KERNEL_TOLERANCE = 0.05
"""The hidden states from two attention kernels may differ by this fraction in 16 bits."""
_LEAK_TOLERANCE = 1e-5
"""A sequence's hidden states may change by this fraction with the sequence that is packed before it."""
_MIN_PREFIX_TOKENS = 64
"""A shorter prefix is read with each sequence, by the fused attention kernels."""
_LOGIT_CAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}


def decoder_of(model: Any) -> Any:
    """Returns the part of a causal model that comes before its output layer."""
    decoder = model.get_decoder()
    return getattr(model, "model", model) if decoder is model else decoder


def output_layer_of(model: Any) -> OutputLayer:
    """Returns a causal model's output layer, with the scale and the cap that its configuration gives the logits."""
    config = model.config.get_text_config()
    return OutputLayer(model.get_output_embeddings(), _logit_scale(config), _logit_cap(config))


class CausalModel(nn.Module):
    """Wraps a stock causal model with a fused output layer, and with packed attention if the model can take it.

    The constructor tries the model on a few tokens, to check its output layer and to see whether it can be packed.
    `name` is what messages call the model.
    """

    def __init__(self, model: Any, name: str, device: torch.device) -> None:
        super().__init__()
        self.model = model.eval()
        self.output = output_layer_of(model)

        threshold = long_rope_threshold(model.config)
        if threshold is not None:
            decoder = decoder_of(model)
            if not hasattr(decoder, "rotary_emb"):
                raise UserError(f"{name} has LongRoPE in a form that dkd cannot batch. Use another model.")
            decoder.rotary_emb = RotaryBySequence(decoder.rotary_emb, threshold)

        stock_states = self._check_output_layer(name, device)
        self.is_packed = self._try_packing(stock_states, device)
        if not self.is_packed:
            _log.info(f"The sequences of {name} cannot be packed, so each gets a padded row.")

    @classmethod
    def frozen(cls, model: Any, name: str, device: torch.device) -> Self:
        """Wraps a model that will only predict, which is quicker on a CPU. It cannot then be trained or saved."""
        network = cls(model, name, device)
        freeze_linear_layers(model, model.get_output_embeddings())
        return network

    def hidden_states(self, rows: Rows, **options: Any) -> torch.Tensor:
        """Returns [labels, width]: the last layer's hidden state at the token before each label."""
        packing_arguments = {}
        if rows.offsets is not None:
            packing_arguments = packed_attention_arguments(rows.offsets, rows.max_length)
            packing_arguments["position_ids"] = rows.position_ids

        decoder = decoder_of(self.model)
        # Under LongRoPE, the rotary embedding needs each sequence's length, which the decoder has no argument for.
        rotary = getattr(decoder, "rotary_emb", None)
        if isinstance(rotary, RotaryBySequence):
            rotary.sequence_lengths = rows.sequence_lengths()
        try:
            outputs = decoder(input_ids=rows.input_ids, use_cache=False, **packing_arguments, **options)
        finally:
            if isinstance(rotary, RotaryBySequence):
                rotary.sequence_lengths = None

        hidden_states = outputs[0].flatten(0, 1)  # [rows × tokens, width]
        return hidden_states.index_select(0, rows.label_positions.to(hidden_states.device))

    def logits(
        self,
        records: Sequence[SequenceRecord],
        device: torch.device,
        batch_tokens: int,
        decoders: CachedDecoders | None = None,
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields a record's index with a block of the logits for its labels. A record's blocks come in order.

        A long prefix that records share before their first labels is read only once. With the same `decoders`, that
        holds across calls too.
        """
        decoders = decoders or CachedDecoders(self.model, decoder_of(self.model), device)
        prompts = {index: _before_first_label(record) for index, record in enumerate(records)}
        for prefix_ids, indices in group_by_prefix(prompts, _MIN_PREFIX_TOKENS, batch_tokens):
            group = [records[index] for index in indices]
            if prefix_ids and all(len(record["ids"]) <= decoders.max_length for record in group):
                label_states = _label_states_after_prefix(decoders.after(prefix_ids), group, batch_tokens)
            else:
                label_states = self.label_states(group, device, batch_tokens)

            for position, hidden_states in label_states:
                if len(hidden_states):
                    for block in self.output.logits(hidden_states, self.model.get_output_embeddings()):
                        yield indices[position], block

    def label_states(
        self, records: Sequence[SequenceRecord], device: torch.device, batch_tokens: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields each record's index with the hidden states before its labels, as [labels, width]."""
        lengths = [input_length(len(record["ids"])) for record in records]
        for indices in batches_by_tokens(lengths, batch_tokens, is_packed=self.is_packed):
            batch = [records[index] for index in indices]
            hidden_states = self.hidden_states(make_rows(batch, is_packed=self.is_packed).to(device))
            label_counts = [len(predicted_positions(record)) for record in batch]
            yield from zip(indices, hidden_states.split(label_counts), strict=True)
            Progress.moved()

    @torch.no_grad()
    def _check_output_layer(self, name: str, device: torch.device) -> torch.Tensor:
        """Refuses a model whose logits dkd would compute wrongly. Returns its stock hidden states for the probe.

        The probe is a few fixed tokens. The stock model's logits for them must equal those that `self.output` makes
        from the decoder's hidden states, which a hook captures.
        """
        decoder_outputs = []

        def keep_output(module: nn.Module, inputs: Any, output: Any) -> None:
            decoder_outputs.append(output[0])

        with decoder_of(self.model).register_forward_hook(keep_output):
            stock_logits = self.model(torch.tensor([_PROBE_IDS], device=device), use_cache=False).logits[0]

        linear = self.model.get_output_embeddings()
        # The list is empty if the model never called its decoder as a module.
        if decoder_outputs and decoder_outputs[0].shape[-1] == linear.weight.shape[1]:
            hidden_states = decoder_outputs[0][0]  # [tokens, width]
            logits = torch.cat(list(self.output.logits(hidden_states, linear)))
            if _is_close(logits, stock_logits, _LOGITS_TOLERANCE):
                return hidden_states
        raise UserError(f"The logits of {name} are not its output layer's, scaled or capped. Use another model.")

    @torch.no_grad()
    def _try_packing(self, stock_states: torch.Tensor, device: torch.device) -> bool:
        """Switches the model to packed attention if that leaves its results the same, and returns whether it did.

        `stock_states` are the hidden states that the model gave the probe's tokens with its stock attention.
        """
        config = self.model.config.get_text_config()
        layer_types = set(getattr(config, "layer_types", None) or ())
        stock_implementation = self.model.config._attn_implementation
        is_replaceable = stock_implementation in PACKED_ATTENTION_NAMES and self.model._can_set_attn_implementation()
        if not is_replaceable or layer_types - _PACKABLE_LAYER_TYPES:
            return False

        self.model.set_attn_implementation(PACKED_ATTENTION_NAMES[stock_implementation])
        windows_seen: set[int | None] = set()
        can_be_packed = self._keeps_sequences_apart(stock_states, device, windows_seen)

        # The probe is too short to show a sliding window that a model, such as PhiMoE, has only in its mask.
        may_slide = not layer_types or "sliding_attention" in layer_types
        if may_slide and getattr(config, "sliding_window", None) and not any(windows_seen):
            can_be_packed = False

        if not can_be_packed:
            self.model.set_attn_implementation(stock_implementation)
        return can_be_packed

    def _keeps_sequences_apart(
        self, stock_states: torch.Tensor, device: torch.device, windows_seen: set[int | None]
    ) -> bool:
        """Returns whether the probe gets its stock hidden states in a packed row, whatever sequence comes before it.

        A recurrent layer, for example, would carry a sequence into the next. The attention function adds each layer's
        sliding window, or None, to `windows_seen`.
        """
        # The probe comes twice, each time after other tokens. All four sequences have the same length.
        sequences = [[1, 2, 3, 4], _PROBE_IDS, [4, 3, 1, 2], _PROBE_IDS]
        # With one more token, and a label after every token before it, all of a sequence's states are returned.
        records = [{"ids": [*ids, 0], "spans": [[1, len(ids) + 1]]} for ids in sequences]
        rows = make_rows(records, is_packed=True).to(device)
        try:
            _, first_probe, _, second_probe = self.hidden_states(rows, windows_seen=windows_seen).chunk(4)
            has_no_leak = _is_close(first_probe, second_probe, _LEAK_TOLERANCE)
            return has_no_leak and _is_close(first_probe, stock_states, _KERNEL_TOLERANCE)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError):
            return False  # The model reads the mask itself, or does not pass the offsets on.


def _label_states_after_prefix(
    decoder: CachedDecoder, records: Sequence[SequenceRecord], batch_tokens: int
) -> Iterator[tuple[int, torch.Tensor]]:
    """Does as `CausalModel.label_states` does, for records that all start with the decoder's prefix."""
    prefix_length = len(decoder.prefix.token_ids)
    inputs = [record["ids"][prefix_length:-1] for record in records]
    for indices in batches_by_tokens([len(ids) for ids in inputs], batch_tokens, is_packed=True):
        slots_by_record = decoder.read_whole([inputs[index] for index in indices])
        for index, slots in zip(indices, slots_by_record, strict=True):
            positions = predicted_positions(records[index]) - 1 - prefix_length
            yield index, decoder.hidden_states([slots[position] for position in positions])


def _before_first_label(record: SequenceRecord) -> list[int]:
    """Returns the tokens of a record that come before any of its labels. Its last token is never among them."""
    positions = predicted_positions(record)
    return record["ids"][: positions[0] if len(positions) else -1]


def _logit_scale(config: Any) -> float:
    """Returns the factor that the model multiplies its logits by. Some families give a divisor instead."""
    multiplier = getattr(config, "logit_scale", None) or 1
    divisor = getattr(config, "logits_scaling", None) or 1
    return multiplier / divisor


def _logit_cap(config: Any) -> float | None:
    """Returns the soft cap on the model's logits, if it has one. Families differ in what they call it."""
    for key in _LOGIT_CAP_KEYS:
        cap = getattr(config, key, None)
        if cap:
            return cap
    return None


def _is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Returns whether the norm of the difference is at most this fraction of the norm of `expected`."""
    expected = expected.float()
    error = (actual.to(expected) - expected).norm()
    return bool(error <= tolerance * expected.norm())
