"""Models large jobs, from the bytes, operations and loader time that it measures on generated data.

python benchmarks/scale.py
"""

import math
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import torch
from speed import ours, passes, synthetic
from speed.setting import Setting, hardware

from dkd.cache.joined import check_cache
from dkd.distributed import heap
from dkd.sdk.student import ByExamples, ByTokens
from dkd.training.plan import BatchPlan

# The hardware is assumed, and not measured.
H100_FLOPS = 989e12
"""A GPU's dense bf16 operations a second."""
LINK_BYTES_A_SECOND = 50e9
"""What a GPU can send."""

TRANSLATION_PAIRS = 100_000_000
TRANSLATION_BATCH_TOKENS = 1 << 19
VQA_IMAGES = 82_783
VQA_QUESTIONS = 248_349
VQA_LANGUAGES = 11
VQA_BATCH_SIZE = 8192

_TIMED_STEPS = 9
_REPEATS = 5
_BYTES_SENT_A_PARAMETER = 2 * 4 + 2
"""An fp32 all-reduce sends each gradient twice, and the all-gather sends each weight once, in bf16."""
_OVERLAPPED_SHARE = 0.8
"""The all-reduce is this share of the traffic, and can run during the computation."""


@dataclass(frozen=True)
class Measurement:
    """What a job costs for each example, and the sizes that the model of a large job needs."""

    flops_an_example: float
    bytes_read_an_example: float
    loader_seconds_an_example: float
    trained_parameters: int
    bytes_a_sample_by_column: dict[str, float]
    lengths: np.ndarray
    """[samples, kinds], as in the cache's index."""


def bytes_a_sample_by_column(job: ours.Job) -> dict[str, float]:
    """Returns the mean size of a training sample in each column that has any."""
    cache = check_cache(job.task)
    names = [name for name, manifest in cache.manifests.items() if "train" in manifest.splits]
    return {name: cache.reader(name, "train").index["size"].mean() for name in names}


def measure(job: ours.Job) -> Measurement:
    """Times a loader's work as on a GPU, padding included. The first step, which cuts the batches, is not timed."""
    job.run("cache")
    loader = passes.steps_of(job.task)
    loader.read(1)

    durations = []
    for _ in range(_REPEATS):
        num_examples = 0
        flops = 0
        start_time = time.perf_counter()
        bytes_before = psutil.Process().io_counters().read_chars
        for step in map(loader.read, range(2, _TIMED_STEPS + 2)):
            num_examples += step.examples
            flops += step.flops
        durations.append(time.perf_counter() - start_time)
    bytes_read = psutil.Process().io_counters().read_chars - bytes_before

    trained_parameters = [parameter for parameter in loader.student.parameters() if parameter.requires_grad]
    return Measurement(
        flops_an_example=flops / num_examples,
        bytes_read_an_example=bytes_read / num_examples,
        loader_seconds_an_example=median(durations) / num_examples,
        trained_parameters=sum(parameter.numel() for parameter in trained_parameters),
        bytes_a_sample_by_column=bytes_a_sample_by_column(job),
        lengths=np.array(loader.reader.lengths()),
    )


def planning_seconds_a_step(lengths: np.ndarray, shard_size: int, batching: ByTokens | ByExamples) -> float:
    """Times the planning in a loader worker. Each worker cuts all the global batches, whichever of them it reads."""
    plan = BatchPlan(lengths, [shard_size] * (len(lengths) // shard_size), batching, window=64, seed=1)
    start_time = time.perf_counter()
    num_steps = min(40, plan.steps_in(1))
    for step in range(1, num_steps + 1):
        plan.batch(step)
    return (time.perf_counter() - start_time) / num_steps


def print_model(
    name: str,
    measurement: Measurement,
    *,
    cache_bytes: float,
    utilization: float,
    batch_size: float,
    planning_seconds: float,
) -> None:
    """Prints a step's computation, traffic and loading on 8 to 512 GPUs, which reach this share of their peak rate."""
    print(
        f"\n{name}: {measurement.flops_an_example / 1e9:.1f} GFLOP, "
        f"{measurement.bytes_read_an_example / 1e3:.1f} kB read and "
        f"{measurement.loader_seconds_an_example * 1e6:.0f} µs of a loader an example; "
        f"{measurement.trained_parameters / 1e6:.0f} million trained weights"
    )
    print(
        f"cache {cache_bytes / 1e9:,.0f} GB; {batch_size:,.0f} examples a step, "
        f"planned in {planning_seconds * 1e3:.0f} ms"
    )

    for gpus in (8, 64, 512):
        examples_a_gpu = batch_size / gpus
        compute_seconds = examples_a_gpu * measurement.flops_an_example / (utilization * H100_FLOPS)
        bytes_sent = _BYTES_SENT_A_PARAMETER * measurement.trained_parameters * (gpus - 1) / gpus
        send_seconds = bytes_sent / LINK_BYTES_A_SECOND

        # This is the shortest that a step can be: the all-reduce is hidden behind the computation.
        overlapped_seconds = _OVERLAPPED_SHARE * send_seconds
        step_seconds = max(compute_seconds, overlapped_seconds) + send_seconds - overlapped_seconds
        read_rate = batch_size * measurement.bytes_read_an_example / step_seconds

        loading_seconds = examples_a_gpu * measurement.loader_seconds_an_example
        seconds_left_to_load = step_seconds - planning_seconds
        loaders = loading_seconds / seconds_left_to_load if seconds_left_to_load > 0 else math.inf
        print(
            f"{gpus:4} GPUs: a step computes for {compute_seconds * 1e3:.1f} ms and sends {bytes_sent / 1e6:.0f} MB a "
            f"GPU in {send_seconds * 1e3:.1f} ms; reads {read_rate / 1e9:.1f} GB/s in all, "
            f"with {loaders:.1f} loaders a GPU"
        )


def model_translation(setting: Setting, store: str) -> None:
    measurement = measure(ours.translation(setting, f"cache.store={store}", f"cache.dir={setting.folder / store}"))
    many_lengths = np.tile(measurement.lengths, (500, 1))
    print_model(
        f"100 million pairs, as {store}",
        measurement,
        cache_bytes=TRANSLATION_PAIRS * sum(measurement.bytes_a_sample_by_column.values()),
        utilization=0.25,
        batch_size=TRANSLATION_BATCH_TOKENS / measurement.lengths.max(axis=1).mean(),
        planning_seconds=planning_seconds_a_step(many_lengths, 1000, ByTokens(TRANSLATION_BATCH_TOKENS)),
    )


def model_vqa(setting: Setting) -> None:
    measurement = measure(ours.vqa(setting))
    column_bytes = dict(measurement.bytes_a_sample_by_column)
    bytes_an_image = column_bytes.pop("regions")
    # The measured cache has two of the languages. Each of the others is taken to be as large as German.
    question_bytes_an_image = sum(column_bytes.values()) + (VQA_LANGUAGES - 2) * column_bytes["text.de"]
    bytes_a_question = question_bytes_an_image / synthetic.QUESTIONS_AN_IMAGE

    shard_size = 128
    images_in_whole_shards = VQA_IMAGES // shard_size * shard_size
    lengths = np.full((images_in_whole_shards, VQA_LANGUAGES), VQA_QUESTIONS // VQA_IMAGES)
    print_model(
        "2.7 million VQA examples",
        measurement,
        cache_bytes=VQA_IMAGES * bytes_an_image + VQA_QUESTIONS * bytes_a_question,
        utilization=0.4,
        batch_size=VQA_BATCH_SIZE,
        planning_seconds=planning_seconds_a_step(lengths, shard_size, ByExamples(VQA_BATCH_SIZE, 4)),
    )


def main(folder: Path) -> None:
    # This process stands in for a loader worker, and is set up as one is.
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    heap.keep_freed_memory()

    setting = replace(Setting.of(folder, "cpu", shards=1, is_tiny=False), pairs=4000, batch_tokens=8192)
    synthetic.write_translation(setting)
    synthetic.write_vqa(setting)

    print(f"A model, for H100s. Measured on {hardware('cpu')}.")
    model_translation(setting, "embeddings")
    model_translation(setting, "matrices")
    model_vqa(setting)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
