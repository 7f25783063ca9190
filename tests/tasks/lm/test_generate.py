"""`dkd generate` answers a file, a pipe or a terminal with the replies of stock `transformers`."""

import io
import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from dkd.tasks.lm import commands
from dkd.tasks.lm.prompts import open_prompts
from tests.conftest import dkd
from tests.tasks.lm.stock import stock_replies

PROMPTS = ["1+1?", "How much is 200+300+400?"]


def user(text):
    return {"role": "user", "content": text}


def test_a_run_answers_each_line_of_a_pipe_or_a_file(finished):
    first, second = [text for text, _ in stock_replies(finished.output / "model", [[user(p)] for p in PROMPTS], 14)]
    content = f"\ufeff{PROMPTS[0]}\r\n\r\n{PROMPTS[1]}".encode()
    Path("prompts.txt").write_bytes(content)

    piped = dkd("generate", finished.output, "--max-new-tokens=14", stdin=content).ok()
    assert piped.out == f"{first}\n\n{second}\n" and "empty prompts, which got no reply: 1" in piped.err
    assert dkd("generate", finished.output / "model", "prompts.txt", "--max-new-tokens=14").out == piped.out


def test_any_model_answers_a_tables_chats_or_its_column(finished):
    teacher = finished.data / "teacher"
    system = {"role": "system", "content": "Add."}
    chats = [row["messages"] for row in finished.rows("test.jsonl")[:3]]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    expected = stock_replies(teacher, [[system, *chat[:-1]] for chat in chats], 6)
    result = dkd("generate", teacher, "chats.jsonl", "--system=Add.", "--max-new-tokens=6", "--json").json
    assert result["replies"] == [text for text, _ in expected]
    assert result["counts"] == {"replies cut at --max-new-tokens": sum(not has_ended for _, has_ended in expected)}

    Path("table.csv").write_text('id,Question\n1,"1+\n1?"\n2,\n')
    ((reply, _),) = stock_replies(teacher, [[user("1+\n1?")]], 6)
    result = dkd("generate", teacher, "table.csv", "--column=question", "--max-new-tokens=6", "--json").json
    assert result["replies"] == [reply, ""]
    dkd("generate", teacher, "table.csv").refused("It has: id, question", "--column")


def test_an_export_that_was_trained_without_the_template_is_prompted_without_it(finished):
    export = shutil.copytree(finished.output / "model", Path("model"))
    (export / "dkd.json").write_text('{"task": "lm", "as_chat": false}')

    def reply(*options):
        return dkd("generate", *options, "--max-new-tokens=6", stdin=b"1+1?").ok().out

    assert reply(export) == reply(finished.output, "--no-chat") != reply(export, "--chat")
    dkd("generate", export, "--system=Add.").refused("--chat")


def test_a_prompt_that_fills_the_model_gets_no_reply_and_is_counted(finished):
    result = dkd("generate", finished.output, "--json", stdin=b"7" * 3000).json
    assert result == {"replies": [""], "counts": {"prompts that fill the model's 2,048 tokens, and got no reply": 1}}


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [(["runs/absent"], "is not a folder"), (["runs/begun"], "has not finished"), (["runs/other"], "a vqa model")],
)
def test_what_is_no_language_model_is_refused(arguments, phrase):
    for file, text in {"begun/run.json": "{}", "other/dkd.json": '{"task": "vqa"}'}.items():
        Path("runs", file).parent.mkdir(parents=True)
        Path("runs", file).write_text(text)
    dkd("generate", *arguments).refused(phrase)


def test_a_reply_is_one_line_in_a_pipe_and_cannot_control_a_terminal(monkeypatch):
    counts = Counter()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: False)
    assert commands._printable("a\r\nb\n", counts) == r"a\nb\n" and counts.total() == 1
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert commands._printable("a\n\x1b[2Jb", counts) == "a\n\\x1b[2Jb"


def test_a_person_is_asked_for_each_line(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"1+1?\n")))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    with open_prompts(None, column=None, system=None) as prompts:
        ((record,),) = prompts.chunks
    assert record["messages"] == [user("1+1?")] and capsys.readouterr().err.count("> ") == 2
