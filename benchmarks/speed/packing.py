"""Compares a packed and padded batch with its sequences one by one in the stock model, for each attention kernel.

python -m speed.packing DEVICE OUT.json [--tiny]
"""

import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils import get_total_norm

from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.rows import BatchSize, make_rows
from speed import synthetic

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
"""The gradient may have this relative error in each type."""
_LENGTHS = (700, 2, 45, 1500, 130)
_TINY_LENGTHS = (70, 2, 5, 150, 13)
_WINDOW = 32


def gradient_error(config: Any, dtype: torch.dtype, device: torch.device, lengths: tuple[int, ...]) -> float:
    """Returns the relative error of a seeded model's gradient. The padding has both full and empty sequences."""
    torch.manual_seed(0)
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device)
    network = CausalModel(copy.deepcopy(stock), "the seeded model", device)
    if not network.is_packed:
        raise RuntimeError("The model was not packed: its trial gave other states than the stock model's.")
    sequences = [torch.randint(config.vocab_size, (length,)) for length in lengths]

    for sequence in sequences:
        input_ids = sequence.to(device)
        logits = stock(input_ids[None, :-1], use_cache=False).logits[0]
        cross_entropy(logits.float(), input_ids[1:], reduction="sum").backward()

    records = [{"ids": sequence.tolist(), "spans": [[1, len(sequence)]]} for sequence in sequences]
    size = BatchSize(len(lengths) + 3, max(lengths), sum(lengths) + max(lengths) + 9, sum(lengths) + 9)
    rows = make_rows(records, is_packed=True, size=size).to(device)
    network.output(network.hidden_states(rows), rows.labels, None, ce=1, kl=0)["ce"].backward()

    pairs = zip(network.model.parameters(), stock.parameters(), strict=True)
    error_norm = get_total_norm([packed.grad.float() - single.grad.float() for packed, single in pairs])
    gradient_norm = get_total_norm([parameter.grad.float() for parameter in stock.parameters()])
    return float(error_norm) / float(gradient_norm)


def errors(device: torch.device, *, is_tiny: bool) -> dict[str, dict[str, float]]:
    """Returns each case's `error` and `tolerance`. The first case has the whole student, and the rest two layers."""
    shape = synthetic.lm_shape(is_tiny=is_tiny)
    shallow = shape | {"num_hidden_layers": 2}
    cases = {
        "bf16": (transformers.LlamaConfig(**shape), torch.bfloat16),
        "fp32": (transformers.LlamaConfig(**shallow), torch.float32),
        "bf16 with a window": (transformers.MistralConfig(sliding_window=_WINDOW, **shallow), torch.bfloat16),
        "fp32 with a window": (transformers.MistralConfig(sliding_window=_WINDOW, **shallow), torch.float32),
    }
    lengths = _TINY_LENGTHS if is_tiny else _LENGTHS
    return {
        name: {"error": gradient_error(config, dtype, device, lengths), "tolerance": TOLERANCES[dtype]}
        for name, (config, dtype) in cases.items()
    }


if __name__ == "__main__":
    device_name, output_file, *flags = sys.argv[1:]
    results = errors(torch.device(device_name), is_tiny="--tiny" in flags)
    Path(output_file).write_text(json.dumps(results))
