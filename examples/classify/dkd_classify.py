"""Distils a text classifier from its logits, and from the last hidden state of its first token."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModelForSequenceClassification

from dkd import api

MAX_TOKENS = 128
load_tokenizer = cache(api.load_tokenizer)


class Data(api.Data):
    labels: list[str]
    """The classes as the files name them, in the teacher's order."""


class Loss(api.Section):
    labels: api.Weight = 1
    """The weight of the cross-entropy with the gold labels."""
    logits: api.Weight = 1
    """The weight of the KL divergence from the teacher's probabilities."""
    hidden: api.Weight = 1
    """The weight of the mean squared error from the teacher's hidden state."""


class Recipe(api.Recipe):
    data: Data
    loss: Loss = Loss()


def tokenize(model_name: str | None, records: Sequence[api.Record], **options: Any) -> Any:
    tokenizer = load_tokenizer(model_name)
    texts = [record["text"] for record in records]
    return tokenizer(texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt", **options)


class Classify(api.Method[Recipe]):
    recipe_type = Recipe
    required_columns = ("text", "label")
    metric = "accuracy"
    usage = '```python\ntransformers.pipeline("text-classification", FOLDER)("A fine film.")\n```'

    def record(self, row: Mapping[str, Any]) -> api.Record:
        label = str(row["label"]).strip()
        if label not in self.recipe.data.labels:
            raise ValueError(f"the label {label!r} is not in data.labels. Add it there, or mend the row.")
        return {"text": str(row["text"]), "label": label}

    def example_key(self, record: api.Record) -> str:
        return record["text"]

    def teacher(self) -> torch.nn.Module:
        model = api.load_model(AutoModelForSequenceClassification, self.recipe.teacher.model)
        if model.config.num_labels != len(self.recipe.data.labels):
            raise api.UserError(f"The teacher has {model.config.num_labels} classes. List as many in data.labels.")
        return model

    def teach(self, teacher: Any, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Tensors]:
        inputs = tokenize(self.recipe.teacher.model, records).to(teacher.device)
        counts[f"texts cut at {MAX_TOKENS} tokens"] += sum(bool(text.overflowing) for text in inputs.encodings)

        outputs = teacher(**inputs, output_hidden_states=True)
        hidden_states = outputs.hidden_states[-1][:, 0]  # [batch, width]
        pairs = zip(outputs.logits, hidden_states, strict=True)
        return [{"logits": logits, "hidden": hidden} for logits, hidden in pairs]

    def teacher_predictions(self, teacher: Any, records: Sequence[api.Record]) -> list[str]:
        return self.predict(teacher, tokenize(self.recipe.teacher.model, records).to(teacher.device))

    def student(self, widths: Mapping[str, int]) -> torch.nn.Module:
        name = self.recipe.student.model
        if name is None:
            raise api.UserError("student.model is not set. Give the model that the student starts from.")

        id2label = dict(enumerate(self.recipe.data.labels))
        model = api.load_model(AutoModelForSequenceClassification, name, new="classifier|pooler", id2label=id2label)
        # This layer projects the student's hidden state to the teacher's width. Only training needs it.
        model.widen = torch.nn.Linear(model.config.hidden_size, widths["hidden"])
        return model

    def collate(self, records: Sequence[api.Record]) -> api.Tensors:
        multiple = 32 if self.recipe.train.compile else None  # The compiler needs few shapes.
        inputs = tokenize(self.recipe.student.model, records, pad_to_multiple_of=multiple)
        labels = [self.recipe.data.labels.index(record["label"]) for record in records]
        return {**inputs, "labels": torch.tensor(labels)}

    def losses(self, student: Any, batch: api.Tensors, taught: api.Tensors) -> api.Tensors:
        outputs = student(**batch, output_hidden_states=True)
        log_probs = outputs.logits.float().log_softmax(dim=1)  # [batch, classes]
        hidden_states = student.widen(outputs.hidden_states[-1][:, 0]).float()  # [batch, the teacher's width]
        teacher_probs = taught["logits"].softmax(dim=1)
        return {
            "labels": functional.nll_loss(log_probs, batch["labels"], reduction="none"),
            "logits": functional.kl_div(log_probs, teacher_probs, reduction="none").sum(dim=1),
            "hidden": (hidden_states - taught["hidden"]).square().mean(dim=1),
        }

    def predict(self, student: Any, batch: api.Tensors) -> list[str]:
        class_indices = student(**batch).logits.argmax(dim=1).tolist()
        return [self.recipe.data.labels[index] for index in class_indices]

    def grade(self, record: api.Record, prediction: str) -> float:
        return record["label"] == prediction

    def save(self, student: Any, folder: Path) -> None:
        weights = {name: tensor for name, tensor in student.state_dict().items() if not name.startswith("widen.")}
        student.save_pretrained(folder, state_dict=weights)
        load_tokenizer(self.recipe.student.model).save_pretrained(folder)

    def load(self, folder: Path) -> torch.nn.Module:
        return api.load_model(AutoModelForSequenceClassification, folder)
