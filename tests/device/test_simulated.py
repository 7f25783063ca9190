"""Each task's work on a simulated GPU equals that on the CPU, and no training pass makes the host wait."""

import pytest

from tests.device.conftest import VARIANTS
from tests.device.simulated import PLANTED, STAGES, faults

CASES = [(name, stage, precision) for name in VARIANTS for stage in STAGES for precision in ("fp32", "bf16")]


@pytest.fixture(scope="module")
def found(runs, tmp_path_factory):
    cases = {" ".join(case): [runs[case[0]], *case[1:]] for case in CASES}
    cases |= {fault: [runs["translation"], "training", "fp32", fault] for fault in PLANTED}
    return faults(cases, tmp_path_factory.mktemp("simulated"))


@pytest.mark.parametrize("case", list(map(" ".join, CASES)))
def test_the_device_equals_the_cpu(found, case):
    assert not found[case], found[case]


def test_a_planted_cpu_tensor_is_caught(found):
    assert "Expected all tensors to be on the same device: aten.add" in found["a CPU tensor"]


def test_a_planted_item_is_caught(found):
    assert (
        "The host waits: ['aten._local_scalar_dense.default at tasks/translation/models/student.py" in found["an item"]
    )
