"""Measures the VQA cache job's peak memory, with a features file and with one ten times as large.

python benchmarks/vqa_cache_memory.py [IMAGES]
"""

import base64
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

# This script imports no torch, since Linux counts a process's peak memory into that of each of its children.
from speed.peak_memory import run_cache_job

# These sizes are VQA's.
REGIONS = 36
FEATURE_SIZE = 2048
QUESTIONS_AN_IMAGE = 5


def write_corpus(folder: Path, num_images: int) -> None:
    """Writes a bottom-up TSV file of random features, and questions about its images."""
    rng = np.random.default_rng(0)
    with (folder / "regions.tsv").open("w") as file:
        for image in range(num_images):
            boxes = rng.random((REGIONS, 4), np.float32)
            features = rng.random((REGIONS, FEATURE_SIZE), np.float32)
            encoded_arrays = [base64.b64encode(array.tobytes()).decode() for array in (boxes, features)]
            print(image, 640, 480, REGIONS, *encoded_arrays, sep="\t", file=file)

    with (folder / "train.en.jsonl").open("w") as file:
        for index in range(num_images * QUESTIONS_AN_IMAGE):
            image = index // QUESTIONS_AN_IMAGE
            row = {"id": index, "image": image, "question": f"Is it {index}?", "answer": index % 50}
            print(json.dumps(row), file=file)


def measure_peak_megabytes(num_images: int) -> float:
    overrides = [
        "data.root=.",
        "data.regions=regions.tsv",
        "data.test=[]",
        "data.languages=en",
        "data.zero_shot=[]",
        "cache.shard_size=128",
    ]
    command = [sys.executable, "-m", "dkd", "cache", "vqa/smoke", *overrides, "--ranks=1"]
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_corpus(folder, num_images)
        peak_megabytes = run_cache_job(command, folder)
        file_megabytes = (folder / "regions.tsv").stat().st_size / 1e6

    print(f"{num_images:,} images, {file_megabytes:,.0f} MB: peak {peak_megabytes:,.0f} MB")
    return peak_megabytes


def main() -> None:
    num_images = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    small = measure_peak_megabytes(num_images)
    large = measure_peak_megabytes(10 * num_images)
    print(f"growth: {large / small - 1:.1%}")


if __name__ == "__main__":
    main()
