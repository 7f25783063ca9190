"""After a line is inserted into a text, each step's model is given only that line."""

from pathlib import Path

import pytest

from dkd.codemix import aligners, mixing, phrases, translators
from tests.codemix import models
from tests.codemix.files import lines, write
from tests.conftest import dkd

ENGLISH = ["Where is the dog?", "What colour is the car?", "Is the man tall? He is old."]
GERMAN = ["Wo ist der Hund?", "Welche Farbe hat das Auto?", "Ist der Mann groß? Er ist alt."]


def record_items(monkeypatch, column_type):
    """Returns a list that gets each item that a step's model is given from now on."""
    given = []
    load = column_type.load

    def recording_load(column, device):
        batch_function = load(column, device)

        def record_and_run(items, item_counts):
            given.extend(items)
            return batch_function(items, item_counts)

        return record_and_run

    monkeypatch.setattr(column_type, "load", recording_load)
    return given


def run(*arguments, work):
    """Runs a command of `dkd data`, and returns its lines and its counts."""
    options = ["--lang=de", f"--work={work}/work", f"--out={work}.txt", "--force", "--ranks=1", "--json"]
    counts = dkd("data", *arguments, *options).json["counts"]
    return lines(f"{work}.txt"), counts


@pytest.mark.parametrize("kind", ["marian", "student"])
def test_only_a_new_line_is_translated(kind, finished, monkeypatch):
    models.save("marian", Path("marian"))
    model = finished.output if kind == "student" else "./marian"
    command = ["translate", "en.txt", f"--model={model}", "--beam=1"]
    write("en.txt", ENGLISH)
    run(*command, work="steps")

    given = record_items(monkeypatch, translators.TranslationColumn)
    write("en.txt", ["Who?", *ENGLISH])
    translations, counts = run(*command, work="steps")
    assert given == ["Who?"]
    assert counts["lines of several sentences"] == 1
    assert (translations, counts) == run(*command, work="once")


def test_only_a_new_pair_is_aligned_parsed_and_mixed(english_model, mbert, monkeypatch):
    command = ["codemix", "en.txt", "de.txt", "--aligner=bert"]
    write("en.txt", ENGLISH)
    write("de.txt", GERMAN)
    run(*command, work="steps")

    steps = (aligners.EncoderColumn, phrases.ParseColumn, mixing.MixColumn)
    given_by_step = [record_items(monkeypatch, step) for step in steps]
    write("en.txt", ["A cat sleeps.", *ENGLISH])
    write("de.txt", ["Eine Katze schläft.", *GERMAN])
    in_steps = run(*command, work="steps")
    assert [len(given) for given in given_by_step] == [1, 1, 1]
    assert in_steps == run(*command, work="once")
