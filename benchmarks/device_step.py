"""Counts, on a CPU, what a training step would ask of a GPU. It needs no data.

python benchmarks/device_step.py [--json]

The students have the depth of the papers' and of Qwen3-4B, and are narrow, which changes no count of operations. The
bytes that a language model's elementwise operations move are counted at Qwen3-4B's width.
"""

import copy
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer
from speed import ours, passes, synthetic, traffic
from speed.setting import LARGE, Setting
from speed.simulated_device import SimulatedDevice

from dkd.sdk.nn.layers import enable_checkpointing
from dkd.training.loader import StepDataset, to_device

_PAIRS = 29_000
_IMAGES = 1000
_BATCH_TOKENS = 2048
_LM_LAYERS = 36


def trace(steps: StepDataset) -> dict[str, float]:
    """Counts graph breaks and compilations. It compiles in bf16 on the meta device, which takes a GPU's branches."""
    meta = torch.device("meta")
    each_shape = [to_device(step, meta) for step in passes.a_step_of_each_shape(steps)]
    student = copy.deepcopy(passes.with_a_gpus_attention(steps.student))
    passes.with_weights_in(student, torch.bfloat16)
    enable_checkpointing(student)
    tracer = passes.Tracer(student.to(meta).train(), traces_backward=False)
    breaks = tracer.graph_breaks(each_shape)
    return {"graph_breaks": breaks, "shapes": len(each_shape), "compilations": tracer.compilations}


def count_traffic() -> dict[str, float]:
    """Returns the elementwise traffic of Qwen3-4B, eager and compiled, with the speed that it implies on an H100."""
    figures = {}
    for mode, bytes_moved in traffic.bytes_a_token(traffic.QWEN3_4B).items():
        figures[f"{mode}_elementwise_mb_a_token"] = round(bytes_moved / 1e6, 1)
        figures[f"{mode}_modelled_h100_share"] = round(traffic.modelled_share(traffic.QWEN3_4B, bytes_moved), 2)
    return figures


def simulate(steps: StepDataset) -> dict[str, float]:
    """Counts the kernel launches and the host's waits in one step's forward and backward passes, in bf16."""
    student = passes.with_weights_in(steps.student, torch.bfloat16)
    step = steps.read(1)
    with SimulatedDevice() as gpu:
        student = student.to(gpu.device)
        step = to_device(step, gpu.device)
        gpu.reset()
        passes.forward_and_backward(student, step)
    return {"operations": gpu.operations, "host_waits": len(gpu.waits)}


def main(as_json: Annotated[bool, typer.Option("--json")] = False) -> None:
    with TemporaryDirectory() as scratch:
        setting = Setting.of(Path(scratch), "cpu", shards=1, is_tiny=True)
        setting = replace(setting, pairs=_PAIRS, images=_IMAGES, shard_images=128, batch_tokens=_BATCH_TOKENS)
        synthetic.write_translation(setting)
        synthetic.write_vqa(setting)
        synthetic.write_lm(setting, num_hidden_layers=_LM_LAYERS)

        paper_shape = [f"student.layers={LARGE.layers}", "student.bidirectional=true"]
        jobs = {
            "translation": ours.translation(setting, *paper_shape),
            "vqa": ours.vqa(setting),
            "lm": ours.lm(setting),
        }
        for job in jobs.values():
            job.run("cache")

        datasets = {name: passes.steps_of(job.task) for name, job in jobs.items()}
        # Tracing comes first, because the simulated device changes torch for good.
        trace_figures = {name: trace(dataset) for name, dataset in datasets.items()}
        trace_figures["lm"] |= count_traffic()
        figures = {name: simulate(dataset) | trace_figures[name] for name, dataset in datasets.items()}

    if as_json:
        print(json.dumps(figures))
        return
    for name, row in figures.items():
        print(f"{name:12}", *(f"{key} {value:,}" for key, value in row.items()), sep="  ")


if __name__ == "__main__":
    typer.run(main)
