"""Monolingual text as documents, as many files, and as tables in one language."""

import random
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.errors import UserError
from dkd.tasks.translation.data.documents import document_sentences
from tests.io.test_parsers import soup
from tests.tasks.translation.test_corpus import jsonl, parquet
from tests.tasks.translation.test_layouts import TRAIN, data_of, sides, write
from tests.tasks.translation.test_translators import NO_ENCODER, pairs_of

WORDS = ["the", "dog", "runs", "across", "a", "wide", "meadow", "with", "Anna", "and", "nobody", "watches"]
THREE = ["A dog runs.", "A cat sleeps.", "Anna waits."]


def sentences(count, ending="."):
    rng = random.Random(0)
    return [f"The {' '.join(rng.choices(WORDS, k=rng.randint(4, 22)))} today{ending}" for _ in range(count)]


@pytest.mark.parametrize("width", [50, 72, 120, 100_000])
def test_wrapped_or_not_a_document_gives_its_sentences(width):
    expected = sentences(60)
    paragraphs = [textwrap.fill(" ".join(expected[start : start + 6]), width) for start in range(0, 60, 6)]
    document = "Chapter One\n" + "\n\n".join(paragraphs)
    assert list(document_sentences(document.split("\n"), "en", 500)) == ["Chapter One", *expected]


@pytest.mark.parametrize("ending", [".", ""])
def test_a_sentence_a_line_stays_so_even_without_full_stops(ending):
    lines = sentences(60, ending)
    assert list(document_sentences(lines, "en", 500)) == lines


def test_a_long_sentence_is_cut_at_a_clause_or_else_at_a_word():
    parts = list(document_sentences(["If the old dog runs, the cat sleeps and nobody at all sees it go."], "en", 30))
    assert parts == ["If the old dog runs,", "the cat sleeps and nobody at", "all sees it go."]


@given(st.lists(soup(["The dog runs. ", "狗在跑。", "word" * 9, ", ", "\n", "\n\n"])), st.integers(16, 99))
def test_no_text_is_lost_and_every_part_fits(texts, max_bytes):
    document = "".join(texts)
    parts = list(document_sentences(document.split("\n"), "en", max_bytes))
    assert "".join("".join(parts).split()) == "".join(document.split())
    assert all(0 < len(part.encode()) <= max_bytes and "\n" not in part for part in parts)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("more", {"more.txt": " ".join(THREE)}),
        ("more.txt", {"more.txt": "\r\n\r\n".join(THREE)}),
        ("more", {"more/b10.txt": THREE[2], "more/b9.txt": " ".join(THREE[:2])}),
        ("more", {"more-0.en": "\n".join(THREE[:2]), "more-1.en": THREE[2]}),
        ("more", {"more.jsonl": jsonl([{"id": 1, "text": " ".join(THREE)}, {"id": 2, "text": None}])}),
        ("more", {"more.csv": "id,English\n" + "".join(f"7,{line}\n" for line in THREE)}),
        ("more", {"more/0.parquet": parquet([{"translation": {"en": line, "fr": "Non."}} for line in THREE])}),
        ("more", {"more.tsv": "".join(f"{line}\tNein.\n" for line in THREE)}),
    ],
)
def test_a_monolingual_text_may_have_any_of_these_forms(name, files):
    write(sides("train", TRAIN) | files)
    assert list(data_of("teacher.translator=t5", f"data.monolingual={name}").corpus.lines(name, "en")) == THREE


@pytest.mark.parametrize(
    ("files", "overrides", "cause"),
    [
        ({"more.jsonl": jsonl([{"body": "A dog."}])}, [], "needs one column that is called text or en"),
        ({"more.jsonl": jsonl([{"text": 7}])}, [], "line 1: text should be text"),
        ({"more.txt": "A dog."}, ["data.back_translate=more"], "more.txt is in one language"),
        ({"more.txt": "Café".encode("latin-1")}, [], "more.txt, line 1: not UTF-8"),
    ],
)
def test_an_unclear_text_is_refused_at_once(files, overrides, cause):
    write(sides("train", TRAIN) | files)
    with pytest.raises(UserError, match=cause):
        data_of("teacher.translator=t5", "data.monolingual=more", *overrides).check_columns()


def test_a_long_paragraph_becomes_a_pair_for_each_sentence(fresh, finished):
    lines = fresh.lines("train.en")[100:140]
    fresh.write("book.txt", [" ".join(lines)])
    overrides = [*NO_ENCODER, f"teacher.translator={finished.output}", "data.max_pairs=5", "data.monolingual=book"]
    assert "left out for their length" not in fresh("cache", *overrides).ok().err

    generated_sources = [source for source, _ in pairs_of(fresh.task(*overrides))[5:]]
    assert len(set(lines) & set(generated_sources)) > 35  # A translation that never ends makes no pair.
