"""Caches the teacher's logits for each word of the training split, and has it tag the scored splits."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForTokenClassification

from dkd import api
from dkd_tagger.recipe import Recipe

MIN_WORD_COUNT = 2
"""Rarer words stay out of the vocabulary, so that the student learns what to do with an unknown word."""


@dataclass
class TaggerTeacher(api.TeacherSpec):
    recipe: Recipe
    data: api.DataSpec

    def columns(self) -> list[api.Column]:
        scored_splits = [api.RecordsColumn(self.data, split) for split in self.data.splits.evaluated]
        return [LogitsColumn(self.recipe, self.data), *scored_splits]

    def cache_name(self) -> tuple[str, object]:
        return f"tagger-{Path(self.recipe.teacher.model).name}", None

    def models(self) -> list[api.Model]:
        return [api.Model(self.recipe.teacher.model)]

    def scored_teacher(self) -> api.ScoredTeacher:
        return ScoredTagger(self.recipe)


class ScoredTagger(api.ScoredTeacher):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.name = recipe.teacher.model

    def settings(self) -> dict[str, Any]:
        return {}

    def sources(self, *, required: bool) -> dict[str, api.Source]:
        return {"teacher.model": api.source_of_model(self.name, required=required)}

    def load(self, assets: api.Assets, device: torch.device) -> api.Predictor:
        return TeacherRunner(self.recipe, device)


@dataclass
class LogitsColumn(api.Column):
    name = "logits"
    is_reusable = True

    recipe: Recipe
    data: api.DataSpec

    def settings(self) -> dict[str, Any]:
        return {"teacher.batch_size": self.recipe.teacher.batch_size}

    def sources(self, *, required: bool) -> dict[str, api.Source]:
        teacher = api.source_of_model(self.recipe.teacher.model, required=required)
        return {"teacher.model": teacher, **self.data.sources("train", required=required)}

    def teacher_identity(self, device: torch.device) -> object:
        """Leaves out the corpus, so that after an edit the teacher reads only the new sentences."""
        return [self.name, api.source_of_model(self.recipe.teacher.model, required=True).digest]

    def read(self, split: str) -> Iterator[api.Record]:
        return self.data.read(split)

    def scan(self, assets: api.Assets) -> dict[str, api.SplitStats]:
        self.data.check_evaluated()
        sentence_count = 0
        word_counts: Counter[str] = Counter()
        for record in self.read("train"):
            sentence_count += 1
            word_counts.update(record["words"])

        config = api.load_config(self.recipe.teacher.model)
        vocabulary = {
            "words": [word for word, count in word_counts.items() if count >= MIN_WORD_COUNT],
            "tags": [config.id2label[index] for index in range(config.num_labels)],
        }
        (assets[self.name] / "vocabulary.json").write_text(json.dumps(vocabulary))

        bytes_per_word = 10 + 2 * config.num_labels  # The word itself, and its logits in float16.
        return {"train": api.SplitStats(sentence_count, members=2, payload_bytes=bytes_per_word * word_counts.total())}

    def preprocessor(self, split: str, assets: api.Assets, device: torch.device) -> api.Preprocessor:
        return TeacherRunner(self.recipe, device)


class TeacherRunner(api.Preprocessor):
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.batch_size = recipe.teacher.batch_size
        self.tokenizer = api.load_tokenizer(recipe.teacher.model)
        self.model = api.load_model(AutoModelForTokenClassification, recipe.teacher.model, device=device)
        self.info = api.ModelInfo.of(self.model, recipe.teacher.model)

    def predict(self, records: Sequence[api.Record], counts: Counter[str]) -> list[list[str]]:
        predictions = []
        for record, sample in zip(records, self._tag(records, Counter()), strict=True):
            if sample:
                tag_ids = sample.arrays["logits"].argmax(axis=1).tolist()
                predictions.append([self.model.config.id2label[tag_id] for tag_id in tag_ids])
            else:
                counts["sentences scored as wrong, since the teacher did not read every word"] += 1
                predictions.append([""] * len(record["words"]))
        return predictions

    def process(self, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Sample | None]:
        samples = []
        for start in range(0, len(records), self.batch_size):
            samples += self._tag(records[start : start + self.batch_size], counts)
        return samples

    @torch.inference_mode()
    def _tag(self, records: Sequence[api.Record], counts: Counter[str]) -> list[api.Sample | None]:
        sentences = [record["words"] for record in records]
        inputs = self.tokenizer(sentences, is_split_into_words=True, padding=True, truncation=True, return_tensors="pt")
        logits = self.model(**inputs.to(self.model.device)).logits.cpu().numpy()  # [batch, tokens, tags]

        samples: list[api.Sample | None] = []
        for index, words in enumerate(sentences):
            spans = [inputs.word_to_tokens(index, position) for position in range(len(words))]
            if None in spans:
                counts["sentences left out, since the teacher did not read every word"] += 1
                samples.append(None)
                continue
            word_logits = logits[index, [span.start for span in spans]]  # A word has the logits of its first token.
            samples.append(api.Sample(records[index], {"logits": word_logits}, lengths=(len(words),)))
        return samples
