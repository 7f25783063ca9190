"""Every module's imports, those inside functions too, point down one list and form no cycle."""

import ast
import re
from graphlib import TopologicalSorter

import pytest

from dkd import api
from tests.launching import ROOT

LAYERS = "__main__ cli api review sweeps launch pipeline training tracking runs tasks codemix images cache task losses"
LAYERS = [*LAYERS.split(), "models", "standalone", "distributed", "config", "io", "reporting", "errors"]
ENGINES = {"deepspeed": "training launch", "accelerate": "training models distributed", "ray": "sweeps launch"}
ENGINES["mlflow"] = "tracking review"
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "dkd").rglob("*.py")
}


def imports_of(module):
    names = set()
    for node in ast.walk(ast.parse(PATHS[module].read_text())):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            each = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in PATHS else node.module for name in each}
    return names


IMPORTS = {module: imports_of(module) for module in PATHS if module != "dkd"}
EDGES = [(module, name) for module, names in IMPORTS.items() for name in names if name.startswith("dkd.")]


def layer(module):
    return module.split(".")[1]


def is_of_lm(module):
    return module.startswith("dkd.tasks.lm")


def test_the_lm_task_imports_only_the_public_interface():
    assert {name for module, name in EDGES if is_of_lm(module) and not is_of_lm(name)} == {"dkd.api"}
    sources = " ".join(PATHS[module].read_text() for module in PATHS if is_of_lm(module))
    assert set(re.findall(r"\bapi\.(\w+)", sources)) <= set(api.__all__)


def test_imports_point_down():
    assert set(map(layer, IMPORTS)) == set(LAYERS)
    inner = [edge for edge in EDGES if not is_of_lm(edge[0])]  # That task stands above the public interface.
    assert [edge for edge in inner if LAYERS.index(layer(edge[0])) > LAYERS.index(layer(edge[1]))] == []


def test_no_modules_import_each_other():
    assert set(TopologicalSorter(IMPORTS).static_order()) >= set(IMPORTS)


def test_only_the_command_line_names_a_task_and_no_task_another():
    outsiders = {
        module for module, name in EDGES if layer(name) == "tasks" and module.split(".")[:3] != name.split(".")[:3]
    }
    assert set(map(layer, outsiders)) == {"cli"}


def test_a_task_needs_nothing_of_the_trainer_or_its_ranks():
    used = {name for module, name in EDGES if layer(module) in ("tasks", "task") and layer(name) == "distributed"}
    assert used == {"dkd.distributed.workers"}


@pytest.mark.parametrize("library", ENGINES)
def test_each_engine_stays_in_its_packages(library):
    users = {layer(module) for module, names in IMPORTS.items() if library in {name.split(".")[0] for name in names}}
    assert users == set(ENGINES[library].split())


def test_the_manual_lists_the_packages_in_that_order():
    listed = re.findall(r"^\| `dkd/(\w+)(?:/|\.py)`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    assert listed == LAYERS[1:]
