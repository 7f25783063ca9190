"""SNIPS is downloaded from a local copy of its publisher's layout, and its recipes read what that writes."""

import json
import random

import pytest

from dkd.api import UserError, read_table
from dkd.sdk.registry import load_task
from dkd.tasks.lm import sample, snips
from dkd.tasks.lm.requests import requests_for
from tests.conftest import dkd

ROWS_PER_INTENT = 200


def entry(rng, intent, number):
    """Returns a request in the publisher's form, with its uneven spaces, and the row that it should become."""
    name = rng.choice(["Zoë", 'the "Blues"', "東京", "a\\b"])
    spaces = rng.choice([" ", "  ", "\n"])
    parts = [
        {"text": f"{intent}{spaces}"},
        {"text": f"{name} ", "entity": "name"},
        {"text": str(number), "entity": "number"},
        {"text": rng.choice(["", " "])},
    ]
    return {"data": parts}, (f"{intent} {name} {number}", {"intent": intent, "name": name, "number": str(number)})


@pytest.fixture
def published(server, tmp_path, monkeypatch):
    """Serves the publisher's files, and returns each request's call."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(snips, "_URL", server.url)
    rng = random.Random(0)
    calls = {}
    for intent in snips.INTENTS:
        entries, rows = zip(*(entry(rng, intent, number) for number in range(ROWS_PER_INTENT)), strict=True)
        calls |= dict(rows)
        # The training file repeats some of its own requests and the test's, and has a byte that is not UTF-8.
        train = json.dumps({intent: [*entries, *entries[20:30]]}, ensure_ascii=False).encode()
        server.files[f"{intent}/train_{intent}_full.json"] = train.replace("Zoë".encode(), "Zoë".encode() + b"\xed")
        server.files[f"{intent}/validate_{intent}.json"] = json.dumps({intent: entries[:10]}).encode()
    return calls


def test_each_request_is_in_one_file_with_its_call_and_is_downloaded_once(published, server, tmp_path):
    load_task("lm/snips-teacher").data_spec.fetch()
    rows = {}
    for name in ("train", "val", "test", "examples"):
        rows[name] = [row for row, _ in read_table(tmp_path / f"data/snips/{name}.jsonl.gz", "row")]

    assert [len(split) for split in rows.values()] == [len(published) - 591, 500, 70, 21]
    assert {row["request"]: json.loads(row["call"]) for split in rows.values() for row in split} == published
    assert {json.loads(row["call"])["intent"] for row in rows["train"][:70]} == set(snips.INTENTS)

    load_task("lm/snips").data_spec.fetch()
    assert len(server.requests) == len(server.files)


def test_the_recipes_share_700_labels_and_only_the_prompted_teacher_has_a_context(published):
    load_task("lm/snips-teacher").data_spec.fetch()
    labelled = {}
    requests = {}
    for name in ("snips-teacher", "snips-no-teacher", "snips", "snips-prompted"):
        data = load_task(f"lm/{name}").data_spec
        rows = list(data.read("train"))
        labelled[name] = [row["key"] for row in rows if row["messages"][-1]["role"] == "assistant"]
        requests[name] = [request for row in rows for request in requests_for(row, data, is_training=True)]

    assert len(labelled["snips"]) == 700
    assert labelled["snips"] == labelled["snips-teacher"] == labelled["snips-no-teacher"]
    assert not labelled["snips-prompted"]
    assert [len(request.messages) for request in requests["snips"]] == [1] * (len(published) - 591 - 700)
    assert len(requests["snips-prompted"][0].messages) == 1 + 2 * 21 + 1
    assert "RateBook: name, number" in requests["snips-prompted"][0].messages[0]["content"]


def test_a_fine_tuned_teachers_export_teaches_the_student(published, tmp_path):
    sample.write(tmp_path / "tiny")
    tiny = tmp_path / "tiny/teacher"
    # With so many stop tokens, a random teacher ends most of its replies.
    (tiny / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, *range(100, 130)]}))
    small = ["data.max_examples=16", "data.max_scored=2", "score.max_new_tokens=4", "train.steps=1", "train.workers=0"]
    small += ["train.precision=fp32", "tracking.uri=none", "--ranks=1"]

    dkd("run", "lm/snips-teacher", f"teacher.model={tiny}", *small).ok()
    student = [f"student.model={tiny}", "data.max_labels=4", "teacher.replies.valid_json=false"]
    assert "computed 12" in dkd("run", "lm/snips", *student, *small).ok().err
    scores = json.loads((tmp_path / "runs/snips/results.json").read_text())["scores"]["test"]
    assert {"json_f1", "kl"} <= scores.keys()


@pytest.mark.parametrize(("content", "phrase"), [(None, "add data.root=DIR"), (b"<html>", "not a file of SNIPS")])
def test_a_failed_download_is_explained_and_leaves_no_split(published, server, tmp_path, content, phrase):
    name = "RateBook/train_RateBook_full.json"
    del server.files[name]
    if content:
        server.files[name] = content
    with pytest.raises(UserError, match=phrase):
        load_task("lm/snips-teacher").data_spec.fetch()
    assert not list(tmp_path.glob("data/snips/*.gz"))
