"""The student: how it is made, batched, scored and exported."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dkd import api
from dkd.tasks.lm import memory
from dkd.tasks.lm.checks import check_models, check_student
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.loading import load_causal_model, stop_token_ids
from dkd.tasks.lm.network import CausalModel, decoder_of
from dkd.tasks.lm.recipe import LmLoss, LmRecipe
from dkd.tasks.lm.rows import BatchSize, Rows, input_length, make_rows
from dkd.tasks.lm.start import grow_vocabulary, merge_adapters, set_stop_tokens, start_model
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.teacher import IDS, PROBS, LmTeacher, targets_of
from dkd.tasks.lm.token_rows import TokenRows
from dkd.tasks.lm.tokens import Encoder, predicted

_log = logging.getLogger("dkd")
_CPU = torch.device("cpu")
_COST_OF_AN_EMPTY_PLACE = 0.001
"""Against a token's. A GPU's attention launches work for sequences × max_length places, and most of it ends at once."""
_USAGE = """```python
from transformers import pipeline

print(pipeline("text-generation", FOLDER)("What is 12 times 4?"))  # Or a list of messages, for a chat.
```"""


class Description(api.Export):
    task: str = "lm"


class Batch(NamedTuple):
    rows: Rows
    teacher: api.SparseTargets | None = None
    rest: torch.Tensor | None = None


@dataclass
class LmStudentSpec(api.StudentSpec):
    eval_batch_size = 16

    recipe: LmRecipe
    data: LmData
    teacher: LmTeacher

    def build(self, assets: api.Assets) -> "LmStudent":
        folder = assets[self.teacher.tokens[self.teacher.train].name]
        tokenizer = api.load_tokenizer(folder)
        summary = Summary.of(folder)
        check_student(self.recipe, tokenizer, summary.words)
        encoder = Encoder(tokenizer, self.recipe.data, summary.stop_token_ids)

        model = start_model(self.recipe, is_new=bool(self.recipe.student.config))
        grow_vocabulary(model, summary.words)
        network = CausalModel(model, self.recipe.student_start, _CPU)
        token_rows = self._token_rows(model, encoder)
        set_stop_tokens(model, encoder.stop_token_ids)
        return LmStudent(self.recipe, network, tokenizer, token_rows)

    def _token_rows(self, model: Any, encoder: Encoder) -> TokenRows | None:
        """A model whose own settings do not stop it at the template's end of a turn has not learned that template."""
        if not (self.recipe.student.lora.rank and encoder.template):
            return None
        if set(encoder.template.end_token_ids()[:1]) <= set(stop_token_ids(model.generation_config)):
            return None
        vocab_size = len(model.get_output_embeddings().weight)
        return TokenRows(model, [token for token in encoder.template.written_token_ids() if token < vocab_size])

    def sources(self) -> dict[str, api.Source]:
        name = self.recipe.student_start
        if self.recipe.student.config and Path(name).is_file():
            return {name: api.source_of_file(Path(name))}
        return {name: api.source_of_model(name, required=False, weights=not self.recipe.student.config)}

    def can_score_from(self, assets: api.Assets, export: Path) -> bool:
        """The cache has the teacher's targets, which the corpus lacks. Its tokens must be the export's."""
        cached = api.load_tokenizer(assets[self.teacher.tokens[self.teacher.train].name])
        exported = api.load_tokenizer(export)
        return (cached.get_vocab(), cached.chat_template) == (exported.get_vocab(), exported.chat_template)

    def parameter_count(self) -> api.ParameterCount:
        check_models(self.recipe)
        with torch.device("meta"):
            model = start_model(self.recipe, is_new=True)
        trained = model.num_parameters(only_trainable=True)
        return api.ParameterCount(trained, model.num_parameters() - trained)

    def activation_bytes(self, shares: int, dtype: torch.dtype, device: torch.device) -> int | None:
        if not self.data.has_files(self.data.splits.train):
            return None
        return memory.activation_bytes(self.recipe, self.data, shares, dtype, device)

    def load_export(self, folder: Path, device: torch.device) -> "LmPredictor":
        Description.of(folder)
        dtype = torch.float32 if device.type == "cpu" else "auto"  # A GPU runs it in the type that it was saved in.
        model = api.place(load_causal_model(folder, dtype=dtype), device)
        encoder = _encoder_of(model, api.load_tokenizer(folder), self.recipe)
        return LmPredictor(CausalModel(model, str(folder), device), encoder, self.recipe.train.validation_tokens)

    def batching(self) -> api.ByTokens:
        return api.ByTokens(self.recipe.train.batch_tokens)

    def weights(self) -> dict[str, float]:
        return {term: weight for term in ("ce", "kl") if (weight := getattr(self.recipe.loss, term))}

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        return dict.fromkeys(self.weights(), int(lengths[:, 1].sum()))

    def evaluation_fields(self, split: str) -> api.Fields:
        return {self.teacher.tokens[split].name: (), self.teacher.targets[split].name: (IDS, PROBS)}

    def models(self) -> list[api.Model]:
        return [] if self.recipe.student.config else [api.Model(self.recipe.student_start)]

    def card_info(self) -> api.CardInfo:
        recipe = self.recipe
        teacher = "teacher" if recipe.loss.kl or recipe.teacher.generate else "tokenizer"
        models = {
            teacher: recipe.teacher.model,
            "first weights": None if recipe.student.config else recipe.student_start,
        }
        return api.CardInfo("A causal language model", models, recipe.data.corpus, _USAGE)


class LmStudent(api.StudentModel):
    predicts_with_16_bit_weights = True

    def __init__(
        self, recipe: LmRecipe, network: CausalModel, tokenizer: Any, token_rows: TokenRows | None = None
    ) -> None:
        super().__init__()
        self.recipe, self.network, self.tokenizer = recipe, network, tokenizer
        self.token_rows = token_rows
        head = network.model.get_output_embeddings()
        tables = {id(one.weight) for one in self.modules() if isinstance(one, nn.Embedding)} | {id(head.weight)}
        body = [one for one in decoder_of(network.model).parameters() if one.ndim > 1 and id(one) not in tables]
        self._flops_a_token, self._flops_a_label = _flops(body), _flops([head.weight])

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        loss, (rows, teacher, rest) = self.recipe.loss, batch
        states = self.network.hidden_states(rows)
        added_logits = None
        if self.token_rows:
            added_logits = self.token_rows.of_output.token_ids, self.token_rows.of_output(states)
        return self.network.output(
            states,
            rows.labels,
            teacher,
            loss.ce,
            loss.kl,
            loss.temperature,
            rest,
            added_logits=added_logits,
            keeps_weights=True,
        )

    def match_checkpoint(self, names: Collection[str]) -> None:
        if self.token_rows and not any(name.startswith("token_rows.") for name in names):
            _log.warning(
                "dkd 0.2 began this run with the rows of the chat template's tokens frozen, so its student may never "
                "end a reply. It resumes as it was. A new run trains those rows."
            )
            self.token_rows.remove_hooks()
            self.token_rows = None

    def flops(self, batch: Batch) -> int:
        return self._flops_a_token * batch.rows.token_count + self._flops_a_label * batch.rows.label_count

    def collator(self) -> api.Collator:
        """Rows that are not packed get no fixed shapes, which would multiply their padding."""
        if self.network.is_packed:
            return _PackingCollator(self.recipe, self._flops_a_token, self._flops_a_label)
        return _RowsCollator(self.recipe)

    def predictor(self) -> "LmPredictor":
        encoder = _encoder_of(self.network.model, self.tokenizer, self.recipe)
        return LmPredictor(self.network.eval(), encoder, self.recipe.train.validation_tokens)

    def export(self, folder: Path) -> None:
        merge_adapters(self.network.model)
        if self.token_rows:
            self.token_rows.merge_into(self.network.model)
        api.save_model(self.network.model, folder)
        api.save_tokenizer(self.tokenizer, folder, original=self.recipe.teacher.model)
        Description().write(folder / "dkd.json")


def _encoder_of(model: Any, tokenizer: Any, recipe: LmRecipe) -> Encoder:
    token_ids = [token for token in stop_token_ids(model.generation_config) if token < len(tokenizer)]
    return Encoder(tokenizer, recipe.data, token_ids)


def _flops(matrices: Sequence[torch.Tensor]) -> int:
    """A frozen one has no gradient of its own to compute."""
    return sum((6 if one.requires_grad else 4) * one.numel() for one in matrices)


@dataclass(frozen=True)
class _RowsCollator(api.Collator):
    recipe: LmRecipe

    def __call__(self, samples: Sequence[api.Sample], shapes: api.Shapes | None = None) -> Batch:
        rows = make_rows([sample.record for sample in samples], is_packed=False)
        return _with_targets(rows, samples, self.recipe.loss)


@dataclass(frozen=True)
class _PackingCollator(api.PaddingCollator):
    """A shape is a `BatchSize`."""

    recipe: LmRecipe
    flops_a_token: int
    flops_a_label: int

    def __call__(self, samples: Sequence[api.Sample], shapes: api.Shapes | None = None) -> Batch:
        size = BatchSize(*shapes.holding(self.measure(samples))) if shapes else None
        rows = make_rows([sample.record for sample in samples], is_packed=True, size=size)
        return _with_targets(rows, samples, self.recipe.loss)

    def measure(self, samples: Sequence[api.Sample]) -> BatchSize:
        lengths = [input_length(sample.lengths[0]) for sample in samples]
        return BatchSize.of(lengths, labels=sum(sample.lengths[1] for sample in samples))

    def cost(self, shapes: np.ndarray) -> np.ndarray:
        sequences, max_length, tokens, labels = shapes.T.astype(float)
        tokens = tokens + _COST_OF_AN_EMPTY_PLACE * sequences * max_length
        return self.flops_a_token * tokens + self.flops_a_label * labels


def _with_targets(rows: Rows, samples: Sequence[api.Sample], loss: LmLoss) -> Batch:
    if not loss.kl:
        return Batch(rows)
    teacher, tail_mass = targets_of([sample.arrays for sample in samples], loss.tail, loss.temperature)
    teacher = api.SparseTargets._make(_padded(field, len(rows.labels)) for field in teacher)
    return Batch(rows, teacher, None if tail_mass is None else _padded(tail_mass, len(rows.labels)))


def _padded(by_label: torch.Tensor, labels: int) -> torch.Tensor:
    """Adds rows of zeros, up to so many labels."""
    padding = by_label.new_zeros(labels - len(by_label), *by_label.shape[1:])
    return torch.cat([by_label, padding])


@dataclass(frozen=True)
class LmPredictor:
    network: CausalModel
    encoder: Encoder
    batch_tokens: int

    @torch.inference_mode()
    def predict(self, records: Sequence[api.Record], counts: Counter[str]) -> list[dict[str, float]]:
        """Sums over each record's predicted tokens. One that comes from the corpus has no teacher to compare with."""
        sequences = []
        owners = []
        for index, record in enumerate(records):
            own_sequences = [record] if "ids" in record else self.encoder.sequences(record, counts)
            sequences += own_sequences
            owners += [index] * len(own_sequences)

        sums = [Counter[str](tokens=0, nll=0) for _ in records]
        tokens_done = [0] * len(sequences)
        for index, logits in self.network.logits(sequences, self.network.output.weight.device, self.batch_tokens):
            block = slice(tokens_done[index], tokens_done[index] + len(logits))
            sums[owners[index]].update(_sums(sequences[index], block, logits.log_softmax(dim=1)))
            tokens_done[index] = block.stop
        return [dict(record_sums) for record_sums in sums]


def _sums(record: api.Record, block: slice, log_q: torch.Tensor) -> dict[str, float]:
    """Over this `block` of the record's predicted tokens."""
    labels = torch.tensor(record["ids"])[predicted(record)[block], None].to(log_q.device)
    sums = {"tokens": len(log_q), "nll": -log_q.gather(1, labels).sum().item()}
    if IDS in record:
        targets, _ = targets_of([{name: record[name][block] for name in (IDS, PROBS)}])
        ids, probs, entropy = (one.to(log_q.device) for one in targets)
        is_sparse = ids.shape[1] > 0
        at_ids = log_q.gather(1, ids) if is_sparse else log_q[:, : probs.shape[1]]
        likeliest = ids[:, 0] if is_sparse else probs.argmax(dim=1)
        sums["kl"] = (-(probs * at_ids).sum() - entropy.sum()).item()
        sums["agreed"] = (log_q.argmax(dim=1) == likeliest).sum().item()
    return sums
