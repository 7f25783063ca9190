"""Whatever a file holds, each of dkd's own parsers gives a result or a message."""

import csv
import io
import json
from contextlib import suppress
from pathlib import Path

import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dkd.config.files import leaf_fields
from dkd.errors import UserError
from dkd.io.tables import read_table, tables_named
from dkd.sdk.registry import load_task
from dkd.sweeps.sweep import Sweep
from dkd.tasks.translation.recipe import TranslationRecipe
from dkd.tasks.vqa.data.questions.answers import read_answers
from dkd.tasks.vqa.data.questions.reader import read_split_questions
from dkd.tasks.vqa.metrics.scoring import read_predictions
from dkd.tasks.vqa.recipe import VqaRecipe
from dkd.translate.sentences import split_sentences

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
COLUMNS = ["id", "question_id", "image", "question", "answer", "answers", "label", "answer_type", "questions"]
COLUMNS += ["votes", "prediction", "qa_pairs", "data", "id2label", "types", "q_lang"]
SIGNS = [*"\n\r\t ,;:\"'[]{}|&*!#-?\\~.=/@\x00\ufeff", "\n  ", ": ", "<<", "null", "nan", "1e999", "-1", "0", "1", "é"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from([*SIGNS, "", "\ud83d"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(COLUMNS), inner, max_size=5),
    max_leaves=8,
)
QUESTION = {"id": 1, "question_id": 1, "image": 2, "question": "Why?"}
CHANGED = st.dictionaries(st.sampled_from(COLUMNS), VALUES, max_size=2).map(lambda changes: [QUESTION | changes])
READERS = {
    "questions": lambda path: read_split_questions([path]),
    "answers": read_answers,
    "predictions": read_predictions,
}
SWEEP_WORDS = ["space", "arms", "asha", "seeds", "loss.nst", "train", "low", "high", "log", "trials", "base", "recipe"]


def soup(words):
    """Returns a strategy for short texts that mix these words with signs that mean something to some parser."""
    return st.lists(st.sampled_from([*words, *SIGNS]), max_size=12).map("".join)


def reads_or_refuses(read, name, text):
    """Writes a file, and checks that `read` raises nothing but a `UserError` for it."""
    Path(name).write_text(text)
    with suppress(UserError):
        assert read(Path(name)) is not None


@pytest.mark.parametrize("reader", READERS)
@in_one_folder
@given(content=VALUES | CHANGED)
def test_any_json(reader, content):
    reads_or_refuses(READERS[reader], "file.json", json.dumps(content))


@in_one_folder
@given(text=soup(COLUMNS), name=st.sampled_from(["file.csv", "file.jsonl"]), has_header=st.booleans())
def test_any_table(text, name, has_header):
    header = "id,image,question,answer\n1," if has_header else ""
    reads_or_refuses(READERS["questions"], name, header + text)


@in_one_folder
@given(
    cells=st.lists(st.text("aé ,;\t\"\n'=-", max_size=6).map("{}x".format), min_size=2, max_size=2),
    delimiter=st.sampled_from(",;\t"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_a_table_comes_back_as_it_was_written(cells, delimiter, ending):
    several_lines = ["Three\nlines\nof text", "They show that this file has such cells."]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["One", "TWO"], cells, several_lines])
    Path("file.csv").write_bytes(text.getvalue().replace("\r\n", ending).encode("utf-8-sig"))
    assert [list(row.values()) for row, _ in read_table(Path("file.csv"))] == [cells, several_lines]


def test_two_stray_quotes_do_not_make_one_row_of_three():
    Path("file.csv").write_text('prompt,completion\n"Hello she said,one\nsecond,two\nhe is 6 foot 2",three\n')
    with pytest.raises(UserError, match="line 2: a cell starts with a quote that is closed only on line 4"):
        list(read_table(Path("file.csv")))


def test_names_in_capitals_a_long_zstd_window_and_a_long_cell_are_read():
    row = {"prompt": "a" * 140_000, "completion": "b"}
    compressor = zstandard.ZstdCompressor(compression_params=zstandard.ZstdCompressionParameters(window_log=31))
    with compressor.stream_writer(Path("TRAIN.TSV.zst").open("wb")) as file:
        file.write("\n".join(["\t".join(row), "\t".join(row.values())]).encode())
    (path,) = tables_named(Path(), "train")
    assert [cells for cells, _ in read_table(path)] == [row]


@pytest.mark.parametrize(
    "line",
    ["no such ref: %.*s", "No property %s.%s", "Open README.TXT now", "Usage: %s [<option>...] <command>", "v1.2.B"],
)
def test_a_sentence_ends_only_at_white_space(line):
    assert split_sentences(line, "en") == [line]
    assert split_sentences(f"It failed. {line}", "en") == ["It failed.", line]


def test_a_script_without_spaces_needs_none():
    assert split_sentences("你好。再见!打开README.TXT。", "zh-CN") == ["你好。", "再见!", "打开README.TXT。"]


@given(soup(["A", "dog", "Dr", "%s", "...", ". ", "? "]), st.sampled_from(["en", "de", "tgt"]))
def test_any_line_keeps_its_words(line, language):
    assert " ".join(split_sentences(line, language)).split() == line.split()


@pytest.mark.parametrize(("base", "kind"), [("translation/smoke", TranslationRecipe), ("vqa/smoke", VqaRecipe)])
@in_one_folder
@given(data=st.data())
def test_any_recipe(base, kind, data):
    key = data.draw(st.sampled_from([key for key, _ in leaf_fields(kind)]))
    text = data.draw(soup(["en", "a"]))
    reads_or_refuses(lambda path: load_task(str(path)), "file.yaml", f"base: {base}\n{key}: {text}")
    reads_or_refuses(lambda path: load_task(str(path), [f"{key}={text}"]), "file.yaml", f"base: {base}")


@in_one_folder
@given(key=st.lists(st.sampled_from(SWEEP_WORDS), min_size=1, max_size=3).map(".".join), text=soup(SWEEP_WORDS))
def test_any_sweep(key, text):
    reads_or_refuses(lambda path: Sweep.load(str(path), []), "file.yaml", f"base: sweeps/smoke\n{key}: {text}")


def test_half_a_character_is_refused_and_a_whole_one_is_read():
    Path("file.jsonl").write_text(json.dumps({"question": "Is it 😀"}))
    assert [row for row, _ in read_table(Path("file.jsonl"))] == [{"question": "Is it 😀"}]
    Path("file.jsonl").write_text(json.dumps({"question": "Is it \ud83d"}))
    with pytest.raises(UserError, match=r"half of an escaped character.*Is it"):
        list(read_table(Path("file.jsonl")))


def test_a_tilde_that_names_no_user_is_part_of_a_folders_name():
    assert load_task("translation/smoke", ["output=~no-such-user"]).recipe.output == Path.cwd() / "~no-such-user"
