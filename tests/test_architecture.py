"""Checks the imports of every module, those inside functions too. No rule here has an exception."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from dkd import api
from tests.launching import ROOT

LAYERS = [
    "__main__",
    "cli",
    "tasks",
    "api",
    "commands",
    "review",
    "sweeps",
    "launch",
    "pipeline",
    "training",
    "sharding",
    "tracking",
    "runs",
    "codemix",
    "translate",
    "images",
    "cache",
    "sdk",
    "standalone",
    "weights",
    "distributed",
    "config",
    "io",
    "reporting",
    "torch_internals",
    "errors",
]
"""A module may import from its own layer, and from those after it."""
TASK_LIBRARIES = {"codemix", "translate", "images", "standalone"}
ENGINE_LAYERS = {
    "deepspeed": {"sharding", "launch"},
    "accelerate": {"sharding", "weights", "distributed"},
    "ray": {"sweeps", "launch"},
    "mlflow": {"tracking", "review"},
}


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


PATHS = {module_name(path): path for path in (ROOT / "dkd").rglob("*.py")}


def imports_in(path):
    """Returns the names of the modules that a file imports."""
    modules = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0 or path.parent.name == "standalone", f"{path} has a relative import."
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                modules.add(submodule if submodule in PATHS else node.module or ".")
    return modules


IMPORTS = {module: imports_in(path) for module, path in PATHS.items() if module != "dkd"}
EDGES = []
for importer, imported_modules in IMPORTS.items():
    EDGES += [(importer, imported) for imported in imported_modules if imported.startswith("dkd.")]


def layer(module):
    return module.split(".")[1]


def is_in_same_task(first, second):
    return layer(first) == "tasks" and first.split(".")[:3] == second.split(".")[:3]


def test_imports_point_down():
    assert {layer(module) for module in IMPORTS} == set(LAYERS)
    upward = [edge for edge in EDGES if LAYERS.index(layer(edge[0])) > LAYERS.index(layer(edge[1]))]
    assert upward == []


def test_no_modules_import_each_other():
    assert set(TopologicalSorter(IMPORTS).static_order()) >= set(IMPORTS)


def test_a_task_imports_only_itself_the_public_interface_and_the_libraries():
    used_layers = set()
    for importer, imported in EDGES:
        if layer(importer) == "tasks" and not is_in_same_task(importer, imported):
            used_layers.add(layer(imported))
    assert used_layers == {"api"} | TASK_LIBRARIES


def test_nothing_outside_a_task_imports_it():
    assert [edge for edge in EDGES if layer(edge[1]) == "tasks" and not is_in_same_task(*edge)] == []


def test_tasks_and_examples_use_only_the_names_that_are_public():
    used_names = set()
    for path in [*(ROOT / "dkd/tasks").rglob("*.py"), *(ROOT / "examples").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module == "dkd.api":
                used_names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "api":
                used_names.add(node.attr)
    assert "Task" in used_names
    assert used_names <= set(api.__all__)


def test_the_examples_import_nothing_else_of_dkd():
    imported = set()
    for path in (ROOT / "examples").rglob("*.py"):
        imported |= imports_in(path)
    assert {module for module in imported if module.split(".")[0] == "dkd"} == {"dkd.api"}


def test_the_code_in_an_export_imports_nothing_else_of_dkd():
    assert [edge for edge in EDGES if layer(edge[0]) == "standalone" and layer(edge[1]) != "standalone"] == []


@pytest.mark.parametrize("library", ENGINE_LAYERS)
def test_each_engine_stays_in_its_packages(library):
    users = set()
    for module, imported_modules in IMPORTS.items():
        if any(imported.split(".")[0] == library for imported in imported_modules):
            users.add(layer(module))
    assert users == ENGINE_LAYERS[library]


def test_the_command_line_and_a_program_that_runs_recipes_start_without_torch():
    script = (
        "import sys; from dkd.api import UserError, run; from dkd.cli.app import main\n"
        "try: main(['--help'])\n"
        "except SystemExit: print('torch' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "translate" in output
    assert output.splitlines()[-1] == "False"


def test_the_manual_lists_the_packages_in_that_order():
    page = (ROOT / "docs/reference/architecture.md").read_text()
    listed = re.findall(r"^\| `dkd/(\w+)(?:/|\.py)`", page, re.MULTILINE)
    assert listed == LAYERS[1:]
