"""Writes a language model as one GGUF file, for `dkd export`. Whatever can be refused is refused before any weight."""

import filecmp
from collections.abc import Sequence
from pathlib import Path

import gguf
import numpy as np

from dkd.api import (
    Export,
    Progress,
    UserError,
    atomic_write,
    explain_load_errors,
    load_config,
    load_generation_config,
    load_tokenizer,
    log,
)
from dkd.tasks.lm.llama_cpp.architectures import Architecture
from dkd.tasks.lm.llama_cpp.errors import Unwritable
from dkd.tasks.lm.llama_cpp.prompting import Prompting
from dkd.tasks.lm.llama_cpp.tensors import QUANTIZATIONS, Tensor, list_tensors
from dkd.tasks.lm.llama_cpp.vocabulary import Vocabulary
from dkd.tasks.lm.loading import Description, make_encoder
from dkd.tasks.lm.recipe import LmDataConfig

DEFAULT_QUANTIZATION = "f16"
"""It is the smallest type that leaves nearly every reply as it is."""


def export_gguf(folder: Path, out: Path | None = None, quantization: str | None = None) -> Path:
    """Converts an export, or any model's folder, and returns the file. By default that is beside the folder.

    The file must be new, or hold this very model already.
    """
    description = Description.of(folder) if Export.exists_in(folder) else Description()
    quantization = (quantization or description.quantization or DEFAULT_QUANTIZATION).lower()
    if quantization not in QUANTIZATIONS:
        raise UserError(
            f"--quantize is {quantization}. For GGUF, give one of {', '.join(QUANTIZATIONS)}. llama.cpp's "
            "`llama-quantize` makes its other types from an f16 file."
        )
    folder = folder.resolve()
    out = out or folder.with_name(f"{folder.name}-{quantization}.gguf")
    if out.is_dir() or out.suffix != ".gguf":
        raise UserError(f"A GGUF model is one file. Give --out a name such as {out / 'student.gguf'}.")

    try:
        writer, tensors = _plan(folder, description, quantization)
    except Unwritable as reason:
        raise UserError(
            f"dkd cannot write {folder} as GGUF: {reason}. The folder is a stock `transformers` model, which vLLM "
            f"serves, and which llama.cpp's own converter may take: `python convert_hf_to_gguf.py {folder}`."
        ) from None

    with atomic_write(out) as scratch:
        try:
            _write_header(writer, scratch)
            # Nearly any other file differs in its header, which shows before the long part of the work.
            if out.exists() and not _starts_with(out, scratch.read_bytes()):
                raise _would_lose(out)
            _write_tensors(writer, tensors)
        finally:
            writer.close()
        if out.exists() and not filecmp.cmp(out, scratch, shallow=False):
            raise _would_lose(out)
    return out


def _plan(folder: Path, description: Description, quantization_name: str) -> tuple[gguf.GGUFWriter, list[Tensor]]:
    """Returns a writer that has all of the file's header, and the tensors that must follow. It reads no weight."""
    config = load_config(folder)
    architecture = Architecture.of(config)
    tokenizer = load_tokenizer(folder)
    vocabulary = Vocabulary.of(tokenizer, architecture.config.vocab_size)
    encoder = make_encoder(tokenizer, load_generation_config(folder), LmDataConfig(as_chat=description.as_chat))
    prompting = Prompting.of(encoder, vocabulary)

    quantization = QUANTIZATIONS[quantization_name]
    if quantization_name == description.quantization:  # The embedding was trained on the same grid as the layers.
        quantization = quantization._replace(vocabulary=quantization.layers)
    with explain_load_errors(folder, "a language model"):
        tensors = list_tensors(folder, architecture, len(vocabulary.tokens), quantization)

    if architecture.config is not config:
        log.info("The file has only the part of the model that reads and writes text.")
    chosen_types = (gguf.GGMLQuantizationType.F32, quantization.layers, quantization.vocabulary)
    unquantized_count = sum(tensor.type not in chosen_types for tensor in tensors)
    if unquantized_count:
        log.warning(f"{unquantized_count} matrices stay in f16, since {quantization_name} needs rows of 32, 64, 96, ….")

    writer = gguf.GGUFWriter(None, architecture.name)
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(quantization.file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    architecture.write_metadata(writer)
    vocabulary.write_metadata(writer)
    prompting.write_metadata(writer)
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.byte_count, tensor.type)
    return writer, tensors


def _write_header(writer: gguf.GGUFWriter, path: Path) -> None:
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _write_tensors(writer: gguf.GGUFWriter, tensors: Sequence[Tensor]) -> None:
    """Writes one tensor at a time, so that a model of any size fits in memory."""
    with Progress("export", "tensors", len(tensors)) as progress:
        for tensor in tensors:
            writer.write_tensor_data(tensor.encode())
            progress.advance(1)


def _starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _would_lose(out: Path) -> UserError:
    return UserError(f"{out} holds something else, which would be lost. Delete it, or give --out another name.")
