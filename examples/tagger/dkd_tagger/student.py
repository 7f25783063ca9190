"""The student: word embeddings, one convolution over each word's neighbours, and a linear layer."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from dkd import api
from dkd_tagger.recipe import Recipe

PADDING_ID = 0
UNKNOWN_ID = 1


class Batch(NamedTuple):
    input_ids: torch.Tensor  # [batch, words]
    teacher_logits: torch.Tensor  # [batch, words, tags]


class TaggerCollator(api.PaddingCollator):
    def __init__(self, words: list[str]) -> None:
        self.word_ids = {word: index for index, word in enumerate(words, start=UNKNOWN_ID + 1)}

    def encode(self, words: Sequence[str]) -> torch.Tensor:
        return torch.tensor([self.word_ids.get(word, UNKNOWN_ID) for word in words])

    def measure(self, samples: Sequence[api.Sample]) -> tuple[int, ...]:
        return len(samples), max(sample.lengths[0] for sample in samples)

    def cost(self, shapes: np.ndarray) -> np.ndarray:
        return shapes.prod(axis=1)

    def __call__(self, samples: Sequence[api.Sample], shapes: api.Shapes | None = None) -> Batch:
        shape = self.measure(samples)
        if shapes:
            shape = shapes.holding(shape)

        tag_count = samples[0].arrays["logits"].shape[1]
        batch = Batch(torch.full(shape, PADDING_ID), torch.zeros(*shape, tag_count))
        for index, sample in enumerate(samples):
            words = sample.record["words"]
            batch.input_ids[index, : len(words)] = self.encode(words)
            batch.teacher_logits[index, : len(words)] = torch.from_numpy(sample.arrays["logits"])
        return batch


class TaggerModel(api.StudentModel):
    def __init__(self, words: list[str], tags: list[str], width: int) -> None:
        super().__init__()
        self.words = words
        self.tags = tags
        self.width = width
        self.word_collator = TaggerCollator(words)
        self.embedding = nn.Embedding(UNKNOWN_ID + 1 + len(words), width, padding_idx=PADDING_ID)
        self.convolution = nn.Conv1d(width, width, kernel_size=5, padding="same")
        self.classifier = nn.Linear(width, len(tags))

    def logits(self, input_ids: torch.Tensor) -> torch.Tensor:
        embeddings = self.embedding(input_ids)  # [batch, words, width], with zeros for padding
        context = self.convolution(embeddings.transpose(1, 2)).transpose(1, 2)
        return self.classifier(embeddings + context.relu())  # [batch, words, tags]

    def forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        log_probs = self.logits(batch.input_ids).float().log_softmax(dim=2)
        teacher_probs = batch.teacher_logits.softmax(dim=2)
        kl = functional.kl_div(log_probs, teacher_probs, reduction="none").sum(dim=2)  # [batch, words]
        is_word = batch.input_ids != PADDING_ID
        return {"kl": (kl * is_word).sum()}

    def collator(self) -> api.Collator:
        return self.word_collator

    def predictor(self) -> api.Predictor:
        return self

    @torch.inference_mode()
    def predict(self, records: Sequence[api.Record], counts: Counter[str]) -> list[list[str]]:
        sentences = [self.word_collator.encode(record["words"]) for record in records]
        input_ids = nn.utils.rnn.pad_sequence(sentences, batch_first=True, padding_value=PADDING_ID)
        tag_ids = self.logits(input_ids.to(self.classifier.weight.device)).argmax(dim=2).tolist()

        predictions = []
        for sentence, sentence_tag_ids in zip(sentences, tag_ids, strict=True):
            predictions.append([self.tags[tag_id] for tag_id in sentence_tag_ids[: len(sentence)]])
        return predictions

    def export(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        config = {"words": self.words, "tags": self.tags, "width": self.width}
        (folder / "config.json").write_text(json.dumps(config))
        save_file(self.state_dict(), folder / "model.safetensors")
        api.Export(task="tagger").save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        model = cls(**json.loads((folder / "config.json").read_text()))
        model.load_state_dict(load_file(folder / "model.safetensors"))
        return model.eval()


@dataclass
class TaggerStudent(api.StudentSpec):
    recipe: Recipe

    def build(self, assets: api.Assets) -> api.StudentModel:
        vocabulary = json.loads((assets["logits"] / "vocabulary.json").read_text())
        return TaggerModel(vocabulary["words"], vocabulary["tags"], self.recipe.student.width)

    def batching(self) -> api.ByTokens:
        return api.ByTokens(self.recipe.train.batch_tokens)

    def weights(self) -> dict[str, float]:
        return {"kl": 1.0}

    def counts(self, lengths: np.ndarray, examples: int) -> dict[str, int]:
        return {"kl": int(lengths.sum())}

    def load_export(self, folder: Path, device: torch.device) -> api.Predictor:
        return api.place(TaggerModel.load(folder), device)
