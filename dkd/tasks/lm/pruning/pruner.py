"""Lists the columns that a recipe's pruning needs, and cuts the student with what they hold."""

from collections.abc import Mapping
from typing import Any

import torch

from dkd.api import (
    Assets,
    Column,
    Model,
    Prunable,
    TrimmedVocabulary,
    cut_model,
    load_config,
    load_tokenizer,
    most_important,
)
from dkd.tasks.lm.checks import is_on_this_machine
from dkd.tasks.lm.pruning.columns import ImportanceColumn, ShapeColumn, VocabularyColumn, max_parameters, shapes_of_size
from dkd.tasks.lm.pruning.families import VOCABULARY, fixed_shape, prunable_of
from dkd.tasks.lm.pruning.scored_tokens import TrimmedTokensColumn
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.start import grow_vocabulary
from dkd.tasks.lm.target_column import TargetsColumn
from dkd.tasks.lm.token_column import TokensColumn

_FEWEST_TOKENS = 256
"""A trimmed vocabulary has at least a token for each byte."""


class Pruner:
    """Does what `student.prune.*` asks, which may be nothing. `tokens` and `targets` are the cache's, by split."""

    def __init__(
        self, recipe: LmRecipe, tokens: Mapping[str, TokensColumn], targets: Mapping[str, TargetsColumn]
    ) -> None:
        self.recipe = recipe
        self.keys = recipe.student.prune
        splits = next(iter(tokens.values())).data.splits
        training_tokens = tokens[splits.train]

        self.vocabulary = VocabularyColumn(training_tokens) if self.keys.vocabulary else None
        self.importance = ImportanceColumn(recipe, training_tokens) if self.keys.needs_importance else None
        self.shape = None
        if self.importance and self.keys.size:
            validation = splits.validation
            self.shape = ShapeColumn(
                recipe, self.importance, self.vocabulary, tokens[validation], targets.get(validation)
            )

        self.scored_tokens: dict[str, TrimmedTokensColumn] = {}
        if self.vocabulary:
            for split in splits.evaluated:
                self.scored_tokens[split] = TrimmedTokensColumn(recipe, tokens[split], self.vocabulary)

    def columns(self) -> list[Column]:
        """Returns the columns, which come after those of the tokens and the targets."""
        columns = [self.vocabulary, *self.scored_tokens.values(), self.importance, self.shape]
        return [column for column in columns if column]

    def models(self) -> list[Model]:
        return [Model(self.recipe.student_start)] if self.importance else []

    def check(self) -> None:
        """Refuses a family, an axis or a size that cannot be had, from the model's configuration alone."""
        name = self.recipe.student_start
        if not self.keys.is_on or not is_on_this_machine(name):
            return
        if self.keys.vocabulary:
            TrimmedVocabulary.check(load_tokenizer(self.recipe.teacher.model), self.recipe.teacher.model)

        prunable = prunable_of(load_config(name))
        fixed_shape(self.keys, prunable, name)
        if self.keys.size:
            self._shapes_before_cache(prunable)

    def _shapes_before_cache(self, prunable: Prunable) -> list[dict[str, int]]:
        """Returns the shapes of the recipe's size, taking a trimmed vocabulary to be as small as it can be."""
        return shapes_of_size(self.recipe, prunable, _FEWEST_TOKENS if self.keys.vocabulary else None)

    def cut(self, model: Any, assets: Assets) -> Any:
        """Returns the student that is cut from `model`, or else `model` itself."""
        if not self.keys.is_on:
            return model
        vocabulary = self.load_vocabulary(assets)
        if vocabulary:
            grow_vocabulary(model, len(vocabulary.new_ids))
        prunable = prunable_of(model.config)

        selection = {}
        if self.importance:
            fixed = fixed_shape(self.keys, prunable, self.recipe.student_start)
            shape = self.shape.load(assets) if self.shape else fixed
            selection = most_important(prunable, self.importance.load(assets), shape)
        if not vocabulary:
            return cut_model(prunable, model, selection)

        student = cut_model(prunable, model, selection | {VOCABULARY: torch.from_numpy(vocabulary.kept_ids)})
        text_config = student.config.get_text_config()
        text_config.pad_token_id = model.config.get_text_config().pad_token_id
        own_text_configs = [] if text_config is student.config else [text_config]
        for settings in (student.config, *own_text_configs, student.generation_config):
            vocabulary.renumber_settings(settings)
        student.get_input_embeddings().padding_idx = text_config.pad_token_id
        return student

    def stand_in(self, skeleton: Any) -> Any:
        """Cuts a model on the meta device to about the student's size, before there is a cache to choose its parts."""
        if not self.importance:
            return skeleton
        prunable = prunable_of(skeleton.config)
        shape = fixed_shape(self.keys, prunable, self.recipe.student_start)
        if self.keys.size and max_parameters(self.recipe, prunable) < prunable.parameter_count(shape):
            shape, *_ = self._shapes_before_cache(prunable)

        selection: dict[str, torch.Tensor] = {}
        for axis in prunable.axes:
            units = torch.arange(shape.get(axis.name, axis.size), device="cpu")
            selection |= dict.fromkeys(prunable.sites(axis).values(), units)
        if "layers" in shape:
            selection["layers"] = torch.arange(shape["layers"], device="cpu")
        return cut_model(prunable, skeleton, selection)

    def load_vocabulary(self, assets: Assets) -> TrimmedVocabulary | None:
        return TrimmedVocabulary.read(assets[self.vocabulary.name]) if self.vocabulary else None
