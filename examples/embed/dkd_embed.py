"""Teaches a student to give a sentence and its translation the teacher's embedding (Reimers and Gurevych 2020)."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from scipy.stats import spearmanr
from transformers import AutoModel

from dkd import api

SIDES, tokenizer = ("english", "other"), cache(api.load_tokenizer)


class Loss(api.Section):
    english: api.Weight = 1
    other: api.Weight = 1


class Recipe(api.Recipe):
    loss: Loss = Loss()


def tokenize(model: str | None, records: Sequence[api.Record], side: str) -> torch.Tensor:
    """2 × examples × tokens: the ids and the mask"""
    inputs = tokenizer(model)([one[side] for one in records], padding=True, truncation=True, return_tensors="pt")
    return torch.stack([inputs.input_ids, inputs.attention_mask])


def embed(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    ids, mask = tokens.to(model.device)
    return (model(ids, mask).last_hidden_state.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Embed(api.Method[Recipe]):
    recipe_type, metric = Recipe, "spearman"
    corpus_metrics = {metric: api.Metric(lambda one, said: [one["score"], said], lambda r: 100 * spearmanr(r)[0])}  # noqa: RUF012

    def record(self, row: Mapping[str, Any]) -> api.Record:
        return {side: str(row[side]) for side in SIDES} | ({"score": float(row["score"])} if "score" in row else {})

    def teacher(self) -> torch.nn.Module:
        return api.load_model(AutoModel, self.recipe.teacher.model, new="pooler")

    def teach(self, teacher: Any, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Tensors]:
        return [{"embedding": one} for one in embed(teacher, tokenize(self.recipe.teacher.model, records, "english"))]

    def student(self, widths: Mapping[str, int]) -> torch.nn.Module:
        model = api.load_model(AutoModel, str(self.recipe.student.model), new="pooler")
        if model.config.hidden_size != widths["embedding"]:
            raise api.UserError(f"The teacher is {widths['embedding']} wide. Choose a student.model of that width.")
        return model

    def collate(self, records: Sequence[api.Record]) -> api.Tensors:
        return {side: tokenize(self.recipe.student.model, records, side) for side in SIDES}

    def losses(self, student: Any, batch: api.Tensors, taught: api.Tensors) -> api.Tensors:
        return {side: (embed(student, batch[side]) - taught["embedding"]).square().mean(1) for side in SIDES}

    def predict(self, student: Any, batch: api.Tensors) -> list[float]:
        return torch.cosine_similarity(embed(student, batch["english"]), embed(student, batch["other"])).tolist()

    def save(self, student: Any, folder: Path) -> None:
        student.save_pretrained(folder)
        tokenizer(self.recipe.student.model).save_pretrained(folder)

    def load(self, folder: Path) -> torch.nn.Module:
        return api.load_model(AutoModel, folder)
