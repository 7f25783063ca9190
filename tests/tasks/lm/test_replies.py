"""A language model is scored by the replies that it writes, beside its teacher's."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import sacrebleu
import torch

from dkd.api import ValidationBatch
from dkd.cache.joined import JoinedReader, check_cache
from dkd.runs.verdict import Verdict
from dkd.sdk.registry import load_task
from dkd.tasks.lm.loading import load_teacher_encoder
from dkd.tasks.lm.turns import last_turn
from tests.conftest import dkd, metrics
from tests.tasks.lm.asking import watching_the_teacher
from tests.tasks.lm.stock import stock_replies

LIMIT = 12
"""The smoke recipe's `score.max_new_tokens`."""
SHORT = ["train.steps=2", "data.max_examples=20", "data.max_scored=4"]


def read(path):
    return json.loads(path.read_text())


def test_the_student_before_training_can_be_left_out_of_the_table(fresh):
    verdict = Verdict.of(fresh("run", *SHORT, "train.score_before=false", "--json").json)
    assert [row.role for row in verdict.rows] == ["teacher", "student"]


def test_replies_and_scores_are_those_of_stock_transformers_and_sacrebleu(finished):
    chats = [row["messages"] for row in finished.rows("test.jsonl")]
    references = [chat[-1]["content"] for chat in chats]
    results = read(finished.output / "results.json")
    verdict = Verdict.of(results)
    assert (verdict.metric, [row.role for row in verdict.rows]) == ("chrF", ["teacher", "initial", "student"])

    models = {
        "student": (finished.output / "model", "predictions/test.json", results["scores"]),
        "teacher": (finished.data / "teacher", "predictions/teacher/test.json", results["teacher_scores"]),
    }
    for role, (folder, file, scores) in models.items():
        expected = stock_replies(folder, [chat[:-1] for chat in chats], LIMIT)
        predictions = read(finished.output / file)
        assert [(prediction["reply"], prediction["ended"]) for prediction in predictions] == expected
        assert [prediction["reference"] for prediction in predictions] == references

        chrf = sacrebleu.corpus_chrf([text for text, _ in expected], [references]).score
        ended = 100 * sum(has_ended for _, has_ended in expected) / len(chats)
        assert (scores["test"]["chrf"], scores["test"]["ended"]) == pytest.approx((chrf, ended))
        row = verdict.row(role)
        assert (row.scores["chrF"].value, row.scores["ended"].value) == pytest.approx((chrf, ended))
        assert row.examples_per_second > 0 and row.runtime == "PyTorch fp32"
    assert results["scores"]["test"]["ended"] > results["teacher_scores"]["test"]["ended"]  # The teacher is random.


def test_the_samples_show_what_the_student_wrote(finished):
    step = read(finished.output / "results.json")["best_step"]
    first = read(finished.output / "predictions/val.json")[0]
    question = finished.rows("val.jsonl")[0]["messages"][-2]["content"]
    samples = (finished.output / f"samples/step-{step:08d}.txt").read_text()
    assert f"{question}\nreference: {first['reference']}\nreply: {first['reply']}" in samples


@pytest.mark.parametrize(
    ("overrides", "chosen"),
    [
        ([], "kl"),
        (["loss.kl=0"], "perplexity"),
        (["loss.kl=0", "teacher.generate=4"], "kl"),
        (["score.metric=json_f1"], "json_f1"),
        ([r"score.pattern=\d+"], "answer"),
        (["score.function=mine.py:grade"], "function"),
        (["score.metric=chrf", "train.metric=ended"], "ended"),
    ],
)
def test_the_tasks_score_or_else_kl_picks_the_checkpoint(overrides, chosen):
    assert load_task("lm/smoke", overrides).metrics_spec.chosen == chosen


def test_a_released_run_keeps_perplexity():
    shutil.unpack_archive(Path(__file__).parents[2] / "formats/2/lm.tar.xz", filter="data")
    assert load_task("run/recipe.yaml").metrics_spec.chosen == "perplexity"
    assert load_task("lm/smoke", ["output=run"]).metrics_spec.chosen == "perplexity"


def test_a_validation_writes_only_its_share_and_a_function_picks_the_checkpoint(cached):
    Path("mine.py").write_text(
        "def short(prompt, reply, reference):\n"
        "    assert prompt.endswith('?') and reference.startswith('It is')\n"
        "    return 1 / (1 + len(reply))\n"
    )
    keys = ["train.steps=2", "train.validate_every=1", "score.batch_size=2", "score.max_new_tokens=2"]
    keys += ["score.validation_share=0.027", "score.function=mine.py:short"]  # 0.027 × 768 tokens pay for 5 batches.
    cached("run", *keys).ok()

    results = read(cached.output / "results.json")
    replies = [prediction["reply"] for prediction in read(cached.output / "predictions/val.json")]
    grades = [100 / (1 + len(reply)) for reply in replies]
    assert results["scores"]["val"]["function"] == pytest.approx(sum(grades) / 21)
    assert Verdict.of(results).metric == "short"

    validated = [grades[index] for index in range(21) if ValidationBatch(index // 2, 11, 1).is_among(5)]
    scores = [row["val_function"] for row in metrics(cached.output)]
    assert len(validated) == 10 and scores[results["best_step"] - 1] == max(scores) == pytest.approx(
        sum(validated) / 10
    )

    Path("mine.py").unlink()  # A review reads the stored grades.
    systems = dkd("compare", cached.output, "--teacher", "--json").json["systems"]
    assert len(systems) == 2 and all("function" in system["scores"]["test"] for system in systems)
    dkd("analyze", cached.output).ok()


def test_only_a_sample_of_a_large_split_gets_final_replies(finished, cached):
    keys = ["train.steps=2", "score.max_replies=6"]
    with watching_the_teacher() as asked:
        cached("cache", *keys).ok()
    assert len(set(map(tuple, asked.prompts))) <= 2 * 6
    outcome = cached("train", *keys, "--json")
    assert "a sample of 6 of its 20 records" in outcome.err

    def replied_rows(folder):
        return [row for row, prediction in enumerate(read(folder / "predictions/test.json")) if "reply" in prediction]

    rows = replied_rows(cached.output)
    assert len(rows) == 6 and rows == read(cached.output / "predictions/teacher/test.rows.json")
    predictions = read(cached.output / "predictions/test.json")
    references = [row["messages"][-1]["content"] for row in cached.rows("test.jsonl")]
    assert [predictions[row]["reference"] for row in rows] == [references[row] for row in rows]
    nll = sum(prediction["nll"] for prediction in predictions) / sum(prediction["tokens"] for prediction in predictions)
    assert len(predictions) == 20 and outcome.json["scores"]["test"]["perplexity"] == pytest.approx(math.exp(nll))

    verdict = Verdict.of(outcome.json)
    assert [row.examples for row in verdict.rows] == [6, 6, 6]
    assert verdict.row("student").scores["chrF"].value == pytest.approx(outcome.json["scores"]["test"]["chrf"])
    assert any("the same sample: 6 of the 20" in caution for caution in verdict.cautions)

    # With an override of the data, the split is read from the corpus.
    dkd("evaluate", cached.output, "data.max_tokens=500", "--split=test").ok()
    assert replied_rows(cached.output / "evaluation") == rows

    # The finished run has replied to every example.
    for options in ([], ["--teacher"]):
        systems = dkd("compare", finished.output, cached.output, *options, "--json").json["systems"]
        assert systems[-1]["scores"]["test"]["chrf"]["mean"] == pytest.approx(outcome.json["scores"]["test"]["chrf"])

    sampler = finished.task().student_spec.sampler
    assert [sampler.size(count) for count in (None, 1024, 1025, 4096, 10**9)] == [256, 256, 512, 1024, 2000]


def test_a_batch_beyond_a_validations_share_has_no_replies(finished):
    task = finished.task()
    records = JoinedReader(check_cache(task), "val", task.student_spec.evaluation_fields("val")).records(range(2))
    predictor = task.student_spec.load_export(finished.output / "model", torch.device("cpu"))

    def has_replies(position, steps):
        predictions = predictor.predict_validation(records, Counter(), ValidationBatch(position, 10, steps))
        return "reply" in predictions[0]

    # Five steps of 768 tokens pay for 0.2 × 3,840 tokens, which are four batches of 16 replies of 12 tokens.
    assert sum(has_replies(position, steps=5) for position in range(10)) == 4
    assert [position for position in range(10) if has_replies(position, steps=1)] == [0]


def test_with_no_replies_in_the_corpus_the_scores_are_against_the_teachers_cached_ones(fresh):
    prompts = [f"{number}+1?" for number in range(6)]
    fresh.write_rows("train.jsonl", [{"prompt": f"{number}+2?"} for number in range(6)])
    fresh.write_rows("val.jsonl", [{"prompt": prompt} for prompt in prompts[:2]])
    fresh.write_rows("test.jsonl", [{"prompt": prompt} for prompt in prompts[2:]])
    keys = ["teacher.generate=5", "train.steps=1", "train.lr=1e-9", "student.layers=[]"]
    with watching_the_teacher() as asked:
        fresh("cache", *keys).ok()
    validation_prompt = load_teacher_encoder(fresh.task().recipe).prompt(next(fresh.task(*keys).data_spec.read("val")))
    assert asked.prompts.count(validation_prompt) == 1

    results = fresh("train", *keys, "--json").json
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts[2:]]
    expected = [text for text, _ in stock_replies(fresh.data / "teacher", chats, 5)]
    predictions = read(fresh.output / "predictions/test.json")
    assert [prediction["reference"] for prediction in predictions] == expected
    # This student is the teacher itself.
    assert (Verdict.of(results).reference, results["scores"]["test"]["exact_match"]) == ("teacher", 100)
    for stored, computed in zip(read(fresh.output / "predictions/teacher/test.json"), predictions, strict=True):
        # The cached targets give no mass to the six rows that pad the output layer.
        assert (stored["reply"], stored["nll"]) == (computed["reply"], pytest.approx(computed["nll"], rel=0.05))


def test_plain_text_has_no_replies_and_its_table_leads_with_perplexity(fresh):
    for split in ("train", "val", "test"):
        fresh.write_rows(f"{split}.jsonl", [{"text": f"A\n{split} text, number {number}."} for number in range(4)])
    fresh("run", "score.metric=chrf").refused("is plain text")
    assert not fresh.cache.exists()

    results = fresh("run", *SHORT, "data.max_tokens=12", "--json").json
    assert results["scores"]["test"].keys() == {"perplexity", "kl", "agreement"}
    verdict = Verdict.of(results)
    assert verdict.metric == "perplexity" and verdict.row("teacher").scores.keys() == {"perplexity"}
    assert verdict.row("student").examples_per_second > 0


def test_a_prompt_of_one_token_is_no_plain_text_and_a_cut_reference_is_not_scored(finished):
    task = finished.task("data.as_chat=false", "data.max_tokens=8")
    predictor = task.student_spec.load_export(finished.output / "model", torch.device("cpu"))

    def pair(prompt, completion):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        return {"messages": messages, "loss_start": 1, "has_text_prompt": True, "key": prompt}

    counts = Counter()
    records = [pair("7", "seven"), pair("77", "seventy-seven"), {"text": "7\nseven", "key": ""}]
    short, cut, text = predictor.predict(records, counts)
    assert (short["reference"], "reply" in cut, "reference" in cut, "reply" in text) == ("seven", True, False, False)
    assert counts["replies with no score, whose reference is cut at data.max_tokens"] == 1

    statistics = task.metrics_spec.statistics(records, [short, cut, text])
    assert [len(statistics[name].rows) for name in ("chrf", "ended", "perplexity")] == [1, 2, 3]


@pytest.mark.parametrize(("length", "limit"), [(5, 256), (170, 256), (171, 512), (1000, 2048)])
def test_the_default_limit_leaves_room_for_the_examples_own_reply(finished, length, limit):
    recipe = finished.task("score.max_new_tokens=null").recipe
    sequence = {"ids": [9] * (10 + length), "spans": [[10, 10 + length]], "text": ""}
    assert last_turn(sequence, load_teacher_encoder(recipe), recipe).limit == limit


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("score.pattern=(", "should be a regular expression"),
        ("score.pattern=(a)(b)", "at most one group"),
        ("score.metric=answer", "needs score.pattern"),
        ("train.metric=answer", "Choose a validation score"),
        ("score.metric=json_f1", "needs replies in JSON"),
        ("score.function=mine", "FILE.py:NAME"),
        ("score.function=absent.py:grade", "could not load"),
        ("score.function=mine.py:absent", "has no function absent"),
        ("score.function=mine.py:percent", "must give 0 to 1"),
        ("score.function=mine.py:fragile", "failed on the reply ''"),
    ],
)
def test_a_score_that_cannot_work_is_refused_before_the_teacher_runs(fresh, override, phrase):
    Path("mine.py").write_text(
        "def percent(prompt, reply, reference): return 100\n"
        "def fragile(prompt, reply, reference): return reply[0] == reference[0]\n"
    )
    fresh("run", override).refused(phrase)
    assert not fresh.cache.exists()


def test_a_finished_run_is_scored_by_a_pattern(finished):
    scores = dkd("evaluate", finished.output, r"score.pattern=^(\w+)", "--out=again", "--json").json["scores"]
    replies = [prediction["reply"] for prediction in read(finished.output / "predictions/test.json")]
    assert scores["test"]["answer"] == 100 * sum(reply.startswith("It ") for reply in replies) / 20 > 0
