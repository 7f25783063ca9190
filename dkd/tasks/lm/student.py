"""The student: how it is made, batched, scored and exported."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from dkd import api
from dkd.tasks.lm import memory
from dkd.tasks.lm.checks import check_models, check_student
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.recipe import LmLoss, LmRecipe
from dkd.tasks.lm.rows import BatchSize, Rows, input_length, make_rows
from dkd.tasks.lm.start import merge_adapters, set_end_tokens, start_model
from dkd.tasks.lm.teacher import IDS, PROBS, LmTeacher, targets_of
from dkd.tasks.lm.token_column import Summary
from dkd.tasks.lm.tokens import Encoder, predicted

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
        name, folder = self.recipe.student_start, assets[self.teacher.tokens[self.teacher.train].name]
        tokenizer, summary = api.load_tokenizer(folder), Summary.of(folder)
        check_student(self.recipe, tokenizer, summary.words)
        model = start_model(self.recipe, is_new=bool(self.recipe.student.config))
        scored = Summary.of(assets[self.teacher.tokens[self.recipe.data.validation].name])
        set_end_tokens(model, tokenizer, summary.ends + scored.ends)
        return LmStudent(self.recipe, CausalModel(model, name, _CPU), tokenizer)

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
        model = api.place(api.load_model(AutoModelForCausalLM, folder, dtype=dtype), device)
        encoder = Encoder(api.load_tokenizer(folder), self.recipe.data)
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

    def __init__(self, recipe: LmRecipe, network: CausalModel, tokenizer: Any) -> None:
        super().__init__()
        self.recipe, self.network, self.tokenizer = recipe, network, tokenizer
        head = network.model.get_output_embeddings()
        tables = {id(one.weight) for one in self.modules() if isinstance(one, nn.Embedding)} | {id(head.weight)}
        body = [one for one in self.parameters() if one.ndim > 1 and id(one) not in tables]
        self._flops_a_token, self._flops_a_label = _flops(body), _flops([head.weight])

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        loss, (rows, teacher, rest) = self.recipe.loss, batch
        states = self.network.hidden_states(rows)
        return self.network.output(states, rows.labels, teacher, loss.ce, loss.kl, loss.temperature, rest)

    def flops(self, batch: Batch) -> int:
        return self._flops_a_token * batch.rows.token_count + self._flops_a_label * batch.rows.label_count

    def collator(self) -> api.Collator:
        """Rows that are not packed get no fixed shapes, which would multiply their padding."""
        if self.network.is_packed:
            return _PackingCollator(self.recipe, self._flops_a_token, self._flops_a_label)
        return _RowsCollator(self.recipe)

    def predictor(self) -> "LmPredictor":
        encoder = Encoder(self.tokenizer, self.recipe.data)
        return LmPredictor(self.network.eval(), encoder, self.recipe.train.validation_tokens)

    def export(self, folder: Path) -> None:
        merge_adapters(self.network.model)
        api.save_model(self.network.model, folder)
        self.tokenizer.save_pretrained(folder)
        Description().write(folder / "dkd.json")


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
        records = [record if "ids" in record else self.encoder(record, counts) for record in records]
        device, sums = self.network.output.weight.device, [Counter[str](tokens=0, nll=0) for _ in records]
        for number, logits in self.network.logits(records, device, self.batch_tokens):
            done = sums[number]["tokens"]
            sums[number].update(_sums(records[number], slice(done, done + len(logits)), logits.log_softmax(dim=1)))
        return [dict(own) for own in sums]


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
