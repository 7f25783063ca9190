"""The student: how it is made, batched, scored and exported."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM, GenerationConfig

from dkd import api
from dkd.tasks.lm.checks import check_models, check_student
from dkd.tasks.lm.network import CausalModel, Rows, decoder_of, pack
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.teacher import IDS, PROBS, LmTeacher, targets_of
from dkd.tasks.lm.token_column import Summary, end_tokens
from dkd.tasks.lm.tokens import Encoder, predicted

_CPU = torch.device("cpu")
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
    teacher: LmTeacher

    def build(self, assets: api.Assets) -> "LmStudent":
        name, folder = self.recipe.student_start, assets[self.teacher.tokens[self.teacher.train].name]
        tokenizer, summary = api.load_tokenizer(folder), Summary.of(folder)
        check_student(self.recipe, tokenizer, summary.words)
        if self.recipe.student.config:
            model = AutoModelForCausalLM.from_config(api.load_config(name), dtype=torch.float32)
            model.generation_config = GenerationConfig(pad_token_id=tokenizer.pad_token_id)
        else:
            model = api.load_model(AutoModelForCausalLM, name)
        # A base model learns here to end its replies with another token than its own.
        scored = Summary.of(assets[self.teacher.tokens[self.recipe.data.validation].name])
        model.generation_config.eos_token_id = end_tokens(model, tokenizer, summary.ends + scored.ends) or None
        try:
            model.generation_config.validate(strict=True)
        except ValueError:  # transformers loads settings that contradict each other, and refuses to save them.
            model.generation_config = GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
        return LmStudent(self.recipe, CausalModel(self._adapted(model), name, _CPU), tokenizer)

    def _adapted(self, model: Any) -> Any:
        layers, lora = self.recipe.student.layers, self.recipe.student.lora
        if layers:
            _keep_layers(model, layers)
        if lora.rank:
            import peft  # Slow to import.

            config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=lora.modules or "all-linear")
            try:
                peft.inject_adapter_in_model(config, model)
            except ValueError as error:
                raise api.UserError(f"student.lora.modules does not fit {self.recipe.student_start}: {error}") from None
            adapted = _adapted_layers(model)
            if unused := [end for end in lora.modules if not any(name.endswith(end) for name in adapted)]:
                raise api.UserError(f"student.lora.modules has {unused[0]}, and the student has no such layer.")
            if any(hasattr(one, "base_layer") for one in (model.get_input_embeddings(), model.get_output_embeddings())):
                raise api.UserError("Embeddings and the output layer take no adapter. Change student.lora.modules.")
        return model

    def parameter_count(self) -> api.ParameterCount:
        check_models(self.recipe)
        with torch.device("meta"):
            parameters = list(
                self._adapted(AutoModelForCausalLM.from_config(api.load_config(self.recipe.student_start))).parameters()
            )
        return api.ParameterCount(
            *(sum(p.numel() for p in parameters if p.requires_grad == on) for on in (True, False))
        )

    def load_export(self, folder: Path, device: torch.device) -> "LmPredictor":
        Description.of(folder)
        tokenizer, model = api.load_tokenizer(folder), api.place(api.load_model(AutoModelForCausalLM, folder), device)
        return LmPredictor(CausalModel(model, str(folder), device), Encoder(tokenizer, self.recipe.data))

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
            "first weights": None if recipe.student.config else self.recipe.student_start,
        }
        return api.CardInfo("A causal language model", models, recipe.data.corpus, _USAGE)


def _keep_layers(model: Any, kept: list[int]) -> None:
    config = model.config.get_text_config()
    depth = config.num_hidden_layers
    stack = next(one for one in decoder_of(model).modules() if isinstance(one, nn.ModuleList) and len(one) == depth)
    layers = [stack[number] for number in kept]
    del stack[:]
    stack.extend(layers)
    for number, layer in enumerate(layers):
        for part in layer.modules():
            if hasattr(part, "layer_idx"):
                vars(part)["layer_idx"] = number
    for key, value in list(vars(config).items()):  # Such as which layers have a sliding window.
        if isinstance(value, list) and len(value) == depth and "layer" in key:
            setattr(config, key, [value[number] for number in kept])
    config.num_hidden_layers = len(kept)
    with torch.device("meta"):
        reloaded = AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    ours, stock = ({name: value.shape for name, value in one.named_parameters()} for one in (model, reloaded))
    if ours != stock:
        raise api.UserError(
            "In this model a layer's kind follows from its number. Choose student.layers that keep that order."
        )


def _adapted_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "base_layer")}


class LmStudent(api.StudentModel):
    def __init__(self, recipe: LmRecipe, network: CausalModel, tokenizer: Any) -> None:
        super().__init__()
        self.recipe, self.network, self.tokenizer = recipe, network, tokenizer
        head = network.model.get_output_embeddings()
        tables = {id(one.weight) for one in self.modules() if isinstance(one, nn.Embedding)} | {id(head.weight)}
        body = [one for one in self.parameters() if one.ndim > 1 and id(one) not in tables]
        self._flops = [
            sum((6 if one.requires_grad else 4) * one.numel() for one in each) for each in (body, [head.weight])
        ]

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        loss, states = self.recipe.loss, self.network.states(batch.rows)
        return self.network.output(
            states, batch.rows.labels, batch.teacher, loss.ce, loss.kl, loss.temperature, batch.rest
        )

    def flops(self, batch: Batch) -> int:
        return self._flops[0] * batch.rows.ids.numel() + self._flops[1] * len(batch.rows.at)

    def collator(self) -> api.Collator:
        return _Collator(self.recipe, self.network.shares_rows)

    def predictor(self) -> "LmPredictor":
        return LmPredictor(self.network.eval(), Encoder(self.tokenizer, self.recipe.data))

    def export(self, folder: Path) -> None:
        model = self.network.model
        while adapted := _adapted_layers(model):  # One may wrap another.
            name, layer = next(iter(adapted.items()))
            layer.merge()
            model.set_submodule(name, layer.base_layer)
        vars(model).pop("peft_config", None)
        api.save_model(model, folder)
        self.tokenizer.save_pretrained(folder)
        Description().write(folder / "dkd.json")


@dataclass(frozen=True)
class _Collator(api.Collator):
    recipe: LmRecipe
    shares_rows: bool

    def __call__(self, samples: Sequence[api.Sample], shapes: object = None) -> Batch:
        loss, rows = self.recipe.loss, pack([sample.record for sample in samples], shares_rows=self.shares_rows)
        taught = targets_of([sample.arrays for sample in samples], loss.tail, loss.temperature) if loss.kl else ()
        return Batch(rows, *taught)


@dataclass(frozen=True)
class LmPredictor:
    network: CausalModel
    encoder: Encoder

    @torch.inference_mode()
    def predict(self, records: Sequence[api.Record], counts: Counter[str]) -> list[dict[str, float]]:
        """Sums over each record's predicted tokens. One that comes from the corpus has no teacher to compare with."""
        records = [record if "ids" in record else self.encoder(record, counts) for record in records]
        device, sums = self.network.output.weight.device, [Counter[str](tokens=0, nll=0) for _ in records]
        for number, logits in self.network.logits(records, device):
            record, own, log_q = records[number], sums[number], logits.log_softmax(dim=1)
            block = slice(own["tokens"], own["tokens"] + len(logits))
            labels = torch.tensor(record["ids"])[predicted(record)[block], None].to(device)
            found = {"tokens": len(logits), "nll": -log_q.gather(1, labels).sum().item()}
            if IDS in record:
                ids, probs, entropy = (
                    one.to(device) for one in targets_of([{k: record[k][block] for k in (IDS, PROBS)}])[0]
                )
                at_ids = log_q.gather(1, ids) if ids.shape[1] else log_q[:, : probs.shape[1]]
                found["kl"] = (-(probs * at_ids).sum() - entropy.sum()).item()
                found["agreed"] = (
                    (log_q.argmax(dim=1) == (ids[:, 0] if ids.shape[1] else probs.argmax(dim=1))).sum().item()
                )
            own.update(found)
        return [dict(own) for own in sums]
