"""On-policy rounds: the student writes, the teacher scores that, and training goes on with KL alone."""

import json
import shlex
import shutil
import signal
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dkd.cache.joined import JoinedReader, check_cache
from dkd.review.stores import _find_runs_and_sweeps
from dkd.runs.folder import RunFolder
from dkd.tasks.lm import sample
from dkd.tasks.lm.target_format import TARGET_STORE
from dkd.tasks.lm.tokens import predicted_positions
from dkd.tasks.lm.views import read_opening, teacher_view
from tests.conftest import column, contents, dkd, metrics
from tests.faults.jobs import Job, run, steps_logged
from tests.launching import DKD, lengthy, needs_root
from tests.namespace import namespace
from tests.sweeps.files import sweep_arguments
from tests.tasks.lm.projects import LmProject
from tests.tasks.lm.pruning.projects import TINY, new_project

SHORT = ["train.steps=4", "train.warmup_steps=0", "train.workers=0", "train.score_before=false", "data.max_scored=4"]
SHORT += ["data.max_examples=48", "cache.shard_size=16", "train.checkpoint_every=1", "train.batch_tokens=384"]
ROUNDS = [*SHORT, "rounds.count=2", "rounds.share=0.75", "teacher.system=Add the numbers."]
PHASES = ("first-phase", "round-1", ".")


@pytest.fixture(scope="module")
def rounds(tmp_path_factory):
    """Returns a project with a finished run of two rounds, and that command's log."""
    project = LmProject(tmp_path_factory.mktemp("rounds"))
    sample.write(project.data)
    project.log = project("run", *ROUNDS).ok().err
    return project


def replies_of(folder):
    """Returns the records that a round trained on, with their targets, beside the corpus's own."""
    task = RunFolder(folder).task()
    cache = check_cache(task)
    teacher = task.teacher_spec
    tokens = teacher.tokens["train"].name
    fields = task.student_spec.training_fields(cache.stored_fields("train"))
    rows = teacher.student_replies.chosen_rows(cache.assets).nonzero()[0].tolist()
    records = JoinedReader(cache, "train", fields).records(rows)
    return records, JoinedReader(cache, "train", {tokens: ()}).records(rows), read_opening(cache.assets[tokens])


def test_each_round_starts_from_the_phase_before_and_has_only_the_kl_term(rounds):
    folders = [RunFolder((rounds.output / name).resolve()) for name in PHASES]
    assert metrics(folders[0].path)[0]["ce"] > 0
    for earlier, later in pairwise(folders):
        assert later.identity().start.run_id == earlier.identity().id
        assert column(later.path, "loss") == pytest.approx(column(later.path, "kl"))
        assert "ce" not in metrics(later.path)[0]
    assert rounds("run", *ROUNDS).ok().err.count("nothing to do") == 3


def test_the_targets_are_the_teachers_in_its_own_context_for_what_the_student_wrote(rounds):
    teacher = AutoModelForCausalLM.from_pretrained(rounds.data / "teacher")
    records, originals, opening = replies_of(rounds.output)
    assert 24 < len(records) < 48
    earlier_records, _, _ = replies_of(rounds.output / "round-1")
    assert {record["key"] for record in records} != {record["key"] for record in earlier_records}

    for record, original in zip(records[:6], originals, strict=False):
        start = original["spans"][-1][0]
        assert record["ids"][:start] == original["ids"][:start] and record["ids"] != original["ids"]
        view = teacher_view(record, opening)
        assert len(view["ids"]) > len(record["ids"])
        logits = teacher(torch.tensor([view["ids"]])).logits[0, predicted_positions(view) - 1, :258]
        targets = TARGET_STORE.read([record]).targets
        torch.testing.assert_close(targets.probs[:, :6], logits.softmax(dim=1).topk(6).values, atol=1e-3, rtol=0)


def test_a_trimmed_4_bit_student_writes_its_stock_greedy_replies(tmp_path):
    project = new_project(tmp_path)
    project("run", *TINY, "rounds.count=1", "rounds.temperature=0", "rounds.share=0.2").ok()
    student = AutoModelForCausalLM.from_pretrained(project.output / "first-phase/model")
    student_tokenizer = AutoTokenizer.from_pretrained(project.output / "first-phase/model")
    tokens_of = AutoTokenizer.from_pretrained(project.data / "teacher").convert_ids_to_tokens

    records, _, _ = replies_of(project.output)
    for record in records[:4]:
        start, stop = record["spans"][-1]
        ids = student_tokenizer.convert_tokens_to_ids(tokens_of(record["ids"]))
        assert student.generate(torch.tensor([ids[:start]]), max_new_tokens=stop - start)[0].tolist() == ids
    assert (project.output / "model/student-q4_0.gguf").is_file()


@lengthy
def test_two_ranks_that_are_killed_in_each_stage_of_a_round_end_as_one_unbroken_rank(rounds, tmp_path):
    output = tmp_path / "run"
    cache = tmp_path / "apart/cache"
    shutil.copytree(rounds.cache, cache, ignore=shutil.ignore_patterns("round-*", "targets-*.train"))
    arguments = rounds.arguments(*ROUNDS, f"output={output}", f"cache.dir={cache}", "train.zero_stage=3")

    for moment in (lambda: any(cache.glob("round-*/*.tar")), lambda: steps_logged(output / "round-1") >= 2):
        with Job("run", arguments, ranks=2) as job:
            job.until(moment, pause=0.002)
            job.signal(signal.SIGKILL)
            job.finish()
        assert not (output / "round-1/results.json").exists()
    run("run", arguments, ranks=2).ok()

    for name in PHASES:
        assert column(output / name, "loss") == pytest.approx(column(rounds.output / name, "loss"), abs=1e-4)


def test_each_stage_of_each_round_is_a_job_and_the_jobs_give_the_same_student(rounds, tmp_path):
    output = tmp_path / "run"
    arguments = rounds.arguments(*ROUNDS, f"output={output}", f"cache.dir={tmp_path / 'apart/cache'}")
    stages = ["cache", "train", "cache-2", "train-2", "cache-3", "train-3"]
    jobs = dkd("submit", *arguments, "--dry-run", "--json").json["jobs"]
    assert [job["stage"] for job in jobs] == stages

    for done, job in enumerate(jobs, start=1):
        last_line = Path(job["script"]).read_text().splitlines()[-1]
        dkd(*shlex.split(last_line), "--ranks=1").ok()
        assert [job["stage"] for job in dkd("submit", *arguments, "--dry-run", "--json").json["jobs"]] == stages[done:]
    assert contents(output / "model") == contents(rounds.output / "model")


def test_another_number_of_rounds_is_refused_before_any_work(rounds):
    rounds("run", *ROUNDS, "rounds.count=3").refused("holds another recipe's run")
    assert not (rounds.output / "round-2").exists()


def test_a_phase_that_another_has_started_from_is_not_trained_further(rounds):
    rounds("run", *ROUNDS, "train.steps=5").refused("train.steps would change", "first-phase")
    assert steps_logged(rounds.output / "first-phase") == 4


def test_the_ui_finds_every_phase(rounds):
    assert set(_find_runs_and_sweeps(rounds.output)) == {(rounds.output / name).resolve() for name in PHASES}


@pytest.mark.parametrize("key", ["loss.kl=0", "cache.pinned=true", "rounds.number=1"])
def test_a_recipe_that_cannot_have_rounds_is_refused(fresh, key):
    fresh("run", *ROUNDS, key).refused("round")


@lengthy
@needs_root
def test_a_sweep_compares_rounds_with_none(fresh, tmp_path):
    arguments = sweep_arguments(fresh, *SHORT, "space.rounds.count=[0,1]", "space.train.lr=[0.005,0.001]", "--json")
    (tmp_path / "closed").mkdir()
    with namespace(tmp_path / "closed") as closed:
        ranking = closed.run(*DKD, "sweep", *arguments).json["ranking"]

    assert len({row["score"] for row in ranking}) == 4
    trials = sorted((fresh.output / "trials").iterdir())
    assert sum((trial / "first-phase/results.json").exists() for trial in trials) == 2
    assert all(json.loads((trial / "results.json").read_text())["scores"]["val"]["kl"] for trial in trials)
