"""Runs any `transformers` causal model on packed sequences, up to its output layer."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dkd import api
from dkd.tasks.lm.tokens import predicted


class Rows(NamedTuple):
    ids: torch.Tensor
    """rows × tokens"""
    positions: torch.Tensor | None
    """The same, from 0 in each sequence, by which transformers keeps them apart. None if each has a row to itself."""
    at: torch.Tensor
    """In the flattened rows: the token before each that is predicted, in the order of the records."""
    labels: torch.Tensor


def pack(records: Sequence[api.Record], *, shares_rows: bool) -> Rows:
    """Rows are as long as the longest sequence, and each sequence takes the first that has room."""
    lengths = [max(1, len(record["ids"]) - 1) for record in records]  # The last token is only a label.
    width, used, starts = max(lengths), list[int](), {}
    for number in sorted(range(len(records)), key=lambda number: -lengths[number]):
        fitting = (row for row, size in enumerate(used) if shares_rows and size + lengths[number] <= width)
        if (row := next(fitting, len(used))) == len(used):
            used.append(0)
        starts[number] = row * width + used[row]
        used[row] += lengths[number]
    ids, positions = np.zeros(len(used) * width, np.int64), np.tile(np.arange(width), len(used))
    at, labels = [], []
    for number, record in enumerate(records):
        own, places = slice(starts[number], starts[number] + lengths[number]), predicted(record)
        ids[own], positions[own] = (record["ids"] or [0])[: lengths[number]], np.arange(lengths[number])
        at.append(starts[number] + places - 1)
        labels.append(np.array(record["ids"], np.int64)[places])
    packed = torch.from_numpy(positions).view(-1, width) if len(used) < len(records) else None
    by_label = (torch.from_numpy(np.concatenate(one)) for one in (at, labels))
    return Rows(torch.from_numpy(ids).view(-1, width), packed, *by_label)


def decoder_of(model: Any) -> Any:
    """All that comes before the output layer."""
    return getattr(model, "model", model) if (decoder := model.get_decoder()) is model else decoder


class CausalModel(nn.Module):
    def __init__(self, model: Any, name: str, device: torch.device) -> None:
        super().__init__()
        self.model, config = model, model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        cap = getattr(config, "final_logit_softcapping", None)
        self.output = api.OutputLayer(model.get_output_embeddings(), scale, cap)
        self.shares_rows = self._try_packing(name, device)

    def states(self, rows: Rows) -> torch.Tensor:
        """predicted tokens × width"""
        positions = {} if rows.positions is None else {"position_ids": rows.positions}
        states = self._decoder(input_ids=rows.ids, use_cache=False, **positions)[0]
        return states.flatten(0, 1).index_select(0, rows.at.to(states.device))

    def logits(self, records: Sequence[api.Record], device: torch.device) -> Iterator[tuple[int, torch.Tensor]]:
        """Blocks of predicted tokens × outputs, each within one record, after that record's number."""
        rows = pack(records, shares_rows=self.shares_rows)
        states = self.states(Rows._make(None if one is None else one.to(device) for one in rows))
        for number, own in enumerate(states.split([len(predicted(record)) for record in records])):
            for block in self.output.logits(own, self.model.get_output_embeddings()) if len(own) else ():
                yield number, block
        api.Progress.moved()

    @property
    def _decoder(self) -> Any:
        return decoder_of(self.model)

    @torch.no_grad()
    def _try_packing(self, name: str, device: torch.device) -> bool:
        """A recurrent model, for one, would carry a sequence into the next. The pass also checks the output layer."""
        inputs = {"input_ids": torch.tensor([[1, 2, 5, 6], [3, 4, 5, 6]], device=device)}
        if "position_ids" in inspect.signature(self._decoder.forward).parameters:
            inputs["position_ids"] = torch.tensor([[0, 1, 0, 1]] * 2, device=device)
        seen = []
        with self._decoder.register_forward_hook(lambda _, __, output: seen.append(output[0])):
            stock = self.model.eval()(**inputs, use_cache=False).logits.flatten(0, 1).float()
        linear = self.model.get_output_embeddings()
        fits = seen and seen[0].shape[-1] == linear.weight.shape[1]
        blocks = list(self.output.logits(seen[0].flatten(0, 1), linear)) if fits else []
        if not blocks or (torch.cat(blocks).to(stock) - stock).norm() > 0.02 * stock.norm():
            raise api.UserError(
                f"The logits of {name} are not its output layer's, scaled or capped. Use another model."
            )
        return torch.equal(seen[0][0, 2:], seen[0][1, 2:])
