"""Each task's work on a simulated GPU equals that on the CPU, and no training pass makes the host wait."""

import pytest

from tests.device.conftest import VARIANTS
from tests.device.simulated import PLANTED, STAGES, faults

CASES = [(name, stage, precision) for name in VARIANTS for stage in STAGES for precision in ("fp32", "bf16")]


@pytest.fixture(scope="module")
def found(runs, tmp_path_factory):
    cases = {" ".join(case): [runs[case[0]], *case[1:]] for case in CASES}
    cases |= {fault: [runs["translation"], "training", "fp32", fault] for fault in PLANTED}
    generating = [*runs["translation-word-level"], "teacher.beam=1", "data.max_pairs=20", "data.generated_weight=1"]
    cases |= {f"generating {kind}": [generating, "generating", kind] for kind in ("fp32", "bf16")}
    cases["packing"] = [runs["lm"], "packing", "fp32"]
    return faults(cases, tmp_path_factory.mktemp("simulated"))


@pytest.mark.parametrize("case", list(map(" ".join, CASES)))
def test_the_device_equals_the_cpu(found, case):
    assert not found[case], found[case]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_translator_generates_in_the_teachers_precision_with_tf32_on(found, precision):
    assert not found[f"generating {precision}"], found[f"generating {precision}"]


def test_each_variable_length_kernel_is_given_the_arguments_for_the_stock_gradient(found):
    assert not found["packing"], found["packing"]


def test_a_planted_cpu_tensor_is_caught(found):
    assert "Expected all tensors to be on the same device: aten.add" in found["a CPU tensor"]


def test_a_planted_item_is_caught(found):
    assert (
        "The host waits: ['aten._local_scalar_dense.default at tasks/translation/models/student.py" in found["an item"]
    )
