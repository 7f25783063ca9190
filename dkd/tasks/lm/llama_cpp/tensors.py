"""Lists the tensors of a GGUF file, and makes each one from a model's safetensors files when its turn comes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as TensorType
from safetensors import safe_open

from dkd.api import UserError, read_json
from dkd.tasks.lm.llama_cpp.architectures import Architecture

_VOCABULARY_MATRICES = ("model.embed_tokens.weight", "lm_head.weight")
_TEXT_PART_PREFIXES = {"language_model.": "", "model.language_model.": "model."}
"""A model that also reads images has its text part's weights under one of these keys, in place of its value."""


class Quantization(NamedTuple):
    """The types of a file's matrices. Its vectors are always in fp32."""

    file_type: gguf.LlamaFileType
    layers: TensorType
    vocabulary: TensorType
    """The type of the embeddings and of the output layer."""


QUANTIZATIONS = {
    "f32": Quantization(gguf.LlamaFileType.ALL_F32, TensorType.F32, TensorType.F32),
    "f16": Quantization(gguf.LlamaFileType.MOSTLY_F16, TensorType.F16, TensorType.F16),
    "bf16": Quantization(gguf.LlamaFileType.MOSTLY_BF16, TensorType.BF16, TensorType.BF16),
    "q8_0": Quantization(gguf.LlamaFileType.MOSTLY_Q8_0, TensorType.Q8_0, TensorType.Q8_0),
    # An error in the output layer goes straight into the logits, so `llama-quantize` too gives it more bits.
    "q4_0": Quantization(gguf.LlamaFileType.MOSTLY_Q4_0, TensorType.Q4_0, TensorType.Q8_0),
}


@dataclass(frozen=True)
class Tensor:
    """A tensor of the file, whose values are not read until `encode` is called."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    read: Callable[[], np.ndarray]
    """Returns the values, in fp32."""

    @property
    def byte_count(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.type))

    def encode(self) -> np.ndarray:
        """Returns the values in the tensor's type, and refuses any that are not finite, or would not be."""
        values = self.read()
        if not np.isfinite(values).all():
            raise UserError(f"The model's {self.name} is not finite. Its training has diverged, or a file is damaged.")

        try:
            with np.errstate(over="raise"):
                return gguf.quantize(values, self.type)
        except FloatingPointError:
            raise UserError(
                f"The model's {self.name} has values that {self.type.name.lower()} cannot hold. Use --quantize bf16."
            ) from None


class _StoredWeight(NamedTuple):
    """Where a weight is in a model's folder."""

    file: Path
    key: str
    shape: tuple[int, ...]


def list_tensors(folder: Path, architecture: Architecture, vocab_size: int, quantization: Quantization) -> list[Tensor]:
    """Returns the file's tensors, in order. It raises `ValueError` if the weights do not fit the configuration.

    Rows beyond `vocab_size` are only padding. They are left out, so that llama.cpp can never write their tokens.
    """
    stored_weights = _stored_weights(folder)
    gguf_names = gguf.get_tensor_name_map(architecture.kind, architecture.config.num_hidden_layers)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(architecture.config)

    tensors = []
    for name, parameter in model.named_parameters():  # An output layer that is tied to the embeddings is not listed.
        shape = tuple(parameter.shape)
        stored = stored_weights.get(name)
        if not stored or stored.shape != shape:
            raise ValueError(f"its weights lack a {name} of the shape {list(shape)}")

        matrix_type = quantization.layers
        if name in _VOCABULARY_MATRICES:
            shape = (vocab_size, shape[1])
            matrix_type = quantization.vocabulary

        gguf_name = gguf_names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert gguf_name, name
        read = partial(_read_weight, stored, name, shape[0], architecture)
        tensors.append(Tensor(gguf_name, shape, _type_for(shape, matrix_type), read))

    rope_divisors = architecture.rope_divisors()
    if rope_divisors is not None:
        tensors.append(Tensor("rope_freqs.weight", rope_divisors.shape, TensorType.F32, rope_divisors.copy))
    return tensors


def _type_for(shape: tuple[int, ...], matrix_type: TensorType) -> TensorType:
    """Returns a tensor's type. A matrix whose rows are not whole blocks of `matrix_type` stays in f16."""
    if len(shape) == 1:
        return TensorType.F32
    block_size, _ = gguf.GGML_QUANT_SIZES[matrix_type]
    return TensorType.F16 if shape[1] % block_size else matrix_type


def _stored_weights(folder: Path) -> dict[str, _StoredWeight]:
    """Reads the headers of the model's files, and returns its weights by their names in a model of text alone."""
    index = folder / "model.safetensors.index.json"
    file_names = {"model.safetensors"}
    if index.is_file() and not (folder / "model.safetensors").is_file():
        file_names = set(read_json(index)["weight_map"].values())

    weights = {}
    for file_name in sorted(file_names):
        with safe_open(folder / file_name, framework="pt") as file:
            for key in file.keys():  # noqa: SIM118  It is no dictionary.
                shape = tuple(file.get_slice(key).get_shape())
                weights[_name_in_text_model(key)] = _StoredWeight(folder / file_name, key, shape)
    return weights


def _name_in_text_model(key: str) -> str:
    for prefix, replacement in _TEXT_PART_PREFIXES.items():
        if key.startswith(prefix):
            return replacement + key.removeprefix(prefix)
    return key


def _read_weight(stored: _StoredWeight, name: str, row_count: int, architecture: Architecture) -> np.ndarray:
    with safe_open(stored.file, framework="pt") as file:
        weight = file.get_slice(stored.key)[:row_count]
    return architecture.adapt(name, weight.float().numpy())
