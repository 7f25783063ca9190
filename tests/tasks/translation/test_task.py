import os
from pathlib import Path

import pytest
from speed import passes

from dkd.cache.layout import cache_folder
from dkd.config.files import shipped_names
from dkd.sdk.registry import load_task
from tests.conftest import column, contents, dkd, metrics
from tests.tasks.translation.pictures import write_bank
from tests.tasks.translation.teachers import save_teacher


@pytest.mark.parametrize(
    ("harm", "phrases"),
    [
        (lambda p: (p.data / "val.de").unlink(), ["val.de does not exist", "data.root"]),
        (lambda p: (p.data / "train.de").write_bytes(b"a\nM\xe4dchen\n"), ["train.de, line 2", "UTF-8"]),
        (lambda p: p.write("train.de", p.lines("train.de")[1:]), ["train.en has 600 lines", "train.de has 599"]),
        (lambda p: p.write("test.en", [*p.lines("test.en"), ""]), ["38 lines", "blank lines at the end of test.en"]),
        (lambda p: [p.write(f"val.{language}", []) for language in ("en", "de")], ["val.en", "empty"]),
        (lambda p: p.write("train.de", [""] * 600), ["Every pair of", "train.en"]),
    ],
)
def test_a_bad_corpus_is_refused_before_anything_is_written(fresh, harm, phrases):
    harm(fresh)
    fresh("run").refused(*phrases)
    assert contents(fresh.cache) == contents(fresh.output) == {}


def test_the_sample_never_stands_in_for_a_users_missing_corpus():
    dkd("run", "translation/smoke", "data.root=nowhere").refused("nowhere/train.en does not exist")
    assert not Path("nowhere").exists()


def test_the_smoke_recipe_needs_no_data_and_caches_the_sample(finished):
    summary = dkd("cache", "translation/smoke", "--ranks=1", "--json").json
    assert contents(Path(summary["cache"])) == contents(finished.cache)


def test_data_sample_writes_disjoint_splits_and_spares_other_files():
    files = dkd("data", "sample", "here", "--json").json["files"]
    assert sum(name.startswith("here/translation/") for name in files) == 6
    lines = [line for path in Path("here/translation").glob("*.en") for line in path.read_text().splitlines()]
    assert len(lines) == len(set(lines)) == 668
    Path("here/translation/val.de").write_text("mine")
    dkd("data", "sample", "here").refused("val.de exists")
    assert Path("here/translation/val.de").read_text() == "mine"


def test_only_what_shapes_the_cache_moves_its_default_folder():
    def folder(*overrides):
        return cache_folder(load_task("translation/multi30k-en-de", overrides))

    assert folder("loss.nst=0", "student.bidirectional=false", "student.width=64", "train.lr=1") == folder()
    changes = ["teacher.model=google-bert/bert-base-multilingual-cased", "cache.dtype=float32", "data.target=fr"]
    assert len({folder(), *map(folder, changes)}) == 4


@pytest.mark.parametrize("name", [name for name in shipped_names("translation") if "smoke" not in name])
def test_each_shipped_recipe_trains_at_a_reduced_size(fresh, finished, name):
    task = load_task(name)
    data = task.recipe.data
    texts = {}
    for split in ("train", *task.data_spec.splits.evaluated, *data.monolingual, *data.back_translate):
        for language in (data.source, data.target):
            sample_split = "train" if "train" in split else "val"
            sample_language = "en" if language == "en" else "de"
            texts[f"{split}.{language}"] = fresh.lines(f"{sample_split}.{sample_language}")[:9]
    for file, lines in texts.items():
        (fresh.data / file).parent.mkdir(exist_ok=True)
        fresh.write(file, lines)
    save_teacher(fresh.root / "teacher", "bert", fresh.lines("train.en") + fresh.lines("train.de"))
    small = ["student.width=16", "student.feed_forward=16", "data.max_tokens=40", "train.steps=2"]
    teacher = [f"teacher.model={fresh.root / 'teacher'}", "teacher.embedding=null"]
    translators = [key for key in ("translator", "back_translator") if getattr(task.recipe.teacher, key)]
    teacher += [f"teacher.{key}={finished.output}" for key in translators]
    if task.recipe.student.start:
        first = ["student.start=null", "student.vocabulary_size=6000", "output=first"]
        dkd("run", name, *fresh.arguments(*small, *teacher, *first)[1:], "--ranks=1").ok()
        small.append("student.start=first")
    if task.recipe.student.retrieval:
        small += write_bank(fresh, task)
    dkd("run", name, *fresh.arguments(*small, *teacher)[1:], "--ranks=1").ok()
    assert column(fresh.output, "step") == [1, 2]


def test_the_nst_weight_falls_to_zero_in_both_directions_across_a_resume(cached):
    settings = ["loss.nst=10", "train.nst_decay=0.5", "train.log_every=1"]
    cached("train", *settings, "train.steps=2").ok()
    cached("train", *settings, "train.steps=10").ok()
    rows = metrics(cached.output)
    assert [row["nst"] is not None for row in rows] == [False, False, True, True, *[False] * 6]
    weighted = [row["loss"] - row["ce"] - row["ce_reverse"] for row in rows]
    nst = [row["nst"] + row["nst_reverse"] for row in rows[2:4]]
    assert weighted == pytest.approx([0, 0, 4 * nst[0], 2 * nst[1], *[0] * 6], abs=1e-4)
    assert dkd("analyze", cached.output, "--json").json["report"]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_head_that_only_nst_uses_may_fall_idle_across_a_resume(cached, stage):
    settings = ["student.nst_head=true", "train.nst_decay=0.5", f"train.zero_stage={stage}", "--json"]
    assert [cached("train", *settings, f"train.steps={steps}").json["steps"] for steps in (6, 8)] == [6, 8]


def test_a_step_reads_no_teacher_output_that_it_does_not_use(finished, monkeypatch):
    sizes = []
    preadv = os.preadv

    def counting_preadv(*arguments):
        sizes.append(preadv(*arguments))
        return sizes[-1]

    monkeypatch.setattr(os, "preadv", counting_preadv)

    def bytes_read(*overrides):
        sizes.clear()
        steps = passes.steps_of(finished.task(*overrides), has_fixed_shapes=False)
        has_nst = [direction.nst_targets is not None for direction in steps.read(40).micro_batches[0].batch]
        return sum(sizes), has_nst

    both_sides_bytes, has_nst = bytes_read()
    assert has_nst == [True, True]
    one_side_bytes, has_nst = bytes_read("student.bidirectional=false")
    assert has_nst == [True]
    text_bytes, has_nst = bytes_read("train.nst_decay=0.5")
    assert has_nst == [False, False]
    assert one_side_bytes - text_bytes == pytest.approx((both_sides_bytes - text_bytes) / 2, rel=0.2) != 0
