"""`dkd evaluate` and `dkd compare` on language models that dkd did not train."""

import json
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dkd.cache.joined import JoinedReader, check_cache
from dkd.tasks.lm.predictor import without_targets
from dkd.tasks.lm.tokens import predicted_positions
from tests.conftest import dkd
from tests.tasks.lm.test_task import stock_scores


@pytest.fixture
def run(finished):
    return shutil.copytree(finished.output, Path("a"))


def test_a_stock_model_has_its_stock_perplexity_as_an_outside_model_and_as_the_teachers_row(finished, run):
    teacher = finished.data / "teacher"
    chats = [row["messages"] for row in finished.rows("test.jsonl")]
    expected = stock_scores(teacher, teacher, chats)["perplexity"]
    stock = shutil.copytree(teacher, Path("stock"))

    results = dkd("evaluate", stock, "--on", run, "--split=test", "--json").json
    assert results["scores"]["test"]["perplexity"] == pytest.approx(expected, rel=1e-4)

    _, model = dkd("compare", run, stock, "--json").json["systems"]
    assert model["scores"]["test"]["perplexity"]["mean"] == pytest.approx(expected, rel=1e-4)
    assert model["costs"]["parameters"] == AutoModelForCausalLM.from_pretrained(stock).num_parameters()

    # The stock model is the teacher, so on the teacher's examples the two differ in nothing.
    teacher_row, _, model = dkd("compare", run, stock, "--teacher", "--json").json["systems"]
    assert "perplexity" in teacher_row["scores"]["test"] and "kl" not in teacher_row["scores"]["test"]
    for name in teacher_row["scores"]["test"]:
        assert model["scores"]["test"][name]["difference"] == pytest.approx(0, abs=1e-2)


def test_the_teacher_reads_again_only_the_records_that_have_a_label_outside_its_cached_top_k(finished):
    task = finished.task()
    cache = check_cache(task)
    scored_teacher = task.teacher_spec.scored_teacher()
    teacher = scored_teacher.load(cache.assets, torch.device("cpu"))
    records = JoinedReader(cache, "test", scored_teacher.fields("test")).records(range(8))
    expected = teacher.predict_without_writing([without_targets(record) for record in records], Counter())

    # A random teacher ranks few labels highly. Moving the first records' labels into the top k makes them count.
    for record, sums in zip(records[:3], expected, strict=False):
        labels = [record["ids"][position] for position in predicted_positions(record)]
        record["target_ids"] = np.where(record["target_ids"] == np.array(labels)[:, None], 0, record["target_ids"])
        record["target_ids"][:, 5] = labels
        sums["nll"] = -np.log(record["target_probs"][:, 5]).sum()

    with mock.patch.object(teacher.network, "logits", wraps=teacher.network.logits) as logits:
        actual = teacher.predict_without_writing(records, Counter())
    assert actual == [pytest.approx(sums, rel=1e-4) for sums in expected]
    assert [len(call.args[0]) for call in logits.call_args_list] == [5]


def test_a_model_with_another_tokenizer_is_compared_by_its_replies_alone(finished, run):
    model = AutoModelForCausalLM.from_pretrained(finished.data / "teacher")
    tokenizer = AutoTokenizer.from_pretrained(finished.data / "teacher")
    words = finished.rows("test.jsonl")[0]["messages"][-1]["content"].split()
    tokenizer.add_tokens([max(words, key=len)])
    model.resize_token_embeddings(max(len(tokenizer), model.config.vocab_size))
    model.save_pretrained("other")
    tokenizer.save_pretrained("other")

    outcome = dkd("compare", run, "other", "--json")
    ours, theirs = (system["scores"]["test"] for system in outcome.json["systems"])
    assert "perplexity is left out for other" in outcome.err
    assert "perplexity" in ours and {"perplexity", "kl"}.isdisjoint(theirs)
    assert theirs and all("p" in score for score in theirs.values())
    (predictions,) = run.glob("evaluation/models/other-*/predictions/test.json")
    assert any(prediction.get("reply") for prediction in json.loads(predictions.read_text()))
