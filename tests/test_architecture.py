import ast

import pytest

from tests.launching import ROOT

ENGINES = ("deepspeed", "accelerate", "mlflow", "ray")
ABOVE_A_TASK = ("dkd.cli", "dkd.review", "dkd.cluster", "dkd.training", "dkd.cache", "dkd.ranks", *ENGINES)
FORBIDDEN = {
    "cache": ("dkd.cli", "dkd.review", "dkd.cluster", "dkd.training", "dkd.tasks"),
    "training": ("dkd.cli", "dkd.review", "dkd.cluster", "dkd.tasks"),
    "cluster": ("dkd.cli", "dkd.review", "dkd.tasks"),
    "review": ("dkd.cli", "dkd.tasks"),
    "tasks": (*ABOVE_A_TASK, "dkd.plugin"),
    "plugin": (*ABOVE_A_TASK, "dkd.tasks"),
}
ALLOWED = {"plugin": ("dkd.cache.format.", "dkd.cache.fingerprint.")}  # To find a cache by what it was made from.


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_one_way(package):
    imported = set()
    for path in (ROOT / "dkd" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    imported = {name for name in imported if not name.startswith(ALLOWED.get(package, ()))}
    assert imported
    assert [name for name in imported if name.startswith(FORBIDDEN[package])] == []
