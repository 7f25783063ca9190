"""Caches that dkd 0.2 wrote wrongly are not trained on in silence, and its others open as they did."""

import json
import shutil
from pathlib import Path

import pytest

from tests.conftest import column, contents, dkd
from tests.formats.write import LORA_ON_A_BASE, MORE, REWRITING, chats_recipe, translations_recipe


def unpack(name):
    """Unpacks an archive of caches that dkd 0.2 wrote wrongly into the current folder."""
    shutil.unpack_archive(Path(__file__).parent / f"2/faulty-{name}.tar.xz", ".", filter="data")


def run(command, recipe, *overrides):
    """Runs a command for one step of a new run. Its messages are unwrapped, so that phrases can be looked for."""
    if "data.holdout=1" in recipe:  # The caches of chats hold out their first row, and a new run would not.
        recipe = [*recipe, "data.holdout_by=first"]
    outcome = dkd(command, *recipe, "train.steps=1", "output=new", *overrides, "--ranks=1")
    outcome.err = " ".join(outcome.err.split())
    return outcome


@pytest.mark.parametrize("name", ["sound", "metadata", "turns"])
def test_a_sound_cache_of_chats_is_used_as_it_is(name):
    unpack("chats")
    before = contents(Path("caches"))
    assert "dkd 0.2" not in run("run", chats_recipe(name)).ok().err
    after = contents(Path("caches"))
    assert before.items() <= after.items()
    assert all("/predictions-" in path for path in after.keys() - before.keys())  # The teacher's row needs those.
    assert "⟦Two.<|end|>⟧" in dkd("inspect", f"caches/{name}").ok().out


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("weight", "other examples than its corpus gives now"),
        ("reasoning", "cannot write this chat's reasoning"),
        ("spelled", "other tokens, or others in the loss, than"),
        ("leak", "hold a scored turn"),
    ],
)
def test_a_faulty_cache_of_chats_is_refused_with_its_cause(name, cause):
    unpack("chats")
    before = contents(Path("caches"))
    for command in ("run", "train"):
        run(command, chats_recipe(name)).refused("dkd 0.2", cause, "cache.dir")
    assert contents(Path("caches")) == before


def test_a_new_folder_beside_a_faulty_cache_does_not_link_to_its_fault():
    unpack("chats")
    assert "dkd 0.2" not in run("run", chats_recipe("spelled"), "cache.dir=caches/new").ok().err


def test_chats_whose_earlier_turns_were_rewritten_are_trained_on_with_a_warning():
    unpack("chats")
    assert "as the template writes them later" in run("run", chats_recipe("turns"), *REWRITING).ok().err


@pytest.mark.parametrize(
    ("name", "overrides", "is_repaired"), [("sound", [], True), ("spelled", [], False), ("turns", REWRITING, False)]
)
def test_a_shard_is_repaired_only_if_the_teachers_targets_still_fit_it(name, overrides, is_repaired):
    unpack("chats")
    next(Path("caches", "rewriting" if overrides else name).glob("tokens-*.train/*.tar")).unlink()
    outcome = run("run", chats_recipe(name), *overrides)
    if is_repaired:
        outcome.ok()
    else:
        outcome.refused("cannot be finished or repaired")


def test_without_its_corpus_a_cache_of_chats_is_stderr_to_be_unchecked():
    unpack("chats")
    shutil.rmtree("chats")
    assert "cannot be checked here" in run("train", chats_recipe("weight")).ok().err


def test_a_run_that_has_begun_on_a_faulty_cache_resumes_with_a_warning():
    unpack("chats")
    shutil.move("chats", "aside")
    run("train", chats_recipe("weight")).ok()
    shutil.move("aside", "chats")
    assert "other examples" in run("run", chats_recipe("weight"), "train.steps=2").ok().err


def test_lora_on_a_base_model_resumes_as_it_began():
    unpack("chats")
    stderr = dkd("train", *chats_recipe("sound"), *LORA_ON_A_BASE, MORE, "--ranks=1").ok().err
    assert "may never end a reply" in " ".join(stderr.split())
    assert column(Path("run"), "loss") == pytest.approx(json.loads(Path("expected.json").read_text()), rel=1e-5)


def test_translations_by_a_wrong_conversion_are_refused():
    unpack("translations")
    run("run", translations_recipe("marian")).refused("converted wrongly", "cache.dir")


def test_translations_of_whole_lines_are_trained_on_with_a_warning():
    unpack("translations")
    assert "3 lines of several sentences whole" in run("run", translations_recipe("sound", "two")).ok().err
