"""Writes the folders in `saved/` with the `datasets` library, which dkd and its tests do not otherwise need.

Usage: python tests/sdk/corpus/write_saved.py
"""

from pathlib import Path

import datasets
from PIL import Image

ANSWERS = ["no", "yes"]
FEATURES = datasets.Features(
    {
        "id": datasets.Value("int64"),
        "image": datasets.Image(),
        "question": datasets.Value("string"),
        "answer": datasets.ClassLabel(names=ANSWERS),
        "tags": datasets.Sequence(datasets.ClassLabel(names=["even", "odd"])),
        "translation": datasets.Translation(["en", "de"]),
    }
)


def make_split(numbers):
    rows = []
    for number in numbers:
        row = {
            "id": number,
            "image": Image.new("RGB", (4, 4), (number, 0, 0)),
            "question": f"Is {number} odd?",
            "answer": number % 2,
            "tags": [number % 2],
            "translation": {"en": f"Number {number}.", "de": f"Nummer {number}."},
        }
        rows.append(row)
    return datasets.Dataset.from_list(rows, FEATURES)


if __name__ == "__main__":
    splits = {"train": make_split(range(6)), "validation": make_split(range(6, 8)), "test": make_split(range(8, 10))}
    shard_counts = {"train": 3, "validation": 1, "test": 1}
    dataset = datasets.DatasetDict(splits)
    folder = Path(__file__).parent / "saved"
    # `datasets` 5.2 cannot save images and translations together.
    dataset.remove_columns("translation").save_to_disk(folder / "questions", num_shards=shard_counts)
    dataset.select_columns(["id", "translation"]).save_to_disk(folder / "pairs", num_shards=shard_counts)
