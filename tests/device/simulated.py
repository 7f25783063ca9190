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
import speed.packing
import torch
from speed import passes
from speed.simulated_device import SimulatedDevice

from dkd.cache.build import build_columns
from dkd.cache.joined import CacheColumns, JoinedReader, check_cache
from dkd.distributed.ranks import join
from dkd.sdk.nn.precision import DTYPES
from dkd.sdk.registry import load_task
from dkd.tasks.translation import losses
from dkd.training.evaluation import evaluate, validation_dtype
from dkd.training.loader import to_device
from tests.conftest import contents, saved_weights
from tests.launching import ON_CPU, ROOT, launch

TOLERANCE = {"fp32": 2e-4, "bf16": 0.05}
LOGIT_ROUNDING = 0.03
"""In bf16, of the largest logit."""
TIE = 0.05
"""Two answers whose logits are this near may change places in bf16."""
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
        # Once a pass, stock BERT looks whether its mask hides anything.
        allowed = len(batches) if task.recipe.task == "classify" else 0
        assert gpu.operations and len(gpu.waits) <= allowed, f"The host waits: {gpu.waits}"
        found = [{term: value.item() for term, value in terms.items()} for terms in found]
        gradients = [[p.grad.cpu().float() for p in one.parameters() if p.requires_grad] for one in (on_gpu, on_cpu)]
    for ours, theirs in zip(found, expected, strict=True):
        for term, value in theirs.items():
            assert_near(ours[term], value.item(), precision, term)
    assert_near(*(torch.cat([one.flatten() for one in each]) for each in gradients), precision, "gradients")


def assert_same_predictions(task, precision, gpu, predictor_on):
    """They are equal, but where 16 bits round the two devices' sums in another order."""
    split = task.data_spec.splits.validation
    records = JoinedReader(check_cache(task), split, task.student_spec.evaluation_fields(split))
    predictions, logits = [], []
    for device in (torch.device("cpu"), gpu.device):
        with gpu if device == gpu.device else nullcontext():
            predictor = predictor_on(device)
            logits.append(recorded_logits(predictor) if task.recipe.task == "vqa" else [])
            predictions.append(evaluate(task, nullcontext(predictor), split, records, join()).predictions)
    assert gpu.operations

    if task.recipe.task == "lm":
        for on_cpu, on_gpu in zip(*predictions, strict=True):
            assert on_gpu["tokens"] == on_cpu["tokens"]
            for key in ("nll", "kl"):
                assert_near(on_gpu[key], on_cpu[key], precision, key)
            assert abs(on_gpu["agreed"] - on_cpu["agreed"]) <= (precision == "bf16")
    elif task.recipe.task == "vqa" and precision == "bf16":
        assert_same_answers_but_for_ties(*map(torch.cat, logits))
    else:
        assert predictions[0] == predictions[1]


def recorded_logits(predictor):
    recorded = []
    predictor.network.register_forward_hook(lambda _, __, outputs: recorded.append(outputs.logits.float().cpu()))
    return recorded


def assert_same_answers_but_for_ties(on_cpu, on_gpu):
    assert (on_gpu - on_cpu).abs().max() <= LOGIT_ROUNDING * on_cpu.abs().max()
    shortfall = on_cpu.max(dim=1).values - on_cpu.gather(1, on_gpu.argmax(dim=1, keepdim=True))[:, 0]
    assert shortfall.max() <= TIE, shortfall.max()


def validation(task, precision, gpu):
    """With the weights in the type that a run on a GPU validates with."""
    student = trained(task).student
    dtype = validation_dtype(student, precision, gpu.device)
    assert task.recipe.task != "lm" or dtype == DTYPES[precision]
    passes.with_weights_in(student, dtype)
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


def generating(task, precision, gpu):
    column = next(column for column in task.teacher_spec.columns() if column.name.startswith("translations"))
    seen = set()

    def note(module, _):
        if isinstance(module, torch.nn.Linear):
            seen.add((module.weight.dtype, module.weight.device, torch.backends.cuda.matmul.allow_tf32))

    cache = CacheColumns(Path(f"{task.recipe.output}-generated-{precision}"))
    with gpu, torch.nn.modules.module.register_module_forward_pre_hook(note):
        build_columns([column], cache, task.recipe.cache, replace(join(), device=gpu.device))
    assert seen == {(DTYPES[precision], gpu.device, True)}
    assert not torch.backends.cuda.matmul.allow_tf32
    assert cache.manifests[column.name].ingredients.settings["teacher.precision"] == precision


def packing(task, precision, gpu):
    with gpu:
        for name, case in speed.packing.errors(gpu.device, is_tiny=True).items():
            assert case["error"] <= case["tolerance"], (name, case)


STAGES = {stage.__name__: stage for stage in (teacher, training, validation, export)}
OTHER_CHECKS = {check.__name__: check for check in (generating, packing)}


def fault(arguments, stage, precision, planted=None):
    task = load_task(arguments[0], [*arguments[1:], f"train.precision={precision}"])
    if stage in ("teacher", "generating") and "teacher.precision" in task.recipe.flat():
        task = load_task(arguments[0], [*arguments[1:], f"teacher.precision={precision}"])
    try:
        with mock.patch.object(losses, "nst", PLANTED[planted]) if planted else nullcontext():
            (STAGES | OTHER_CHECKS)[stage](task, precision, SimulatedDevice())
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
