"""Takes a recipe through the simulated device, and checks that it gives what the CPU does.

The device needs its own process, so this is a script: python -m tests.device.simulated CASES.json. It writes each
case's traceback, or null, to `faults.json` beside that file.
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
from dkd.tasks.lm.decoding.drafts import Request
from dkd.tasks.lm.decoding.sampling import Sampling
from dkd.tasks.lm.generation import ReplyWriter
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.translation import losses
from dkd.tasks.translation.data.teacher_targets import TAIL_ENTROPY
from dkd.training.evaluation import evaluate, validation_dtype
from dkd.training.loader import to_device
from tests.conftest import contents, saved_weights
from tests.launching import ON_CPU, ROOT, launch
from tests.tasks.lm.families import tiny_model

CPU = torch.device("cpu")
TOLERANCE = {"fp32": 2e-4, "bf16": 0.05}
LOGIT_ROUNDING = 0.03
"""A logit in bf16 may be off by this fraction of the largest logit."""
TIE = 0.05
"""Two answers whose logits are this near may change places in bf16."""
PLANTED = {
    "a CPU tensor": lambda student, teacher: (student - teacher + torch.zeros(1)).square().sum(),
    "an item": lambda student, teacher: (student - teacher).square().sum() + 0 * student.sum().item(),
}


def assert_near(actual, expected, precision, label):
    """Checks that the norm of the error is within the precision's tolerance, relative to the expected norm."""
    actual = np.asarray(actual, np.float64)
    expected = np.asarray(expected, np.float64)
    assert np.linalg.norm(actual - expected) <= TOLERANCE[precision] * np.linalg.norm(expected), label


def build_anew(task, columns, cache, device):
    """Builds the columns on the device, and takes no output from the caches of other devices beside this one."""
    settings = task.recipe.cache.model_copy(update={"reuse": False})
    build_columns(columns, cache, settings, replace(join(), device=device))


def cached_arrays(task, precision, device):
    """Builds the task's whole cache on the device. Returns each training array, flat and joined over the samples."""
    cache = CacheColumns(Path(f"{task.recipe.output}-{precision}-{device.type}"))
    build_anew(task, task.teacher_spec.columns(), cache, device)
    reader = JoinedReader(cache, "train", cache.stored_fields("train"))
    samples = reader.read(range(len(reader)))
    for sample in samples:
        # Rounding can tip a draw from the tail over to another token. That moves its share, but not the shares' sum.
        if TAIL_ENTROPY in sample.arrays:
            sample.arrays[TAIL_ENTROPY] = sample.arrays[TAIL_ENTROPY].sum(axis=1, dtype=np.float32)
    return {name: np.concatenate([sample.arrays[name].ravel() for sample in samples]) for name in samples[0].arrays}


def teacher(task, precision, gpu):
    """Compares the caches that the two devices build."""
    cpu_arrays = cached_arrays(task, precision, CPU)
    with gpu:
        gpu_arrays = cached_arrays(task, precision, gpu.device)
    assert gpu.operations and cpu_arrays and cpu_arrays.keys() == gpu_arrays.keys()

    for name in cpu_arrays:
        if name == "target_ids" and precision == "bf16":  # Rounding reorders those.
            continue
        assert_near(gpu_arrays[name], cpu_arrays[name], precision, name)


def trained(task):
    """Returns the task's steps, whose student has the weights of its finished run."""
    steps = passes.steps_of(task)
    steps.student.load_state_dict(saved_weights(task.recipe.output), strict=False)
    return steps


def flat_gradient(student):
    gradients = [parameter.grad for parameter in student.parameters() if parameter.requires_grad]
    return torch.cat([gradient.cpu().float().flatten() for gradient in gradients])


def training(task, precision, gpu):
    """Compares two steps on the device, padded as they are by default, with the same steps unpadded on the CPU."""
    padded_steps = trained(task)
    plain_steps = passes.steps_of(task, has_fixed_shapes=False)
    cpu_student = passes.with_weights_in(padded_steps.student, DTYPES[precision]).train()
    gpu_student = passes.with_a_gpus_attention(copy.deepcopy(cpu_student))
    cpu_terms = [passes.forward_and_backward(cpu_student, plain_steps.read(step)) for step in (1, 2)]

    batches = [padded_steps.read(step) for step in (1, 2)]
    with gpu:
        gpu_student.to(gpu.device)
        gpu.reset()
        gpu_terms = [passes.forward_and_backward(gpu_student, to_device(inputs, gpu.device)) for inputs in batches]
        # Once a pass, stock BERT looks whether its mask hides anything.
        allowed_waits = len(batches) if task.recipe.task == "classify" else 0
        assert gpu.operations and len(gpu.waits) <= allowed_waits, f"The host waits: {gpu.waits}"
        gpu_values = [{term: value.item() for term, value in terms.items()} for terms in gpu_terms]
        gpu_gradient = flat_gradient(gpu_student)

    for values, expected_terms in zip(gpu_values, cpu_terms, strict=True):
        for term, expected in expected_terms.items():
            assert_near(values[term], expected.item(), precision, term)
    assert_near(gpu_gradient, flat_gradient(cpu_student), precision, "gradients")


def assert_same_predictions(task, precision, gpu, predictor_on):
    """Checks that both devices predict alike, apart from 16 bits rounding their sums in another order."""
    split = task.data_spec.splits.validation
    records = JoinedReader(check_cache(task), split, task.student_spec.evaluation_fields(split))
    predictions = []
    logits = []
    for device in (CPU, gpu.device):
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
    """Returns a list that will collect the logits of each of the predictor's batches."""
    recorded = []
    predictor.network.register_forward_hook(lambda _, __, outputs: recorded.append(outputs.logits.float().cpu()))
    return recorded


def assert_same_answers_but_for_ties(on_cpu, on_gpu):
    """Checks two tensors of logits, as questions × answers. The device's answer must be the CPU's, or tie with it."""
    assert (on_gpu - on_cpu).abs().max() <= LOGIT_ROUNDING * on_cpu.abs().max()
    shortfall = on_cpu.max(dim=1).values - on_cpu.gather(1, on_gpu.argmax(dim=1, keepdim=True))[:, 0]
    assert shortfall.max() <= TIE, shortfall.max()


def validation(task, precision, gpu):
    """Compares predictions, with the weights in the type that a run on a GPU validates with."""
    student = trained(task).student
    dtype = validation_dtype(student, precision, gpu.device)
    assert task.recipe.task != "lm" or dtype == DTYPES[precision]
    passes.with_weights_in(student, dtype)
    assert_same_predictions(task, precision, gpu, lambda device: copy.deepcopy(student).to(device).predictor())


def export(task, precision, gpu):
    """Checks that a student's export is the same after it has been on the device, and predicts alike on both."""
    student = trained(task).student
    folder_before = Path(f"{task.recipe.output}-{precision}-0")
    folder_after = Path(f"{task.recipe.output}-{precision}-1")
    student.export(folder_before)
    with gpu:
        student.to(gpu.device).cpu()
    student.export(folder_after)

    assert contents(folder_before) == contents(folder_after)
    assert_same_predictions(task, precision, gpu, lambda device: task.student_spec.load_export(folder_after, device))


def generating(task, precision, gpu):
    """Checks that a translator generates on the device, in the teacher's precision, and with TF32 on."""
    column = next(column for column in task.teacher_spec.columns() if column.name.startswith("translations"))
    seen = set()

    def note(module, _):
        if isinstance(module, torch.nn.Linear):
            seen.add((module.weight.dtype, module.weight.device, torch.backends.cuda.matmul.allow_tf32))

    cache = CacheColumns(Path(f"{task.recipe.output}-generated-{precision}"))
    with gpu, torch.nn.modules.module.register_module_forward_pre_hook(note):
        build_anew(task, [column], cache, gpu.device)
    assert seen == {(DTYPES[precision], gpu.device, True)}
    assert not torch.backends.cuda.matmul.allow_tf32
    assert cache.manifests[column.name].ingredients.settings["teacher.precision"] == precision


def packing(task, precision, gpu):
    """Checks the gradient of packed batches under each of the simulated attention kernels."""
    with gpu:
        for name, case in speed.packing.errors(gpu.device, is_tiny=True).items():
            assert case["error"] <= case["tolerance"], (name, case)


def decoding(task, precision, gpu):
    """Checks that replies after a shared prefix are sampled on the device as they are on the CPU."""
    requests = [Request([*range(30, 60), *range(70, 71 + seed)], limit=6, seed=seed) for seed in range(4)]
    sampling = Sampling(temperature=1.0, top_p=0.9, top_k=40, repetition_penalty=1.2)
    model = CausalModel(tiny_model("gemma3_text"), "gemma", CPU).model

    def replies_on(device):
        writer = ReplyWriter(model.to(device), "gemma", [1], vocab_size=260, batch_tokens=30, device=device)
        assert writer.decoders.max_length
        return writer.generate(requests, sampling)

    cpu_replies = replies_on(CPU)
    with gpu:
        assert replies_on(gpu.device) == cpu_replies
    assert gpu.operations


STAGES = {stage.__name__: stage for stage in (teacher, training, validation, export)}
OTHER_CHECKS = {check.__name__: check for check in (generating, packing, decoding)}


def fault(arguments, stage, precision, planted=None):
    """Checks one stage of a finished run, perhaps with a `PLANTED` loss. Returns the traceback, or None."""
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
    """Runs the cases in a new process, and returns their faults. A case is the arguments of `fault`, as a list."""
    (folder / "cases.json").write_text(json.dumps(cases))
    path = ":".join([str(ROOT), str(ROOT / "benchmarks"), *sys.path])
    command = [sys.executable, "-m", __name__, folder / "cases.json"]
    launch(command, ON_CPU | {"PYTHONPATH": path}).ok()
    return json.loads((folder / "faults.json").read_text())


if __name__ == "__main__":
    cases_file = Path(sys.argv[1])
    fault_by_case = {name: fault(*case) for name, case in json.loads(cases_file.read_text()).items()}
    cases_file.with_name("faults.json").write_text(json.dumps(fault_by_case))
