"""The commands that list, show and copy the shipped files."""

from collections import Counter
from pathlib import Path

import yaml

from dkd.config.files import SHIPPED_FOLDER
from dkd.config.shipped import GROUPS
from dkd.sdk.registry import load_task
from tests.conftest import dkd


def test_every_shipped_file_is_listed_with_its_purpose():
    listed = dkd("recipes", "list", "--json").json
    assert sorted(SHIPPED_FOLDER / f"{name}.yaml" for name in listed) == sorted(SHIPPED_FOLDER.glob("*/*.yaml"))
    assert [name for name, purpose in listed.items() if not purpose.endswith(".")] == []


def test_every_shipped_file_declares_one_known_group():
    for path in SHIPPED_FOLDER.glob("*/*.yaml"):
        declarations = [line for line in path.read_text().splitlines() if line.startswith("# group:")]
        assert declarations in [[f"# group: {group}"] for group in GROUPS], path


def test_the_list_begins_with_one_or_two_recipes_for_each_job():
    paragraphs = dkd("recipes", "list").ok().out.strip().split("\n\n")
    names_by_heading = {}
    for paragraph in paragraphs:
        heading, *lines = paragraph.splitlines()
        names_by_heading[heading.removesuffix(":")] = [line.split()[0] for line in lines]

    assert next(iter(names_by_heading)) == GROUPS["start"]
    starters_by_folder = Counter(name.partition("/")[0] for name in names_by_heading[GROUPS["start"]])
    assert starters_by_folder == {"translation": 2, "vqa": 2, "lm": 2, "sweeps": 1}
    assert "vqa/paper" in names_by_heading[GROUPS["results"]]
    assert "lm/smoke" in names_by_heading[GROUPS["smoke"]]
    all_names = [name for names in names_by_heading.values() for name in names]
    assert sorted(all_names) == list(dkd("recipes", "list", "--json").json)


def test_a_recipe_is_shown_as_written_or_in_full():
    assert dkd("recipes", "show", "translation/demo").ok().out == (SHIPPED_FOLDER / "translation/demo.yaml").read_text()
    shown = yaml.safe_load(dkd("recipes", "show", "translation/demo", "train.lr=0.5", "tracking.uri=http://a:b@c").out)
    assert (shown["train"]["lr"], shown["student"]["width"], shown["tracking"]["uri"]) == (0.5, 192, "http://c")


def test_a_copy_is_the_same_recipe_and_an_edited_one_is_kept():
    assert dkd("recipes", "copy", "translation/demo").ok().out == "demo.yaml\n"
    assert load_task("demo.yaml").recipe == load_task("translation/demo").recipe
    Path("demo.yaml").write_text("mine")
    dkd("recipes", "copy", "translation/demo").refused("demo.yaml exists")
    assert Path("demo.yaml").read_text() == "mine"
