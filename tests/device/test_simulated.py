"""Each task's work on a simulated GPU equals that on the CPU, and no training pass makes the host wait."""

from itertools import product

import pytest

from tests.device.conftest import VARIANTS
from tests.device.simulated import PLANTED, STAGES, faults
from tests.launching import ALL

MAIN_VARIANTS = ("translation", "retrieval", "vqa", "lm", "blip")
USUAL_CASES = {
    *product(VARIANTS, ["training"], ["bf16"]),
    *product(MAIN_VARIANTS, ["training"], ["fp32"]),
    *product(MAIN_VARIANTS, STAGES, ["bf16"]),
}
CASES = [case for case in product(VARIANTS, STAGES, ("fp32", "bf16")) if ALL or case in USUAL_CASES]


@pytest.fixture(scope="module")
def fault_by_case(runs, tmp_path_factory):
    """Runs every case in one process, and gives each case's traceback, or None where it passed."""
    cases = {}
    for name, stage, precision in CASES:
        cases[f"{name} {stage} {precision}"] = [runs[name], stage, precision]
    for planted_fault in PLANTED:
        cases[planted_fault] = [runs["translation"], "training", "fp32", planted_fault]

    generating = [*runs["translation-word-level"], "teacher.beam=1", "data.max_pairs=20", "data.generated_weight=1"]
    for precision in ("fp32", "bf16"):
        cases[f"generating {precision}"] = [generating, "generating", precision]
    cases["packing"] = [runs["lm"], "packing", "fp32"]
    cases["decoding"] = [runs["lm"], "decoding", "fp32"]
    return faults(cases, tmp_path_factory.mktemp("simulated"))


@pytest.mark.parametrize("case", list(map(" ".join, CASES)))
def test_the_device_equals_the_cpu(fault_by_case, case):
    assert not fault_by_case[case], fault_by_case[case]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_translator_generates_in_the_teachers_precision_with_tf32_on(fault_by_case, precision):
    assert not fault_by_case[f"generating {precision}"], fault_by_case[f"generating {precision}"]


def test_each_variable_length_kernel_is_given_the_arguments_for_the_stock_gradient(fault_by_case):
    assert not fault_by_case["packing"], fault_by_case["packing"]


def test_replies_are_sampled_on_the_device_as_on_the_cpu(fault_by_case):
    assert not fault_by_case["decoding"], fault_by_case["decoding"]


def test_a_planted_cpu_tensor_is_caught(fault_by_case):
    assert "Expected all tensors to be on the same device: aten.add" in fault_by_case["a CPU tensor"]


def test_a_planted_item_is_caught(fault_by_case):
    assert (
        "The host waits: ['aten._local_scalar_dense.default at tasks/translation/models/student.py"
        in fault_by_case["an item"]
    )
