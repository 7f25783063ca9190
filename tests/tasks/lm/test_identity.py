"""A cache and a run are known by the content of all that they depend on, and by nothing else."""

import json
import shutil
from pathlib import Path

import pytest

from dkd.errors import UserError
from dkd.sweeps.sweep import Sweep
from tests.conftest import contents, dkd
from tests.tasks.lm.families import tiny_model

SMALL = ["data.max_examples=8", "data.max_scored=3", "data.max_tokens=200", "train.steps=1", "cache.teacher_records=0"]
UNNAMED = [*SMALL, "cache.dir=null"]


def other_teacher(project, folder):
    """Saves a teacher with the project's tokenizer and other weights, and returns its folder."""
    shutil.copytree(project.data / "teacher", folder)
    tiny_model("llama").save_pretrained(folder)
    return folder


def test_a_teachers_other_templates_count_and_unrelated_files_do_not(fresh):
    fresh("cache", *SMALL).ok()
    for name in ("trainer_state.json", "optimizer.safetensors", "notes.jinja", "backup.model", "my_vocab.txt"):
        (fresh.data / "teacher" / name).write_text("{}")
    assert "Writing" not in fresh("cache", *SMALL).ok().err

    (fresh.data / "teacher/additional_chat_templates").mkdir()
    (fresh.data / "teacher/additional_chat_templates/tool_use.jinja").write_text("Tools")
    stderr = fresh("cache", *SMALL).ok().err
    assert "the content of teacher.model has changed" in stderr
    assert "reused 0, computed 8" in stderr


def test_a_run_resumes_only_from_the_same_first_weights_wherever_they_are(fresh):
    student = other_teacher(fresh, Path("student").resolve())
    fresh("run", *SMALL, f"student.model={student}").ok()
    moved = student.rename("moved").resolve()
    fresh("train", *SMALL, f"student.model={moved}", "train.steps=2").ok()

    before = contents(fresh.output)
    config = json.loads((moved / "config.json").read_text())
    (moved / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    for steps in (2, 3):
        fresh("run", *SMALL, f"student.model={moved}", f"train.steps={steps}").refused("started from other files")
    assert contents(fresh.output) == before


@pytest.mark.parametrize("split", ["train", "val"])
def test_another_corpus_in_a_folder_of_the_same_name_gets_a_cache_of_its_own(fresh, split):
    fresh("run", *UNNAMED).ok()
    (first,) = Path("caches").iterdir()
    before = contents(first)

    shutil.copytree(fresh.data, "elsewhere/data")
    rows = fresh.lines(f"{split}.jsonl")[::-1]
    Path(f"elsewhere/data/{split}.jsonl").write_text("\n".join(rows))
    second = [*UNNAMED, "data.root=elsewhere/data", "output=second"]
    stderr = fresh("run", *second).ok().err
    assert stderr.count("Writing") == 2  # The tokens and the targets of that one split.
    assert contents(first) == before and len(list(Path("caches").iterdir())) == 2

    for overrides in (UNNAMED, second):
        assert "Writing" not in fresh("run", *overrides, "train.steps=2").ok().err
    fresh("run", *UNNAMED, "data.root=elsewhere/data").refused("another corpus or teacher")

    shutil.rmtree("elsewhere")
    fresh("train", *second, "data.corpus=null", "output=third").refused("either could be", "cache.dir")


def test_two_teachers_in_folders_of_one_name_get_a_cache_each_and_are_not_compared_by_kl(fresh):
    shutil.copytree(fresh.data / "teacher", "a/model")
    other_teacher(fresh, Path("b/model"))
    shutil.copytree("a/model", "c/copy")
    runs = {
        name[0]: [*UNNAMED, "loss.kl=0", f"teacher.model=./{name}", f"output=run-{name[0]}"]
        for name in ("a/model", "b/model", "c/copy")
    }
    for overrides in runs.values():
        stderr = fresh("run", *overrides).ok().err
    assert "Writing" not in stderr  # The copy under another name is the same teacher.
    assert "Writing" not in fresh("run", *runs["a"], "train.steps=2").ok().err

    def compared(*names):
        outcome = dkd("compare", *(f"run-{name}" for name in names), "--json")
        return set(outcome.json["systems"][0]["scores"]["test"]), "different teachers" in outcome.err

    assert compared("a", "b") == ({"perplexity", "exact_match", "chrf", "ended"}, True)
    assert compared("a", "c") == ({"perplexity", "exact_match", "chrf", "ended", "kl", "agreement"}, False)


def test_a_sweep_over_teachers_is_not_ranked_by_kl():
    Path("sweep.yaml").write_text("recipe: lm/smoke\noutput: sweep\nsearch: grid\nspace: {teacher.model: [./a, ./b]}\n")
    assert Sweep.load("sweep.yaml", []).metric == "perplexity"
    with pytest.raises(UserError, match=r"kl is measured against teacher\.model"):
        Sweep.load("sweep.yaml", ["metric=kl"])


@pytest.mark.parametrize("overrides", [SMALL, UNNAMED], ids=["named", "unnamed"])
def test_a_test_set_that_is_added_or_edited_and_cached_gets_every_score(fresh, overrides):
    expected = fresh("run", *overrides, "--json").json["scores"]
    shutil.copy(fresh.data / "test.jsonl", fresh.data / "added.jsonl")
    fresh("cache", *overrides, "data.test=added").ok()
    assert dkd("evaluate", fresh.output, "data.test=added", "--json").json["scores"]["added"] == expected["test"]

    shutil.copy(fresh.data / "val.jsonl", fresh.data / "test.jsonl")
    fresh("cache", *overrides).ok()
    assert dkd("evaluate", fresh.output, "--json").json["scores"]["test"] == expected["val"]


def test_the_smoke_recipe_is_cached_in_a_new_folder_with_no_fetch():
    parts = dkd("cache", "lm/smoke", "data.max_examples=4", "--ranks=1", "--json").json["parts"]
    assert len(parts) == 7  # Each split has its tokens and targets, and one column has the teacher's predictions.
