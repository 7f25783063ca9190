"""Measures the whole of what a user ships: a model together with the image encoder that a new photograph needs.

A cache holds each image's regions, so scoring never runs an image encoder. The table that ends a run must still count
its weights and its time, since it is most of both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from PIL import Image

from dkd.api import ModelInfo
from dkd.images.extractors import load_extractor
from dkd.images.regions import EXTRACTOR
from dkd.standalone.extractors import Extractor
from dkd.tasks.vqa.data.columns import text_column
from dkd.tasks.vqa.data.records import ImageRecord
from dkd.tasks.vqa.recipe import ENGLISH

_STAND_IN_QUESTION = "What is in the picture?"
_PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass
class LazyExtractor:
    """The model that computes a photograph's regions. It is loaded on first use, since only the table needs it."""

    name: str
    """Its hub name or folder."""
    device: torch.device

    @classmethod
    def saved_in(cls, parent: Path, device: torch.device) -> Self | None:
        """Returns the extractor of an export or of a folder of assets. Features from TSV files have none."""
        folder = parent.resolve() / EXTRACTOR
        return cls(str(folder), device) if folder.is_dir() else None

    @cached_property
    def extractor(self) -> Extractor:
        extractor = load_extractor(self.name)
        extractor.model.to(self.device)
        return extractor


def encode_stand_ins(extractor: Extractor, records: Sequence[ImageRecord]) -> None:
    """Does the work of encoding each record's photograph, on a blank one of its size.

    The work does not depend on what a photograph shows, and a machine that has only the cache has no photographs.
    """
    extractor(Image.new("RGB", (record["width"], record["height"]), "grey") for record in records)


def questions_to_time(record: ImageRecord, languages: Sequence[str]) -> list[str]:
    """Returns one text for each of the record's questions, so that every model is timed on as many.

    It is the English one where the `languages` have that, and otherwise that of the first language that has any.
    """
    english_first = sorted(languages, key=lambda language: language != ENGLISH)
    questions = []
    for index in range(len(record["questions"])):
        texts = [record[text_column(language)][index] for language in english_first]
        questions.append(next(filter(None, texts), _STAND_IN_QUESTION))
    return questions


def describe_parts(
    parts: Sequence[torch.nn.Module], num_bytes: int | None, dtype: torch.dtype, *, reads_photographs: bool
) -> ModelInfo:
    """Describes a model that is made of these parts, and that computes in `dtype`."""
    parameters = ModelInfo.of(torch.nn.ModuleList(parts)).parameters
    runtime = f"PyTorch {_PRECISION_NAMES[dtype]}"
    if not reads_photographs:
        runtime += ", from stored features"
    return ModelInfo(parameters, num_bytes, runtime)
