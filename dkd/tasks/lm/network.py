"""Runs any `transformers` causal model on a batch of sequences, up to its output layer."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from dkd import api
from dkd.tasks.lm.attention import PACKED_IMPLEMENTATIONS, packed_arguments
from dkd.tasks.lm.long_rope import RotaryBySequence, long_rope_threshold
from dkd.tasks.lm.rows import Rows, batches_by_tokens, input_length, make_rows
from dkd.tasks.lm.tokens import predicted

_log = logging.getLogger("dkd")
_PROBE = [5, 6, 7, 8]
_ROUNDING_ERROR = 0.05
"""How far, relatively, two ways to compute the same states may differ in 16 bits."""
_CAP_KEYS = ("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
_PACKABLE_LAYERS = {"full_attention", "sliding_attention"}


def decoder_of(model: Any) -> Any:
    """Returns all that comes before the output layer."""
    decoder = model.get_decoder()
    return getattr(model, "model", model) if decoder is model else decoder


class CausalModel(nn.Module):
    def __init__(self, model: Any, name: str, device: torch.device) -> None:
        """Tries the model on a few tokens, to check its output layer and to see whether it can be packed."""
        super().__init__()
        self.model = model.eval()
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = next(filter(None, (getattr(config, key, None) for key in _CAP_KEYS)), None)
        self.output = api.OutputLayer(model.get_output_embeddings(), scale, cap)

        threshold = long_rope_threshold(model.config)
        if threshold is not None:
            decoder = decoder_of(model)
            if not hasattr(decoder, "rotary_emb"):
                raise api.UserError(f"{name} has LongRoPE in a form that dkd cannot batch. Use another model.")
            decoder.rotary_emb = RotaryBySequence(decoder.rotary_emb, threshold)

        stock_states = self._check_output_layer(name, device)
        self.is_packed = self._try_packing(stock_states, device)
        if not self.is_packed:
            _log.info(f"The sequences of {name} cannot be packed, so each gets a padded row.")

    def hidden_states(self, rows: Rows, **options: Any) -> torch.Tensor:
        """Returns labels × width: the last layer's state at the token before each label."""
        packing = {}
        if rows.offsets is not None:
            packing = packed_arguments(rows.offsets, rows.max_length) | {"position_ids": rows.position_ids}
        decoder = decoder_of(self.model)
        rotary = getattr(decoder, "rotary_emb", None)
        if isinstance(rotary, RotaryBySequence):
            rotary.sequence_lengths = rows.sequence_lengths()
        try:
            states = decoder(input_ids=rows.input_ids, use_cache=False, **packing, **options)[0]
        finally:
            if isinstance(rotary, RotaryBySequence):
                rotary.sequence_lengths = None
        return states.flatten(0, 1).index_select(0, rows.label_positions.to(states.device))

    def logits(
        self, records: Sequence[api.Record], device: torch.device, batch_tokens: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields a record's index with a block of its predicted tokens × outputs. A record's blocks come in order."""
        lengths = [input_length(len(record["ids"])) for record in records]
        for indices in batches_by_tokens(lengths, batch_tokens, is_packed=self.is_packed):
            batch = [records[index] for index in indices]
            states = self.hidden_states(make_rows(batch, is_packed=self.is_packed).to(device))
            label_counts = [len(predicted(record)) for record in batch]
            for index, record_states in zip(indices, states.split(label_counts), strict=True):
                if len(record_states):
                    for block in self.output.logits(record_states, self.model.get_output_embeddings()):
                        yield index, block
            api.Progress.moved()

    @torch.no_grad()
    def _check_output_layer(self, name: str, device: torch.device) -> torch.Tensor:
        """Refuses a model whose logits dkd would compute wrongly. Returns its stock hidden states for the probe."""
        decoder_outputs = []
        with decoder_of(self.model).register_forward_hook(lambda _, __, output: decoder_outputs.append(output[0])):
            stock_logits = self.model(torch.tensor([_PROBE], device=device), use_cache=False).logits[0]

        linear = self.model.get_output_embeddings()
        if decoder_outputs and decoder_outputs[0].shape[-1] == linear.weight.shape[1]:
            states = decoder_outputs[0][0]
            if _is_near(torch.cat(list(self.output.logits(states, linear))), stock_logits, 0.02):
                return states
        raise api.UserError(f"The logits of {name} are not its output layer's, scaled or capped. Use another model.")

    @torch.no_grad()
    def _try_packing(self, stock_states: torch.Tensor, device: torch.device) -> bool:
        """Gives the model the packed attention, if a sequence then gets its stock states whatever comes before it.

        A recurrent layer, for one, would carry a sequence into the next.
        """
        config = self.model.config.get_text_config()
        layer_types = set(getattr(config, "layer_types", None) or ())
        stock_implementation = self.model.config._attn_implementation
        is_replaceable = stock_implementation in PACKED_IMPLEMENTATIONS and self.model._can_set_attn_implementation()
        if not is_replaceable or layer_types - _PACKABLE_LAYERS:
            return False

        self.model.set_attn_implementation(PACKED_IMPLEMENTATIONS[stock_implementation])
        sequences = [[1, 2, 3, 4], _PROBE, [4, 3, 1, 2], _PROBE]
        rows = make_rows([{"ids": [*ids, 0], "spans": [[1, len(ids) + 1]]} for ids in sequences], is_packed=True)
        windows_seen: set[int | None] = set()
        try:
            _, first, _, second = self.hidden_states(rows.to(device), windows_seen=windows_seen).chunk(4)
            can_be_packed = _is_near(first, second, 1e-5) and _is_near(first, stock_states, _ROUNDING_ERROR)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError):  # It reads the mask itself, or drops the offsets.
            can_be_packed = False

        # The probe is too short to show a sliding window that a model, such as PhiMoE, has only in its mask.
        may_slide = not layer_types or "sliding_attention" in layer_types
        if may_slide and getattr(config, "sliding_window", None) and not any(windows_seen):
            can_be_packed = False

        if not can_be_packed:
            self.model.set_attn_implementation(stock_implementation)
        return can_be_packed


def _is_near(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    expected = expected.float()
    return bool((found.to(expected) - expected).norm() <= tolerance * expected.norm())
