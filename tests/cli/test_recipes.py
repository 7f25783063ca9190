from pathlib import Path

import yaml

from dkd.config.files import SHIPPED
from dkd.sdk.registry import load_task
from tests.conftest import dkd


def test_every_shipped_file_is_listed_with_its_purpose():
    listed = dkd("recipes", "list", "--json").json
    assert sorted(SHIPPED / f"{name}.yaml" for name in listed) == sorted(SHIPPED.glob("*/*.yaml"))
    assert [name for name, purpose in listed.items() if not purpose.endswith(".")] == []


def test_a_recipe_is_shown_as_written_or_in_full():
    assert dkd("recipes", "show", "translation/demo").ok().out == (SHIPPED / "translation/demo.yaml").read_text()
    shown = yaml.safe_load(dkd("recipes", "show", "translation/demo", "train.lr=0.5", "tracking.uri=http://a:b@c").out)
    assert (shown["train"]["lr"], shown["student"]["width"], shown["tracking"]["uri"]) == (0.5, 192, "http://c")


def test_a_copy_is_the_same_recipe_and_an_edited_one_is_kept():
    assert dkd("recipes", "copy", "translation/demo").ok().out == "demo.yaml\n"
    assert load_task("demo.yaml").recipe == load_task("translation/demo").recipe
    Path("demo.yaml").write_text("mine")
    dkd("recipes", "copy", "translation/demo").refused("demo.yaml exists")
    assert Path("demo.yaml").read_text() == "mine"
