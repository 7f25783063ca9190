"""Takes a recipe through the simulated device, and holds it equal to the CPU. The device needs its own process, so
this is a script: python -m tests.device.simulated CASES.json, which writes each case's fault, or null, beside it.
"""

import copy
import json
import sys
import traceback
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from speed import passes
from speed.simulated_device import SimulatedDevice

from dkd.cache.build import build_columns
from dkd.cache.joined import CacheColumns, JoinedReader, check_cache
from dkd.distributed.ranks import join
from dkd.models.precision import DTYPES
from dkd.task.registry import load_task
from dkd.tasks.translation import losses
from dkd.training.evaluation import evaluate
from dkd.training.loader import to_device
from tests.conftest import contents, saved_weights
from tests.launching import ON_CPU, ROOT, launch

TOLERANCE = {"fp32": 2e-4, "bf16": 0.05}
PLANTED = {
    "a CPU tensor": lambda student, teacher: (student - teacher + torch.zeros(1)).square().sum(),
    "an item": lambda student, teacher: (student - teacher).square().sum() + 0 * student.sum().item(),
}


def assert_near(found, expected, precision, what):
    found, expected = (np.asarray(one, np.float64) for one in (found, expected))
    assert np.linalg.norm(found - expected) <= TOLERANCE[precision] * np.linalg.norm(expected), what


def teacher(task, precision, gpu):
    """The whole cache job, on each device."""
    arrays = []
    for device in (torch.device("cpu"), gpu.device):
        parts = CacheColumns(Path(f"{task.recipe.output}-{precision}-{device.type}"))
        with gpu if device == gpu.device else nullcontext():
            build_columns(task.teacher_spec.columns(), parts, task.recipe.cache, replace(join(), device=device))
        samples = (reader := JoinedReader(parts, "train", parts.stored("train"))).read(range(len(reader)))
        arrays.append(
            {name: np.concatenate([one.arrays[name].ravel() for one in samples]) for name in samples[0].arrays}
        )
    assert gpu.operations and arrays[0] and arrays[0].keys() == arrays[1].keys()
    for name in arrays[0].keys() - ({"target_ids"} if precision == "bf16" else set()):  # Rounding reorders those.
        assert_near(arrays[1][name], arrays[0][name], precision, name)


def trained(task):
    steps = passes.steps_of(task)
    steps.student.load_state_dict(saved_weights(task.recipe.output), strict=False)
    return steps


def training(task, precision, gpu):
    """Padded on the device, as it is by default, against unpadded on the CPU."""
    steps, plain = trained(task), passes.steps_of(task, has_fixed_shapes=False)
    on_cpu = passes.with_weights_in(steps.student, DTYPES[precision]).train()
    on_gpu = passes.with_a_gpus_attention(copy.deepcopy(on_cpu))
    expected = [passes.forward_and_backward(on_cpu, plain.read(number)) for number in (1, 2)]
    batches = [steps.read(number) for number in (1, 2)]
    with gpu:
        on_gpu.to(gpu.device)
        gpu.reset()
        found = [passes.forward_and_backward(on_gpu, to_device(step, gpu.device)) for step in batches]
        # Once a pass, stock BERT looks whether its mask hides anything, and a causal model whether a row is packed.
        allowed = len(batches) if task.recipe.task in ("classify", "lm") else 0
        assert gpu.operations and len(gpu.waits) <= allowed, f"The host waits: {gpu.waits}"
        found = [{term: value.item() for term, value in terms.items()} for terms in found]
        gradients = [[p.grad.cpu().float() for p in one.parameters() if p.requires_grad] for one in (on_gpu, on_cpu)]
    for ours, theirs in zip(found, expected, strict=True):
        for term, value in theirs.items():
            assert_near(ours[term], value.item(), precision, term)
    assert_near(*(torch.cat([one.flatten() for one in each]) for each in gradients), precision, "gradients")


def assert_same_predictions(task, precision, gpu, predictor_on):
    split, predictions = task.data_spec.splits.validation, []
    records = JoinedReader(check_cache(task), split, task.student_spec.evaluation_fields(split))
    for device in (torch.device("cpu"), gpu.device):
        with gpu if device == gpu.device else nullcontext():
            predictions.append(evaluate(task, nullcontext(predictor_on(device)), split, records, join()).predictions)
    assert gpu.operations
    as_expected = pytest.approx if task.recipe.task == "lm" else lambda other, rel: other  # Its are sums of floats.
    same = np.mean([one == as_expected(other, rel=1e-4) for one, other in zip(*predictions, strict=True)])
    assert same == 1 or (precision == "bf16" and same >= 0.6), predictions  # Rounding may turn a close call.


def validation(task, precision, gpu):
    student = trained(task).student
    assert_same_predictions(task, precision, gpu, lambda device: copy.deepcopy(student).to(device).predictor())


def export(task, precision, gpu):
    """Of a student that has been on the device and back, as it has after a validation."""
    student, folders = trained(task).student, [Path(f"{task.recipe.output}-{precision}-{n}") for n in range(2)]
    student.export(folders[0])
    with gpu:
        student.to(gpu.device).cpu()
    student.export(folders[1])
    assert contents(folders[0]) == contents(folders[1])
    assert_same_predictions(task, precision, gpu, lambda device: task.student_spec.load_export(folders[1], device))


STAGES = {stage.__name__: stage for stage in (teacher, training, validation, export)}


def fault(arguments, stage, precision, planted=None):
    task = load_task(arguments[0], [*arguments[1:], f"train.precision={precision}"])
    if stage == "teacher" and "teacher.precision" in task.recipe.flat():
        task = load_task(arguments[0], [*arguments[1:], f"teacher.precision={precision}"])
    try:
        with mock.patch.object(losses, "nst", PLANTED[planted]) if planted else nullcontext():
            STAGES[stage](task, precision, SimulatedDevice())
    except Exception:
        return traceback.format_exc()
    return None


def faults(cases, folder):
    """For a test. Each case has the arguments of `fault`, for a recipe whose run is finished."""
    (folder / "cases.json").write_text(json.dumps(cases))
    path = ":".join([str(ROOT), str(ROOT / "benchmarks"), *sys.path])
    command = [sys.executable, "-m", __name__, folder / "cases.json"]
    launch(command, ON_CPU | {"PYTHONPATH": path}).ok()
    return json.loads((folder / "faults.json").read_text())


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[1]).with_name("faults.json").write_text(
        json.dumps({name: fault(*case) for name, case in cases.items()})
    )
