"""Defines a small task as a package outside dkd would, from public names alone. It learns to count upwards."""

import json

import torch
from torch import nn

from dkd import api

VOCAB_SIZE = 32
WIDTH = 16


class CountingData(api.DataSpec):
    splits = api.Splits("train", "val", ())

    def read(self, split):
        for index in range(96 if split == "train" else 8):
            length = 2 + (5 * index) % 11
            yield {"ids": [(index + position) % VOCAB_SIZE for position in range(length)]}

    def files(self):
        return []

    def sources(self, split, *, required):
        return {}


class TokensColumn(api.RecordsColumn):
    def process(self, records, counts):
        return [api.Sample(record, lengths=(len(record["ids"]),)) for record in records]


class CountingTeacher(api.TeacherSpec):
    def __init__(self, recipe, data):
        self.recipe = recipe
        self.data = data

    def columns(self):
        return [TokensColumn(self.data, "train"), api.RecordsColumn(self.data, "val")]

    def cache_name(self):
        return "counting", None


class CountingCollator(api.PaddingCollator):
    """Packs a batch. Its shapes are `PackedSize`s."""

    def __call__(self, samples, shapes=None):
        size = api.PackedSize(*shapes.holding(self.measure(samples))) if shapes else None
        sequences = [sample.record["ids"] for sample in samples]
        packer = api.Packer([len(ids) - 1 for ids in sequences], size)
        return {
            "input_ids": packer.pack(ids[:-1] for ids in sequences),
            "labels": packer.pack(ids[1:] for ids in sequences),
            "is_real": packer.is_real(),
            "packing": packer.packing(),
        }

    def measure(self, samples):
        return api.PackedSize.of([sample.lengths[0] - 1 for sample in samples])

    def cost(self, shapes):
        sequences, max_length, tokens = shapes.T
        return tokens + sequences * max_length / 4


def cross_entropy_and_z_loss(logits, labels, is_real):
    ce = nn.functional.cross_entropy(logits, labels, reduction="none")
    z = logits.logsumexp(dim=1).square()
    return {"ce": (ce * is_real).sum(), "z": (z * is_real).sum()}


class CountingStudent(api.StudentModel):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCAB_SIZE, WIDTH)
        self.output = api.FusedOutputLayer(nn.Linear(WIDTH, VOCAB_SIZE, bias=False))

    def forward(self, batch):
        packing = batch["packing"]
        embeddings = self.embedding(batch["input_ids"])  # tokens × width
        grid = packing.to_grid(embeddings)  # sequences × max_length × width
        context = api.multi_head_attention(grid, grid, grid, heads=2, is_causal=True)
        hidden_states = embeddings + packing.from_grid(context)
        return self.output(hidden_states, cross_entropy_and_z_loss, batch["labels"], batch["is_real"])

    def collator(self):
        return CountingCollator()

    def predictor(self):
        return self

    def predict(self, records, counts):
        """Returns each record's summed cross-entropy."""
        batches = [CountingCollator()([api.Sample(record)]) for record in records]
        return [self(batch)["ce"].item() for batch in batches]

    def export(self, folder):
        weights = {name: weight.tolist() for name, weight in self.state_dict().items()}
        folder.mkdir(exist_ok=True)
        (folder / "weights.json").write_text(json.dumps(weights))


class CountingStudentSpec(api.StudentSpec):
    def build(self, assets):
        return CountingStudent()

    def load_export(self, folder, device):
        weights = json.loads((folder / "weights.json").read_text())
        student = CountingStudent()
        student.load_state_dict({name: torch.tensor(weight) for name, weight in weights.items()})
        return student

    def batching(self):
        return api.ByTokens(60)

    def weights(self):
        return {"ce": 1, "z": 0.01}


class CountingMetrics(api.MetricsSpec):
    def __init__(self, recipe):
        self.recipe = recipe

    def higher_is_better(self):
        return {"nll": False}

    def statistics(self, records, predictions):
        rows = torch.tensor(predictions)[:, None].numpy()
        return {"nll": api.Statistics(rows, reduce=lambda rows: rows.mean(), data=api.digest(records))}


class Counting(api.Task):
    recipe_type = api.BaseRecipe

    def __init__(self, recipe):
        super().__init__(recipe)
        self.data_spec = CountingData()
        self.teacher_spec = CountingTeacher(recipe, self.data_spec)
        self.student_spec = CountingStudentSpec()
        self.metrics_spec = CountingMetrics(recipe)
