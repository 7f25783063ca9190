"""A method's teacher as a predictor, for the table that ends a run."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dkd.errors import UserError
from dkd.io import digests
from dkd.io.digests import Source
from dkd.sdk.data import Record
from dkd.sdk.method.data import RECORD_KEY
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.method.recipe import Recipe
from dkd.sdk.method.teacher import TeacherColumn
from dkd.sdk.method.teaching import FILES_KEY, load_teacher
from dkd.sdk.predictor import Predictor
from dkd.sdk.scored_models import ModelInfo, ScoredTeacher
from dkd.sdk.teacher import Assets


class MethodScoredTeacher(ScoredTeacher):
    """Predicts with a method's `teacher_predictions`. `column` is the one that holds the same teacher's outputs."""

    shares_loaded_teacher = True

    def __init__(self, method: Hooks, column: TeacherColumn) -> None:
        self.method = method
        self.column = column
        self.name = method.recipe.teacher.model

    def settings(self) -> dict[str, Any]:
        """Returns what shapes the teacher's outputs, and the keys of any section that the method has added."""
        settings = self.column.output_settings()
        for key, value in self.method.recipe.flat().items():
            if key.partition(".")[0] not in Recipe.model_fields:
                settings[key] = value
        return settings

    def sources(self, *, required: bool) -> dict[str, Source]:
        return {"teacher.model": self.column.teacher_source(required=required)}

    def input_sources(self, split: str, *, required: bool) -> dict[str, Source]:
        has_corpus = all(source.digest for source in self.column.data.sources(split, required=required).values())
        digest = digests.of_values([self.column.digest_of_input_files(split)]) if has_corpus else None
        return {f"the files that the rows of {split} name": Source(digest)}

    def key(self, record: Record) -> object:
        paths = self._files_by_record.get(_identify(record), ())
        return [record[RECORD_KEY], [digests.cached_file_digest(path) for path in paths]]

    @cached_property
    def _files_by_record(self) -> dict[str, list[Path]]:
        """The files that each scored record's row names. The cache holds the records, and not their rows."""
        files: dict[str, list[Path]] = {}
        for split in self.column.data.splits.evaluated:
            for record in self.column.read(split):
                if record[FILES_KEY]:
                    files.setdefault(_identify(record), []).extend(record[FILES_KEY])
        return files

    def load(self, assets: Assets, device: torch.device) -> Predictor:
        network = load_teacher(self.method)
        return _TeacherPredictor(self.method, network, ModelInfo.of(network, self.name))


def _identify(record: Record) -> str:
    return json.dumps(record[RECORD_KEY])


@dataclass(frozen=True)
class _TeacherPredictor:
    method: Hooks
    network: torch.nn.Module
    info: ModelInfo

    @torch.inference_mode()
    def predict(self, records: Sequence[Record], counts: Counter[str]) -> list[Any]:
        predictions = self.method.teacher_predictions(self.network, [record[RECORD_KEY] for record in records])
        if not isinstance(predictions, list) or len(predictions) != len(records):
            raise UserError("`teacher_predictions` must return a list with one prediction for each record.")
        return predictions
