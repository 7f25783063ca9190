"""The column of the teacher's outputs for one side of the training pairs."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.io.digests import Source
from dkd.sdk.batching.packed import Packing
from dkd.sdk.batching.shapes import by_length, pad
from dkd.sdk.data import Record
from dkd.sdk.teacher import Assets, Column, Preprocessor, Sample, SplitStats
from dkd.tasks.translation.columns import outputs_name, pairs_name
from dkd.tasks.translation.data.batch import field_name, unaligned_key
from dkd.tasks.translation.losses import selectivity
from dkd.tasks.translation.models.vocabulary import Vocabulary, align
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.translation.teachers import encoders
from dkd.tasks.translation.teachers.pairs import SIZES
from dkd.tasks.translation.teachers.text_encoder import teacher_encoder, teacher_tokenizer

_NPY_HEADER_BYTES = 128


def taught_sides(recipe: TranslationRecipe) -> list[str]:
    """Those that the student's encoder reads under NST."""
    if not recipe.loss.nst:
        return []
    return ["source", "target"] if recipe.student.bidirectional else ["source"]


@dataclass
class OutputsColumn(Column):
    """The teacher and the corpus are in the fingerprint of the pairs, which is part of this one."""

    recipe: TranslationRecipe
    side: str

    def __post_init__(self) -> None:
        self.name, self.pairs = outputs_name(self.recipe, self.side), pairs_name(self.recipe)
        self.needs = {self.pairs: ()}

    def settings(self) -> dict[str, Any]:
        return {"cache.store": self.recipe.cache.store, "teacher.precision": self.recipe.teacher.precision}

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {}

    def scan(self, assets: Assets) -> dict[str, SplitStats]:
        sizes, cache = json.loads((assets[self.pairs] / SIZES).read_bytes()), self.recipe.cache
        tokens, times = np.array([(int(length), n) for length, n in sizes["lengths"][self.side].items()]).T
        values = {"embeddings": tokens * sizes["width"], "matrices": tokens * (tokens + 1) // 2, "text": 0}[cache.store]
        each = values * np.dtype(cache.dtype).itemsize + _NPY_HEADER_BYTES
        return {self.recipe.data.train: SplitStats(int(times.sum()), 2, int((times * each).sum()))}

    def preprocessor(self, split: str, assets: Assets, device: torch.device) -> Preprocessor:
        return TextTeacher(self.recipe, self.side, assets[self.pairs], device)


class TextTeacher(Preprocessor):
    """The teacher reads each sentence with its own tokenizer. Its outputs are kept where they line up."""

    def __init__(self, recipe: TranslationRecipe, side: str, assets: Path, device: torch.device) -> None:
        self.recipe, self.side, self.device, self.store = recipe, side, device, recipe.cache.store
        self.vocabulary, self.tokenizer = Vocabulary.load(assets), teacher_tokenizer(recipe, assets)
        self.encoder = teacher_encoder(recipe, assets, device)
        self.unknown = encoders.unknown_id(self.tokenizer)
        if math.isfinite(most := self.encoder.max_tokens()):
            self.tokenizer.enable_truncation(int(most))

    def process(self, records: Sequence[Record], counts: Counter[str]) -> list[Sample | None]:
        if self.store == "text":
            return [Sample({}) for _ in records]
        texts, samples, inputs, kept = [record[self.side].strip() for record in records], [], [], []
        encodings = self.vocabulary.tokenizer.encode_batch(texts), self.tokenizer.encode_batch(texts)
        for student, teacher in zip(*encodings, strict=True):
            pairs = align(student, teacher)
            samples.append(Sample({unaligned_key(self.side): [at for at in range(len(student)) if at not in pairs]}))
            inputs.append(ids := teacher.ids)
            kept.append(list(pairs.values()))
            counts["tokens that the teacher does not know"] += ids.count(self.unknown)
            counts["sentences that are too long for the teacher to read whole"] += bool(teacher.overflowing)
        for number, array in self._outputs(inputs, kept):
            samples[number].arrays[field_name(self.side, self.store)] = array
        return list(samples)

    @torch.inference_mode()
    def _outputs(self, inputs: list[list[int]], kept: list[list[int]]) -> Iterator[tuple[int, np.ndarray]]:
        """Of the `kept` places in each sentence."""
        for numbers in by_length([len(sentence) for sentence in inputs], self.recipe.teacher.batch_tokens):
            ids, mask = (tensor.to(self.device) for tensor in pad([inputs[number] for number in numbers]))
            places, _ = pad([kept[number] for number in numbers])
            rows = torch.arange(len(numbers), device=self.device)[:, None]
            outputs = self.encoder(ids, mask)[rows, places.to(self.device)].float()
            if self.store == "matrices":
                packing = Packing.of([len(kept[number]) for number in numbers]).to(self.device)
                outputs = selectivity(packing.gather(outputs), packing)
            for number, output in zip(numbers, outputs.cpu().numpy(), strict=True):
                length = len(kept[number])
                yield number, output[np.triu_indices(length)] if self.store == "matrices" else output[:length]
