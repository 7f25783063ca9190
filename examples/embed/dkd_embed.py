"""Teaches a student to give a sentence and its translation the teacher's embedding (Reimers and Gurevych 2020)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import spearmanr
from transformers import AutoModel

from dkd import api

SIDES = ("english", "other")
load_tokenizer = cache(api.load_tokenizer)


class Loss(api.Section):
    english: api.Weight = 1
    """The weight of the error in the English sentence's embedding."""
    other: api.Weight = 1
    """The weight of the error in its translation's embedding."""


class Recipe(api.Recipe):
    loss: Loss = Loss()


def tokenize(model_name: str | None, records: Sequence[api.Record], side: str) -> torch.Tensor:
    """Returns one side's input ids and attention mask, stacked as [2, batch, tokens]."""
    tokenizer = load_tokenizer(model_name)
    inputs = tokenizer([record[side] for record in records], padding=True, truncation=True, return_tensors="pt")
    return torch.stack([inputs.input_ids, inputs.attention_mask])


def embed(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Returns each sentence's embedding, which is the mean of its tokens' hidden states."""
    input_ids, attention_mask = tokens.to(model.device)
    hidden_states = model(input_ids, attention_mask).last_hidden_state.float()  # [batch, tokens, width]
    summed = (hidden_states * attention_mask[..., None]).sum(dim=1)
    return summed / attention_mask.sum(dim=1, keepdim=True)


def gold_and_predicted(record: api.Record, similarity: float) -> list[float]:
    if "score" not in record:
        raise api.UserError("Validation and test pairs need a `score`. Add val.csv and test.csv with that column.")
    return [record["score"], similarity]


def spearman(rows: np.ndarray) -> float:
    return 100 * spearmanr(rows).statistic


class Embed(api.Method[Recipe]):
    recipe_type = Recipe
    required_columns = SIDES
    metric = "spearman"
    corpus_metrics = {"spearman": api.Metric(gold_and_predicted, spearman)}  # noqa: RUF012

    def record(self, row: Mapping[str, Any]) -> api.Record:
        record: api.Record = {side: str(row[side]) for side in SIDES}
        if "score" in row:  # Only the scored splits need it.
            record["score"] = float(row["score"])
        return record

    def teacher(self) -> torch.nn.Module:
        return api.load_model(AutoModel, self.recipe.teacher.model, new="pooler")

    def teach(self, teacher: Any, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Tensors]:
        tokens = tokenize(self.recipe.teacher.model, records, "english")
        return [{"embedding": embedding} for embedding in embed(teacher, tokens)]

    def teacher_predictions(self, teacher: Any, records: Sequence[api.Record]) -> list[float]:
        return self.predict(teacher, {side: tokenize(self.recipe.teacher.model, records, side) for side in SIDES})

    def student(self, widths: Mapping[str, int]) -> torch.nn.Module:
        model = api.load_model(AutoModel, str(self.recipe.student.model), new="pooler")
        if model.config.hidden_size != widths["embedding"]:
            raise api.UserError(f"The teacher is {widths['embedding']} wide. Choose a student.model of that width.")
        return model

    def collate(self, records: Sequence[api.Record]) -> api.Tensors:
        return {side: tokenize(self.recipe.student.model, records, side) for side in SIDES}

    def losses(self, student: Any, batch: api.Tensors, taught: api.Tensors) -> api.Tensors:
        losses = {}
        for side in SIDES:
            error = embed(student, batch[side]) - taught["embedding"]  # [batch, width]
            losses[side] = error.square().mean(dim=1)
        return losses

    def predict(self, student: Any, batch: api.Tensors) -> list[float]:
        english_embeddings = embed(student, batch["english"])
        other_embeddings = embed(student, batch["other"])
        return torch.cosine_similarity(english_embeddings, other_embeddings).tolist()

    def save(self, student: Any, folder: Path) -> None:
        student.save_pretrained(folder)
        load_tokenizer(self.recipe.student.model).save_pretrained(folder)

    def load(self, folder: Path) -> torch.nn.Module:
        return api.load_model(AutoModel, folder)
