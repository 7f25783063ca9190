"""Checks that each private name of torch that dkd uses still exists, and does what its wrapper says."""

import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from dkd import torch_internals

ROOT = Path(__file__).parents[1]


class Recorder(torch_internals.TorchDispatchMode):
    """Records the operators that run while it is active."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operators.append(function.overloadpacket)
        return function(*args, **kwargs or {})


def test_torch_is_bounded_above_and_the_installed_version_is_within_the_bounds():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    versions = {requirement.name: requirement.specifier for requirement in map(Requirement, dependencies)}
    assert any(bound.operator == "<" for bound in versions["torch"])
    assert str(torch.__version__) in versions["torch"]


def test_importing_it_loads_no_more_of_torch():
    program = (
        "import sys, torch; before = set(sys.modules); import dkd.torch_internals; "
        "print([name for name in set(sys.modules) - before if name.startswith('torch')])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True, cwd=ROOT)
    assert result.stdout.strip() == "[]"


def test_pytree_functions_walk_nested_containers():
    tree = {"a": (1, [2.0]), "b": 3}
    leaves, structure = torch_internals.tree_flatten(tree)
    assert leaves == torch_internals.tree_leaves(tree) == [1, 2.0, 3]
    assert torch_internals.tree_unflatten(leaves, structure) == tree
    assert torch_internals.tree_map_only(int, str, tree) == {"a": ("1", [2.0]), "b": "3"}


@pytest.mark.filterwarnings("ignore:Can't")
def test_hardware_can_be_probed():
    assert isinstance(torch_internals.cpu_has_bf16(), bool)
    assert isinstance(torch_internals.cpu_has_amx(), bool)
    with suppress(OSError):
        assert isinstance(torch_internals.count_gpus_with_nvml(), int)


def test_every_kind_of_batch_norm_is_recognized():
    assert torch_internals.is_batch_norm(nn.BatchNorm2d(2))
    assert torch_internals.is_batch_norm(nn.SyncBatchNorm(2))
    assert not torch_internals.is_batch_norm(nn.LayerNorm(2))


def test_a_modules_tensors_are_converted_without_those_of_its_submodules():
    module = nn.Linear(2, 2)
    module.child = nn.Linear(2, 2)
    torch_internals.apply_to_direct_tensors(module, torch.Tensor.double)
    assert module.weight.dtype == torch.float64
    assert module.child.weight.dtype == torch.float32


def test_a_hooks_handle_refers_to_one_of_its_modules_tables():
    module = nn.Identity()
    handles = [module.register_forward_pre_hook(print), module.register_forward_hook(print)]
    tables = torch_internals.forward_hook_tables(module)
    assert [id(handle.hooks_dict_ref()) for handle in handles] == [id(table) for table in tables]


def test_the_compilers_options_exist():
    # It runs in another process because the options are global. torch refuses to set one that it does not know.
    program = "from dkd.torch_internals import configure_compiler; configure_compiler(recompile_limit=3)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def test_a_dispatch_mode_sees_conversions_unless_it_is_suspended():
    tensor = torch.ones(2)
    with Recorder() as recorder:
        tensor.double()
        tensor.clone()
        with torch_internals.without_dispatch_modes():
            tensor.exp()
    assert set(recorder.operators) == torch_internals.CLONING_OPERATORS


def test_mutated_arguments_are_found_by_position_and_by_name():
    target = torch.ones(2)
    source = torch.ones(2)
    add = torch.ops.aten.add
    assert torch_internals.mutated_arguments(add.Tensor, (target, source), {}) == []
    assert torch_internals.mutated_arguments(torch.ops.aten.add_.Tensor, (target, source), {})[0] is target
    assert torch_internals.mutated_arguments(add.out, (source, source), {"out": target})[0] is target


def test_a_subclasss_override_can_be_skipped():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise AssertionError("The override ran.")

    tensor = torch.ones(2).as_subclass(Refusing)
    with torch_internals.without_subclass_overrides():
        assert tensor.sum() == 2


@pytest.mark.parametrize("has_mask", [False, True])
def test_cpu_flash_attention_equals_the_public_function(has_mask):
    query, key, value = (torch.randn(1, 2, 5, 8, requires_grad=True) for _ in range(3))
    mask = torch.randn(1, 1, 5, 5) if has_mask else None
    grad_output = torch.randn(1, 2, 5, 8)
    expected = scaled_dot_product_attention(query, key, value, mask, is_causal=not has_mask, scale=0.3)
    expected_gradients = torch.autograd.grad(expected, (query, key, value), grad_output)

    kernel = torch_internals.CpuFlashAttention
    with torch.no_grad():
        output, logsumexp = kernel.forward(query, key, value, mask, 0.3)
        gradients = kernel.backward(grad_output, query, key, value, output, logsumexp, mask, 0.3)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(gradients, expected_gradients)


def test_the_gpus_efficient_kernel_takes_these_arguments():
    # The meta device checks the call and the shapes without a GPU. tests/device checks the values.
    states = torch.empty(7, 2, 8, device="meta")
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    assert torch_internals.varlen_efficient_attention(states, states, states, offsets, 4).shape == (7, 2, 8)
