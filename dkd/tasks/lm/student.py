"""Describes the student to the engine: how it is built, batched, weighted and loaded again."""

from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dkd.api import (
    Assets,
    ByTokens,
    CardInfo,
    Export,
    Fields,
    Model,
    ModelInfo,
    ParameterCount,
    Predictor,
    Source,
    StudentSpec,
    load_tokenizer,
    resolve_model,
    source_of_file,
    source_of_model,
)
from dkd.tasks.lm import memory
from dkd.tasks.lm.checks import check_can_read, check_models, check_student
from dkd.tasks.lm.corpora import repeats_by_sample
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.loading import Description, load_for_inference, stop_token_ids
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.predictor import LmPredictor
from dkd.tasks.lm.quantized import QuantizedLmStudent, check_quantizable
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.sampler import ReplySampler
from dkd.tasks.lm.start import grow_vocabulary, set_stop_tokens, start_model
from dkd.tasks.lm.student_model import LmStudent
from dkd.tasks.lm.student_template import load_student_encoder
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.target_format import TARGET_STORE
from dkd.tasks.lm.teacher import LmTeacher
from dkd.tasks.lm.token_rows import TokenRows
from dkd.tasks.lm.tokens import Encoder

_USAGE = """`dkd generate FOLDER` answers a file, a pipe or a terminal. Without dkd:

```python
from transformers import pipeline

print(pipeline("text-generation", FOLDER)("What is 12 times 4?"))  # Or a list of messages, for a chat.
```"""


@dataclass
class LmStudentSpec(StudentSpec):
    """Tells the engine how to build, batch, weight and load a causal language model."""

    recipe: LmRecipe
    data: LmData
    teacher: LmTeacher

    def __post_init__(self) -> None:
        self.eval_batch_size = self.recipe.score.batch_size
        self.pruner = self.teacher.pruner
        self._training_tokens = self.teacher.tokens[self.teacher.train_split]
        self._tokenizer_column = self.pruner.vocabulary or self._training_tokens
        """The column whose assets hold the student's tokenizer and its summary."""
        self.sampler = ReplySampler(self.recipe, self.data, self._tokenizer_column.name)

    def build(self, assets: Assets) -> LmStudent:
        folder = assets[self._training_tokens.name]
        tokenizer = load_tokenizer(folder)
        check_student(self.recipe, tokenizer, Summary.of(folder).words)  # `words` is the size of the vocabulary.

        vocabulary = self.pruner.load_vocabulary(assets)
        tokenizer = vocabulary.tokenizer if vocabulary else tokenizer
        summary = Summary.of(assets[self._tokenizer_column.name])
        encoder = Encoder(tokenizer, self.recipe.data, summary.stop_token_ids)

        prune = partial(self.pruner.cut, assets=assets)
        model = start_model(self.recipe, has_random_weights=bool(self.recipe.student.config), prune=prune)
        grow_vocabulary(model, summary.words)
        if self.recipe.student.quantize:
            check_quantizable(model, encoder, self.recipe.student_start)
        network = CausalModel(model, self.recipe.student_start, torch.device("cpu"))
        token_rows = self._token_rows(model, encoder)
        set_stop_tokens(model, encoder.stop_token_ids)
        validation = Summary.of(assets[self.teacher.tokens[self.data.splits.validation].name])
        mean_reply_tokens = validation.predicted // validation.records
        new_ids = torch.from_numpy(vocabulary.new_ids) if vocabulary else None
        student_class = QuantizedLmStudent if self.recipe.student.quantize else LmStudent
        return student_class(self.recipe, network, tokenizer, token_rows, mean_reply_tokens, new_ids)

    def row_labels(self, assets: Assets) -> list[str]:
        tokenizer = load_tokenizer(assets[self._tokenizer_column.name])
        return tokenizer.convert_ids_to_tokens(range(len(tokenizer)))

    def labelled_parameters(self, student: LmStudent) -> list[torch.Tensor]:
        """Returns the rows of a trimmed vocabulary, which depends on the corpus."""
        if not self.pruner.vocabulary:
            return []
        model = student.network.model
        return [*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()]

    def _token_rows(self, model: Any, encoder: Encoder) -> TokenRows | None:
        """Returns trainable rows for the chat template's tokens, if a LoRA student has yet to learn the template.

        A model has not learned the template if its generation settings lack the token that ends a turn.
        """
        if not (self.recipe.student.lora.rank and encoder.template):
            return None
        end_of_turn_ids = set(encoder.template.end_token_ids()[:1])  # The end of a text reply, and not of a tool call.
        if end_of_turn_ids <= set(stop_token_ids(model.generation_config)):
            return None

        vocab_size = len(model.get_output_embeddings().weight)
        token_ids = [token_id for token_id in encoder.template.written_token_ids() if token_id < vocab_size]
        return TokenRows(model, token_ids)

    def sources(self) -> dict[str, Source]:
        name = self.recipe.student_start
        is_from_config = bool(self.recipe.student.config)
        if is_from_config and Path(name).is_file():
            return {name: source_of_file(Path(name))}
        return {name: source_of_model(name, required=False, weights=not is_from_config)}

    def can_score_from(self, assets: Assets, export: Path) -> bool:
        """Returns whether the cache has the export's vocabulary and chat template.

        If so, the export is scored from the cache, which unlike the corpus has the teacher's targets.
        """
        cache_tokenizer = load_tokenizer(assets[self._tokenizer_column.name])
        export_tokenizer = load_tokenizer(export)
        has_same_vocabulary = cache_tokenizer.get_vocab() == export_tokenizer.get_vocab()
        return has_same_vocabulary and cache_tokenizer.chat_template == export_tokenizer.chat_template

    def parameter_count(self) -> ParameterCount:
        check_models(self.recipe)
        self.pruner.check()
        with torch.device("meta"):
            model = start_model(self.recipe, has_random_weights=True, prune=self.pruner.stand_in)
        if self.recipe.student.quantize:
            check_quantizable(model, load_student_encoder(self.recipe), self.recipe.student_start)
        trained_count = model.num_parameters(only_trainable=True)
        return ParameterCount(trained=trained_count, frozen=model.num_parameters() - trained_count)

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int | None:
        is_shape_known = not self.recipe.student.prune.is_on
        if not is_shape_known or not self.data.has_files(self.data.splits.train):
            return None
        return memory.activation_bytes(self.recipe, self.data, shares, dtype, device)

    def load_export(self, folder: Path, device: torch.device) -> LmPredictor:
        Description.of(folder)  # This refuses another task's export.
        predictor = self._load_predictor(str(folder), load_tokenizer(folder), device)
        if not self.pruner.vocabulary:
            return predictor
        return replace(predictor, load_teacher_encoder=cache(partial(load_student_encoder, self.recipe)))

    def load_any(self, name: str, device: torch.device) -> Predictor:
        """Loads any causal model. One with another tokenizer than the teacher's is scored from the corpus."""
        if name.endswith(".gguf"):
            from dkd.tasks.lm.llama_cpp.predictor import GgufPredictor

            return GgufPredictor.load(Path(name), self.recipe, device)

        name = resolve_model(name)
        if Export.exists_in(Path(name)):
            Description.of(Path(name))  # This refuses another task's export.
        tokenizer = load_tokenizer(name)
        check_can_read(name, tokenizer, self.recipe.data.max_tokens)
        return self._load_predictor(name, tokenizer, device)

    def _load_predictor(self, name: str, tokenizer: Any, device: torch.device) -> LmPredictor:
        model = load_for_inference(name, device)
        network = CausalModel.frozen(model, name, device)
        return LmPredictor.of_student(network, name, tokenizer, self.recipe, ModelInfo.of(model, name))

    def batching(self) -> ByTokens:
        return ByTokens(self.recipe.train.batch_tokens)

    def repeats(self, assets: Assets) -> np.ndarray | None:
        repeats = repeats_by_sample(assets[self._training_tokens.name], self.recipe.data)
        if not self.teacher.student_replies:
            return repeats
        is_chosen = self.teacher.student_replies.chosen_rows(assets)
        return is_chosen.astype(np.float32) * (1 if repeats is None else repeats)

    def training_fields(self, stored: Fields) -> Fields:
        """In a round, returns only the student's replies and their targets."""
        round_fields = {column.name: stored[column.name] for column in self.teacher.round_columns}
        return round_fields or stored

    def weights(self) -> dict[str, float]:
        weights = {"ce": self.recipe.loss.ce, "kl": self.recipe.loss.kl}
        return {term: weight for term, weight in weights.items() if weight}

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """Makes each term a mean over the labels, whose number is a sample's second length."""
        label_count = int(lengths[:, 1].sum())
        return dict.fromkeys(self.weights(), label_count)

    def evaluation_fields(self, split: str) -> Fields:
        if self.pruner.vocabulary:
            return {self.pruner.scored_tokens[split].name: ()}
        return self._untrimmed_fields(split)

    def _untrimmed_fields(self, split: str) -> Fields:
        return {self.teacher.tokens[split].name: (), self.teacher.targets[split].name: TARGET_STORE.array_names}

    def models(self) -> list[Model]:
        return [] if self.recipe.student.config else [Model(self.recipe.student_start)]

    def pretrained_name(self) -> str | None:
        return None if self.recipe.student.config else self.recipe.student_start

    def card_info(self) -> CardInfo:
        recipe = self.recipe
        teacher_role = "teacher" if recipe.has_teacher else "tokenizer"
        models = {
            teacher_role: recipe.teacher.model,
            "first weights": self.pretrained_name(),
        }
        return CardInfo("A causal language model", models, recipe.data.corpus, _USAGE)
