"""Distils a text classifier from its logits, and from its first token's last hidden state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModelForSequenceClassification as Classifier

from dkd import api

LONGEST = 128
tokenizer = cache(api.load_tokenizer)


class Data(api.Data):
    labels: list[str]
    """The classes as the files name them, in the teacher's order."""


class Loss(api.Section):
    labels: api.Weight = 1
    logits: api.Weight = 1
    hidden: api.Weight = 1


class Recipe(api.Recipe):
    data: Data
    loss: Loss = Loss()


def encode(model: str | None, records: Sequence[api.Record], **more: Any) -> Any:
    texts = [record["text"] for record in records]
    return tokenizer(model)(texts, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt", **more)


class Classify(api.Method[Recipe]):
    recipe_type = Recipe
    metric = "accuracy"
    usage = '```python\ntransformers.pipeline("text-classification", FOLDER)("A fine film.")\n```'

    def record(self, row: Mapping[str, Any]) -> api.Record:
        if (label := str(row["label"]).strip()) not in self.recipe.data.labels:
            raise ValueError(f"the label {label!r} is not in data.labels. Add it there, or mend the row.")
        return {"text": str(row["text"]), "label": label}

    def teacher(self) -> torch.nn.Module:
        model = api.load_model(Classifier, self.recipe.teacher.model)
        if model.config.num_labels != len(self.recipe.data.labels):
            raise api.UserError(f"The teacher has {model.config.num_labels} classes. List as many in data.labels.")
        return model

    def teach(self, teacher: Any, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Tensors]:
        inputs = encode(self.recipe.teacher.model, records).to(teacher.device)
        counts[f"texts cut at {LONGEST} tokens"] += sum(bool(one.overflowing) for one in inputs.encodings)
        out = teacher(**inputs, output_hidden_states=True)
        return [{"logits": one, "hidden": two[0]} for one, two in zip(out.logits, out.hidden_states[-1], strict=True)]

    def student(self, widths: Mapping[str, int]) -> torch.nn.Module:
        if (name := self.recipe.student.model) is None:
            raise api.UserError("student.model is not set. Give the model that the student starts from.")
        names = dict(enumerate(self.recipe.data.labels))
        model = api.load_model(Classifier, name, new="classifier|pooler", id2label=names)
        model.widen = torch.nn.Linear(model.config.hidden_size, widths["hidden"])
        return model

    def collate(self, records: Sequence[api.Record]) -> api.Tensors:
        gold = torch.tensor([self.recipe.data.labels.index(record["label"]) for record in records])
        multiple = 32 if self.recipe.train.compile else None  # The compiler wants few shapes.
        return {**encode(self.recipe.student.model, records, pad_to_multiple_of=multiple), "labels": gold}

    def losses(self, student: Any, batch: api.Tensors, taught: api.Tensors) -> api.Tensors:
        out = student(**batch, output_hidden_states=True)
        said, hidden = out.logits.float().log_softmax(1), student.widen(out.hidden_states[-1][:, 0]).float()
        return {
            "labels": functional.nll_loss(said, batch["labels"], reduction="none"),
            "logits": functional.kl_div(said, taught["logits"].softmax(1), reduction="none").sum(1),
            "hidden": (hidden - taught["hidden"]).square().mean(1),
        }

    def predict(self, student: Any, batch: api.Tensors) -> list[str]:
        return [self.recipe.data.labels[place] for place in student(**batch).logits.argmax(1).tolist()]

    def grade(self, record: api.Record, prediction: str) -> float:
        return record["label"] == prediction

    def save(self, student: Any, folder: Path) -> None:
        weights = {name: value for name, value in student.state_dict().items() if not name.startswith("widen.")}
        student.save_pretrained(folder, state_dict=weights)
        tokenizer(self.recipe.student.model).save_pretrained(folder)

    def load(self, folder: Path) -> torch.nn.Module:
        return api.load_model(Classifier, folder)
