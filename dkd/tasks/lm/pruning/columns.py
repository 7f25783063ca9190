"""The columns from which a student is cut: its vocabulary, the importance of its parts, and the shape for its size."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from dkd.api import (
    Assets,
    AssetsColumn,
    Column,
    ModelInfo,
    ModelShape,
    Progress,
    Prunable,
    Source,
    TrimmedVocabulary,
    UserError,
    candidate_shapes,
    cut_model,
    digest,
    load_once,
    load_tokenizer,
    local_device,
    log,
    measure_importance,
    most_important,
    open_column,
    source_of_model,
)
from dkd.tasks.lm.loading import inference_dtype, load_causal_model
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.predictor import LmPredictor
from dkd.tasks.lm.pruning.families import VOCABULARY, describe, fixed_shape, free_axes, prunable_of
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import SequenceRecord
from dkd.tasks.lm.start import grow_vocabulary
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.target_column import TargetsColumn
from dkd.tasks.lm.target_format import TARGET_STORE
from dkd.tasks.lm.token_column import TokensColumn

_IMPORTANCE_FILE = "importance.safetensors"
_SHAPE_FILE = "shape.json"


class _DerivedColumn(AssetsColumn):
    """A column that is worked out from its `origins`, and so is stale whenever one of them is."""

    def __init__(self, kind: str, origins: Sequence[Column], own_settings: dict[str, Any]) -> None:
        self.origins = origins
        self.own_settings = own_settings
        self.name = f"{kind}-{digest([[origin.name for origin in origins], own_settings])[:6]}"

    def settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for origin in self.origins:
            settings |= origin.settings()
        return settings | self.own_settings

    def optional_settings(self) -> set[str]:
        return {key for origin in self.origins for key in origin.optional_settings()}

    def sources(self, *, required: bool) -> dict[str, Source]:
        sources: dict[str, Source] = {}
        for origin in self.origins:
            sources |= origin.sources(required=required)
        return sources


class VocabularyColumn(_DerivedColumn):
    """Holds the trimmed tokenizer, with a `Summary` in its ids. No scored split has a say in it."""

    title = "The trimmed vocabulary"

    def __init__(self, tokens: TokensColumn) -> None:
        super().__init__("vocabulary", [tokens], {})
        self.tokens = tokens

    def write(self, folder: Path, assets: Assets) -> None:
        summary = Summary.of(assets[self.tokens.name])
        used_ids = set(summary.stop_token_ids)
        for record in _records(self.tokens, assets):
            used_ids.update(record["ids"])

        tokenizer = load_tokenizer(assets[self.tokens.name])
        vocabulary = TrimmedVocabulary.write(tokenizer, used_ids, folder)
        stop_token_ids = vocabulary.new_ids[list(summary.stop_token_ids)].tolist()
        summary._replace(words=len(vocabulary.kept_ids), stop_token_ids=stop_token_ids).write(folder)
        log.info(
            f"The training data uses {len(used_ids):,} of the {len(tokenizer):,} tokens. With their merges, the bytes "
            f"and the special tokens, the student has {len(vocabulary.kept_ids):,}."
        )


class ImportanceColumn(_DerivedColumn):
    """Holds the importance of every part of the model that the student is cut from. It serves any size and shape."""

    title = "The importance of the student's parts"

    def __init__(self, recipe: LmRecipe, tokens: TokensColumn) -> None:
        # The model counts only by its content, since its folder may move.
        super().__init__("importance", [tokens], {"student.prune.examples": recipe.student.prune.examples})
        self.recipe = recipe
        self.tokens = tokens

    def sources(self, *, required: bool) -> dict[str, Source]:
        start = source_of_model(self.recipe.student_start, required=required)
        return super().sources(required=required) | {"the model to prune": start}

    def write(self, folder: Path, assets: Assets) -> None:
        name = self.recipe.student_start
        device = local_device()
        model = _load_in_place_of_teacher(name, Summary.of(assets[self.tokens.name]).words, device)
        prunable = prunable_of(model.config)
        network = CausalModel(model, name, device)
        records = _evenly_spaced(self.tokens, assets, self.recipe.student.prune.examples)

        def read_records() -> None:
            # A model that cannot be packed reads one sequence at a time, since padding would be measured too.
            batch_tokens = self.recipe.train.validation_tokens if network.is_packed else 1
            for _ in network.label_states(records, device, batch_tokens):
                Progress.moved()

        save_file(measure_importance(prunable, model, read_records), folder / _IMPORTANCE_FILE)

    def load(self, assets: Assets) -> dict[str, torch.Tensor]:
        return load_file(assets[self.name] / _IMPORTANCE_FILE)


@dataclass(frozen=True)
class _Trial:
    shape: dict[str, int]
    parameters: int
    distance: float
    """The KL divergence from the teacher for each label, or the cross-entropy where the teacher gives only text."""


class ShapeColumn(_DerivedColumn):
    """Holds the shape of `student.prune.size` that is nearest the teacher on validation, before any training."""

    title = "The student's shape"

    def __init__(
        self,
        recipe: LmRecipe,
        importance: ImportanceColumn,
        vocabulary: VocabularyColumn | None,
        tokens: TokensColumn,
        targets: TargetsColumn | None,
    ) -> None:
        """`tokens` and `targets` are those of the validation split."""
        keys = {key: value for key, value in recipe.flat().items() if key.startswith("student.prune.")}
        super().__init__("shape", [column for column in (importance, tokens, targets) if column], keys)
        self.recipe = recipe
        self.importance = importance
        self.vocabulary = vocabulary
        self.tokens = tokens
        self.targets = targets

    def write(self, folder: Path, assets: Assets) -> None:
        name = self.recipe.student_start
        model = _load_in_place_of_teacher(name, Summary.of(assets[self.tokens.name]).words, torch.device("cpu"))
        prunable = prunable_of(model.config)
        vocab_size = Summary.of(assets[self.vocabulary.name]).words if self.vocabulary else None
        shapes = shapes_of_size(self.recipe, prunable, vocab_size)

        count = math.ceil(self.recipe.student.prune.examples / 2)
        records = _evenly_spaced(self.tokens, assets, count)
        if self.targets:
            targets = _evenly_spaced(self.targets, assets, count, TARGET_STORE.array_names)
            records = [record | record_targets for record, record_targets in zip(records, targets, strict=True)]

        importance = self.importance.load(assets)
        tokenizer = load_tokenizer(assets[self.tokens.name])
        trials = []
        for shape in shapes:
            # A shape is scored with the whole vocabulary, which the validation split's tokens and targets are in.
            candidate = cut_model(prunable, model, most_important(prunable, importance, _without_vocabulary(shape)))
            trials.append(_Trial(shape, prunable.parameter_count(shape), self._distance(candidate, tokenizer, records)))
            del candidate  # Or it would still be on the device while the next one is made.
        trials.sort(key=lambda trial: trial.distance if math.isfinite(trial.distance) else math.inf)

        measure = "KL from the teacher" if self.targets else "cross-entropy"
        log.info(f"Shapes of {name} by their {measure}, before training. The student gets the first.")
        for trial in trials:
            log.info(f"{trial.distance:7.3f}  {describe(prunable, trial.shape)}: {trial.parameters:,} parameters")
        (folder / _SHAPE_FILE).write_text(json.dumps(_without_vocabulary(trials[0].shape)))

    def _distance(self, candidate: Any, tokenizer: Any, records: list[SequenceRecord]) -> float:
        """Returns the `_Trial.distance` of a model that has been cut."""
        device = local_device()
        name = self.recipe.student_start
        network = CausalModel.frozen(candidate.to(device), name, device)
        predictor = LmPredictor.of_student(network, name, tokenizer, self.recipe, ModelInfo())
        sums = predictor.predict_without_writing(records, Counter())
        total = sum(record_sums.get("kl" if self.targets else "nll", 0) for record_sums in sums)
        label_count = sum(record_sums["tokens"] for record_sums in sums)
        return total / label_count

    def load(self, assets: Assets) -> dict[str, int]:
        return json.loads((assets[self.name] / _SHAPE_FILE).read_bytes())


def max_parameters(recipe: LmRecipe, prunable: Prunable) -> int:
    """Returns the most parameters that `student.prune.size` allows."""
    size = recipe.student.prune.size
    assert size
    return int(size * prunable.parameter_count({}) if size <= 1 else size)


def shapes_of_size(recipe: LmRecipe, prunable: Prunable, vocab_size: int | None) -> list[dict[str, int]]:
    """Returns the shapes to compare, and refuses a size that none fits. `vocab_size` is a trimmed vocabulary's."""
    name = recipe.student_start
    fixed = fixed_shape(recipe.student.prune, prunable, name)
    if vocab_size:
        fixed[VOCABULARY] = vocab_size

    budget = max_parameters(recipe, prunable)
    axes = free_axes(prunable, fixed)
    shapes = candidate_shapes(prunable, budget, fixed, axes)
    if not shapes:
        cuts = f"its {', '.join(axes)}" if axes else "nothing"
        raise UserError(
            f"No shape of {name} has at most {budget:,} parameters, with {cuts} left to cut. Raise "
            "student.prune.size, or see what else student.prune can cut."
        )
    return shapes


def _load_in_place_of_teacher(name: str, vocab_size: int, device: torch.device) -> Any:
    """Loads the model that is cut, once the cache job has freed any teacher. Each call loads it anew."""
    dtype = inference_dtype(local_device())
    model = load_once(object(), lambda: load_causal_model(name, dtype=dtype))
    grow_vocabulary(model, vocab_size)
    return model.to(device)


def _without_vocabulary(shape: ModelShape) -> dict[str, int]:
    return {name: size for name, size in shape.items() if name != VOCABULARY}


def _records(
    column: TokensColumn | TargetsColumn, assets: Assets, arrays: Sequence[str] = ()
) -> Iterator[SequenceRecord]:
    return open_column(assets[column.name].parent).records(column.split, arrays)


def _evenly_spaced(
    column: TokensColumn | TargetsColumn, assets: Assets, count: int, arrays: Sequence[str] = ()
) -> list[SequenceRecord]:
    """Returns up to `count` records from all over a column's split, which may be sorted."""
    tokens = column.tokens if isinstance(column, TargetsColumn) else column
    step = max(1, Summary.of(assets[tokens.name]).records // count)
    return list(islice(_records(column, assets, arrays), 0, step * count, step))
