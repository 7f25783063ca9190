"""How recipe files and overrides are read, and which mistakes in them are refused."""

from pathlib import Path

import pytest

from dkd.config.files import shipped_names, to_yaml
from dkd.sdk.registry import load_task
from tests.conftest import dkd


def recipe(*overrides, name="translation/smoke"):
    return load_task(name, overrides).recipe


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_recipe_survives_being_written_and_read(name):
    original = recipe("output=a ${b 'c' #d", "teacher.model=no", "tracking.experiment=1e3", name=name)
    Path("copy.yaml").write_text(to_yaml(original))
    assert recipe(name="copy.yaml") == original


def test_overrides_are_read_by_their_keys_type():
    changed = recipe("train.lr=1e-4", "output=007", "data.source=no", "data.test=[a, b]", "student.nst_head=true")
    assert (changed.train.lr, changed.output.name, changed.data.source) == (1e-4, "007", "no")
    assert (changed.data.test, changed.student.nst_head) == (["a", "b"], True)
    assert recipe("data.test=a").data.test == ["a"]
    assert recipe("train.betas=0.8,0.9").train.betas == (0.8, 0.9)


def test_steps_and_epochs_clear_each_other():
    assert (recipe("train.epochs=2").train.steps, recipe("train.epochs=2").train.epochs) == (None, 2)
    assert recipe("train.steps=5", name="translation/demo").train.epochs is None


def test_a_file_with_a_base_a_bom_and_crlf():
    Path("mine.yaml").write_bytes(
        "base: translation/smoke\r\ntrain:\r\n  lr: 1e-4\r\n  epochs: 2\r\n".encode("utf-8-sig")
    )
    assert recipe(name="mine.yaml") == recipe("train.lr=0.0001", "train.epochs=2")


@pytest.mark.parametrize(
    ("override", "phrases"),
    [
        ("train.step=3", ["unknown key train.step", "Did you mean train.steps?"]),
        ("lr=3", ["Did you mean train.lr?"]),
        ("train=3", ["train is a section"]),
        ("train.steps=many", ["the overrides: train.steps is 'many'", "integer"]),
        ("train.steps=1.5", ["train.steps", "integer"]),
        ("train.lr=nan", ["train.lr", "finite"]),
        ("loss.nst=-1", ["loss.nst", "greater than or equal to 0"]),
        ("train.zero_stage=4", ["train.zero_stage", "less than or equal to 3"]),
        ("train.precision=half", ["train.precision", "'bf16'"]),
        ("student.heads=5", ["multiple of student.heads"]),
        ("data.test=../x", ["data.test"]),
        ("output=", ["output", "should name a folder"]),
        ("output=s3://bucket/run", ["output", "not a URL"]),
        ("task=speech", ["Set it to one of: ", "translation, vqa"]),
        ("steps", ["Write key=value"]),
    ],
)
def test_a_bad_override_is_refused(override, phrases):
    dkd("train", "translation/smoke", override).refused(*phrases)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"base: translation/smoke\ntrain:\n  stpes: 3\n", "unknown key train.stpes. Did you mean train.steps?"),
        (b"base: translation/smoke\ntrain:\n  steps: true\n", "train.steps is 'true'"),
        (b"base: translation/smoke\nseed: 1\nseed: 2\n", "line 3: seed is set twice"),
        (b"task: translation\n", "output is not set"),
        (b"task: [translation\n", "line 2"),
        (b"- a\n", "keys and values"),
        (b"7\n", "keys and values"),
        (b"", "keys and values"),
        (b"seed: 1", "`task` is None"),
        (b"base: mine.yaml\n", "based on itself"),
        (b"# M\xe4dchen\n", "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_name(content, phrase):
    Path("mine.yaml").write_bytes(content)
    dkd("cache", "mine.yaml").refused("mine.yaml", phrase)


def test_an_unknown_recipe_lists_the_shipped_ones():
    dkd("run", "translation/smok").refused("translation/smoke")
