"""Outside packages add commands to `dkd`, and a faulty one is left out without taking `dkd` down."""

import os
import sys
from pathlib import Path

import pytest

from tests.launching import DKD, ON_CPU, launch

PYPROJECT = """
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "{name}"
version = "0.1.0"

[project.entry-points."dkd.commands"]
{entry_name} = "{name}:commands"

[tool.hatch.build.targets.wheel]
only-include = ["{name}.py"]
"""
PREAMBLE = """
import os
from pathlib import Path
import typer
from dkd.api import Commands, JsonFlag, RanksOption, print_result, start_ranks
app = typer.Typer()
"""
SOUND_PLUGIN = """
print("A banner on import.")

@app.command()
def count(text: str, ranks: RanksOption = 1, as_json: JsonFlag = False):
    start_ranks(ranks)
    Path(f"rank-{os.environ.get('RANK')}").write_text(text)
    print_result({"words": len(text.split())}, as_json=as_json)

def write_sample(folder):
    folder.mkdir(parents=True)
    (folder / "words.txt").write_text("a b")
    return [folder / "words.txt"]

commands = Commands(main=app, data=app, score=app, write_sample=write_sample)
"""
FAULTY_PLUGINS = {
    "cannot_import": "import a_library_that_is_missing",
    "exits_on_import": "raise SystemExit('no licence')",
    "lacks_the_name": "",
    "has_a_bare_app": "commands = app",
    "has_a_bad_signature": "@app.command()\ndef odd(value: int | str): ...\ncommands = Commands(main=app)",
    "claims_train": "@app.command()\ndef train(): print('mine')\ncommands = Commands(main=app)",
    "claims_a_group": "@app.command()\ndef data(): print('mine')\ncommands = Commands(main=app)",
    "claims_a_tasks_score": "@app.command()\ndef vqa(): print('mine')\ncommands = Commands(score=app)",
    "claims_an_entry_name": "commands = Commands()",
    "hides_no_corpora": "commands = Commands(corpora=lambda: 1 / 0)",
    "claims_a_corpus": "commands = Commands(corpora=lambda: {'multi30k': None, 'fresh': None})",
}
ENTRY_NAMES = {"claims_an_entry_name": "lm"}


def install(folder, sources):
    """Installs a package for each source with pip, and returns an environment in which dkd finds them."""
    for name, source in sources.items():
        package = folder / name
        package.mkdir()
        (package / f"{name}.py").write_text(PREAMBLE + source)
        (package / "pyproject.toml").write_text(PYPROJECT.format(name=name, entry_name=ENTRY_NAMES.get(name, name)))

    site = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    launch([*pip, "--target", site, *(folder / name for name in sources)]).ok()
    python_path = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    return ON_CPU | {"PYTHONPATH": os.pathsep.join(python_path)}


@pytest.fixture(scope="module")
def with_sound_plugin(tmp_path_factory):
    return install(tmp_path_factory.mktemp("sound"), {"words": SOUND_PLUGIN})


@pytest.fixture(scope="module")
def with_faulty_plugins(tmp_path_factory):
    return install(tmp_path_factory.mktemp("faulty"), FAULTY_PLUGINS | {"words": SOUND_PLUGIN})


@pytest.mark.parametrize("group", [[], ["data"], ["score"]])
def test_a_package_adds_a_command(with_sound_plugin, group):
    outcome = launch([*DKD, *group, "count", "a b c", "--json"], with_sound_plugin)
    assert outcome.json == {"words": 3}
    assert "warning" not in outcome.err


def test_its_command_runs_again_on_each_rank_and_prints_once(with_sound_plugin):
    outcome = launch([*DKD, "count", "--ranks=2", "--", "-a $b"], with_sound_plugin).ok()
    assert outcome.out == "words 2\n"
    assert {path.name: path.read_text() for path in Path().glob("rank-*")} == {"rank-0": "-a $b", "rank-1": "-a $b"}


def test_its_sample_is_written_beside_those_of_dkds_tasks(with_sound_plugin):
    files = launch([*DKD, "data", "sample", "samples", "--json"], with_sound_plugin).json["files"]
    assert {Path(file).parts[1] for file in files} == {"lm", "translation", "vqa", "words"}


def test_each_faulty_plugin_is_named_with_its_fault_and_the_others_work(with_faulty_plugins):
    outcome = launch([*DKD, "count", "a b", "--json"], with_faulty_plugins)
    assert outcome.json == {"words": 2}
    assert "Traceback" not in outcome.err

    faults = {
        "cannot_import": "No module named 'a_library_that_is_missing'",
        "exits_on_import": "SystemExit: no licence",
        "lacks_the_name": "has no attribute 'commands'",
        "has_a_bare_app": "should be a dkd.api.Commands, and is a Typer",
        "has_a_bad_signature": "Union",
        "claims_train": "`dkd train` is already a command of dkd",
        "claims_a_group": "`dkd data` is already a command of dkd",
        "claims_a_tasks_score": "`dkd score vqa` is already a command of dkd",
        "claims_an_entry_name": "entry point called lm",
    }
    warnings = [line for line in outcome.err.splitlines() if line.startswith("warning: ")]
    assert len(warnings) == len(faults)
    for package, fault in faults.items():
        assert any(f"package {package} are left out" in line and fault in line for line in warnings), package


def test_dkd_keeps_the_names_that_a_plugin_claims(with_faulty_plugins):
    assert "Train the student" in launch([*DKD, "train", "--help"], with_faulty_plugins).ok().out
    assert "VQA accuracy" in launch([*DKD, "score", "vqa", "--help"], with_faulty_plugins).ok().out


def test_a_fault_in_one_plugins_corpora_hides_no_others(with_faulty_plugins):
    outcome = launch([*DKD, "data", "get", "no-such-corpus"], with_faulty_plugins)
    outcome.refused("Choose one of: multi30k", "fresh")
    assert "The corpora of hides_no_corpora are left out (ZeroDivisionError" in outcome.err
    assert "The corpus multi30k of claims_a_corpus is left out" in outcome.err
