"""Defines the student: how it is built, what its loss terms are, and how it is exported."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dkd.api import (
    Assets,
    ByTokens,
    CardInfo,
    Collator,
    Export,
    Fields,
    Model,
    ModelInfo,
    ParameterCount,
    Predictor,
    Source,
    StudentModel,
    StudentSpec,
    load_tokenizer,
    resolve_model,
    save_model,
    save_tokenizer,
    source_of_file,
    source_of_model,
)
from dkd.tasks.lm import memory
from dkd.tasks.lm.batch import Batch, PackingCollator, UnpackedCollator
from dkd.tasks.lm.checks import check_can_read, check_models, check_student
from dkd.tasks.lm.corpora import repeats_by_sample
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.loading import Description, load_for_inference, stop_token_ids
from dkd.tasks.lm.network import CausalModel, decoder_of
from dkd.tasks.lm.predictor import LmPredictor
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.sampler import ReplySampler
from dkd.tasks.lm.start import grow_vocabulary, merge_adapters, set_stop_tokens, start_model
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.target_format import TARGET_STORE
from dkd.tasks.lm.teacher import LmTeacher
from dkd.tasks.lm.token_rows import TokenRows
from dkd.tasks.lm.tokens import Encoder

_log = logging.getLogger("dkd")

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
        self.sampler = ReplySampler(self.recipe, self.data, self.teacher.tokens[self.teacher.train_split].name)

    def build(self, assets: Assets) -> "LmStudent":
        folder = self._tokenizer_folder(assets)
        tokenizer = load_tokenizer(folder)
        summary = Summary.of(folder)
        check_student(self.recipe, tokenizer, summary.words)  # `words` is the size of the vocabulary.
        encoder = Encoder(tokenizer, self.recipe.data, summary.stop_token_ids)

        model = start_model(self.recipe, has_random_weights=bool(self.recipe.student.config))
        grow_vocabulary(model, summary.words)
        network = CausalModel(model, self.recipe.student_start, torch.device("cpu"))
        token_rows = self._token_rows(model, encoder)
        set_stop_tokens(model, encoder.stop_token_ids)
        validation = Summary.of(assets[self.teacher.tokens[self.data.splits.validation].name])
        return LmStudent(self.recipe, network, tokenizer, token_rows, validation.predicted // validation.records)

    def _tokenizer_folder(self, assets: Assets) -> Path:
        """Returns the assets of the training split's tokens, which hold the tokenizer and the summary."""
        return assets[self.teacher.tokens[self.teacher.train_split].name]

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
        cache_tokenizer = load_tokenizer(self._tokenizer_folder(assets))
        export_tokenizer = load_tokenizer(export)
        has_same_vocabulary = cache_tokenizer.get_vocab() == export_tokenizer.get_vocab()
        return has_same_vocabulary and cache_tokenizer.chat_template == export_tokenizer.chat_template

    def parameter_count(self) -> ParameterCount:
        check_models(self.recipe)
        with torch.device("meta"):
            model = start_model(self.recipe, has_random_weights=True)
        trained_count = model.num_parameters(only_trainable=True)
        return ParameterCount(trained=trained_count, frozen=model.num_parameters() - trained_count)

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int | None:
        if not self.data.has_files(self.data.splits.train):
            return None
        return memory.activation_bytes(self.recipe, self.data, shares, dtype, device)

    def load_export(self, folder: Path, device: torch.device) -> LmPredictor:
        Description.of(folder)  # This refuses another task's export.
        return self._load_predictor(str(folder), load_tokenizer(folder), device)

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
        return repeats_by_sample(self._tokenizer_folder(assets), self.recipe.data)

    def weights(self) -> dict[str, float]:
        weights = {"ce": self.recipe.loss.ce, "kl": self.recipe.loss.kl}
        return {term: weight for term, weight in weights.items() if weight}

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        """Makes each term a mean over the labels, whose number is a sample's second length."""
        label_count = int(lengths[:, 1].sum())
        return dict.fromkeys(self.weights(), label_count)

    def evaluation_fields(self, split: str) -> Fields:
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


class LmStudent(StudentModel):
    """Trains a causal model on the labels, with cross-entropy, and on the teacher's targets, with KL divergence."""

    predicts_with_16_bit_weights = True

    def __init__(
        self,
        recipe: LmRecipe,
        network: CausalModel,
        tokenizer: Any,
        token_rows: TokenRows | None = None,
        mean_reply_tokens: int = 0,
    ) -> None:
        """`mean_reply_tokens` is the length of the validation set's own replies, which sets the cost of writing one."""
        super().__init__()
        self.recipe = recipe
        self.network = network
        self.tokenizer = tokenizer
        self.token_rows = token_rows
        self.mean_reply_tokens = mean_reply_tokens
        self._flops_per_token = _training_flops(self._layer_matrices())
        self._flops_per_label = _training_flops([network.model.get_output_embeddings().weight])

    def _layer_matrices(self) -> list[nn.Parameter]:
        """Returns the matrices that every token is multiplied by: all but the embeddings and the output layer."""
        model = self.network.model
        excluded_ids = {id(module.weight) for module in self.modules() if isinstance(module, nn.Embedding)}
        excluded_ids.add(id(model.get_output_embeddings().weight))
        matrices = [parameter for parameter in decoder_of(model).parameters() if parameter.ndim > 1]
        return [matrix for matrix in matrices if id(matrix) not in excluded_ids]

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        hidden_states = self.network.hidden_states(batch.rows)  # [labels, width]

        # The fused output layer reads the weight directly, so the hook that adds the trainable changes never runs.
        added_logits = None
        if self.token_rows:
            output_rows = self.token_rows.of_output
            added_logits = (output_rows.token_ids, output_rows(hidden_states))

        loss = self.recipe.loss
        return self.network.output(
            hidden_states,
            batch.rows.labels,
            batch.teacher,
            ce=loss.ce,
            kl=loss.kl,
            temperature=loss.temperature,
            rest=batch.tail_mass,
            added_logits=added_logits,
            keeps_weights=True,
        )

    def match_checkpoint(self, names: Collection[str]) -> None:
        """Drops the trainable token rows if the checkpoint, whose tensors have these `names`, has none."""
        if self.token_rows and not any(name.startswith("token_rows.") for name in names):
            _log.warning(
                "dkd 0.2 began this run with the rows of the chat template's tokens frozen, so its student may never "
                "end a reply. It resumes as it was. A new run trains those rows."
            )
            self.token_rows.remove_hooks()
            self.token_rows = None

    def flops(self, batch: Batch) -> int:
        return self._flops_per_token * batch.rows.token_count + self._flops_per_label * batch.rows.label_count

    def collator(self) -> Collator:
        if self.network.is_packed:
            return PackingCollator(self.recipe.loss, self._flops_per_token, self._flops_per_label)
        return UnpackedCollator(self.recipe.loss)

    def predictor(self) -> LmPredictor:
        info = ModelInfo.of(self.network.model)
        predictor = LmPredictor.of_student(self.network.eval(), "the student", self.tokenizer, self.recipe, info)
        return replace(predictor, mean_reply_tokens=self.mean_reply_tokens)

    def export(self, folder: Path) -> None:
        merge_adapters(self.network.model)
        if self.token_rows:
            self.token_rows.merge_into(self.network.model)
        save_model(self.network.model, folder)
        save_tokenizer(self.tokenizer, folder, original=self.recipe.teacher.model)
        Description(as_chat=self.recipe.data.as_chat).save(folder)


def _training_flops(matrices: Sequence[torch.Tensor]) -> int:
    """Counts the FLOPs of one token's forward and backward pass. A frozen matrix needs no gradient of its own."""
    flops = 0
    for matrix in matrices:
        products = 3 if matrix.requires_grad else 2  # The output, the input's gradient and the matrix's gradient.
        flops += products * 2 * matrix.numel()  # A product multiplies and adds once for each element.
    return flops
