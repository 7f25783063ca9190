"""Corpora in the formats that people have."""

import csv
import io
import json
from contextlib import suppress
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from dkd.errors import UserError
from dkd.io.lines import COMPRESSIONS, compress_for, read_line_pairs
from dkd.tasks.translation.data.corpus import Corpus
from dkd.tasks.translation.models.vocabulary import Vocabulary
from tests.conftest import column, contents, dkd
from tests.io.test_parsers import in_one_folder, soup

PAIRS = [
    ("A man, a plan; a canal.", "Ein Mann, ein Plan; ein Kanal."),
    ('"Stop," she said, "now".', '"Halt", sagte sie.'),
    ("=1+1 <b> & 2.0", "null"),
    ("Café\u2028Roma", "Größe"),
]
PO_HEADER = 'msgid ""\nmsgstr "Language: de_DE\\nContent-Type: text/plain; charset=UTF-8\\n"\n'


def delimited(rows, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(rows)
    return buffer.getvalue().encode()


def jsonl(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def parquet(rows):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer)
    return buffer.getvalue()


def tmx(pairs, encoding="utf-8"):
    """Encodes a translation memory, with notes and formatting codes that are no part of the text."""

    def variant(code, text):
        return f'<tuv xml:lang="{code}"><prop type="x">note</prop><seg><ph>&lt;br&gt;</ph>{escape(text)}</seg></tuv>'

    units = "".join(f"<tu>{variant('de-DE', de)}{variant('EN-US', en)}</tu>" for en, de in pairs)
    head = f'<?xml version="1.0" encoding="{encoding}"?><!DOCTYPE tmx SYSTEM "tmx14.dtd">'
    return f"{head}<tmx><header/><body>{units}</body></tmx>".encode(encoding)


def po(pairs):
    entries = []
    for english, german in pairs:
        msgid = json.dumps(english, ensure_ascii=False)
        msgstr = json.dumps(german, ensure_ascii=False)
        entries.append(f"msgid {msgid}\nmsgstr {msgstr}\n")
    return "\n".join([PO_HEADER, *entries]).encode()


FORMS = {
    "plain.tsv": lambda pairs: "".join(f"{en}\t{de}\n" for en, de in pairs).encode(),
    "quoted.tsv": lambda pairs: delimited([("source", "target"), *pairs], "\t"),
    "bare.csv": lambda pairs: delimited(pairs, ","),
    "excel.csv": lambda pairs: (
        b"\xef\xbb\xbf" + delimited([("German", "English", ""), *((de, en, "") for en, de in pairs)], ";")
    ),
    "titled.csv": lambda pairs: (
        b"sep=;\nMy corpus;\n\n" + delimited([("de", "en"), *((de, en) for en, de in pairs)], ";")
    ),
    "pandas.csv": lambda pairs: delimited([("", "en", "de"), *((n, *pair) for n, pair in enumerate(pairs))], ","),
    "flat.jsonl": lambda pairs: jsonl({"id": 1, "deu_Latn": de, "eng_Latn": en} for en, de in pairs),
    "nested.jsonl": lambda pairs: jsonl({"translation": {"de": de, "en": en}} for en, de in pairs),
    "list.json": lambda pairs: json.dumps([{"src": en, "tgt": de} for en, de in pairs]).encode(),
    "flat.parquet": lambda pairs: parquet([{"de": de, "en": en} for en, de in pairs]),
    "nested.parquet": lambda pairs: parquet([{"translation": {"de": de, "en": en}} for en, de in pairs]),
    "memory.tmx": tmx,
    "trados.tmx": lambda pairs: tmx(pairs, "utf-16"),
    "messages.po": po,
}


def read(name, content, languages=("en", "de"), **columns):
    """Writes a file, compressed as its name says, reads it as a split's pairs, and removes it again."""
    path = Path(name)
    path.write_bytes(compress_for(path, content))
    corpus = Corpus.in_folder(Path(), *languages, columns)
    split = name.partition(".")[0].lower()
    try:
        return [(pair["source"], pair["target"]) for pair in corpus.pairs(split)]
    finally:
        path.unlink()


@pytest.mark.parametrize("compression", ["", *COMPRESSIONS])
@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_pairs(name, compression):
    assert read(name + compression, FORMS[name](PAIRS)) == PAIRS


SENTENCES = soup(["dog", "Hund"]).map(lambda text: "x" + text.translate(dict.fromkeys(map(ord, "\n\r\t\0"))) + "y.")


@in_one_folder
@given(st.sampled_from(list(FORMS)), st.lists(st.tuples(SENTENCES, SENTENCES), min_size=1, max_size=4))
def test_any_sentences_come_back_as_they_were_written(name, pairs):
    assume(name != "bare.csv" or ";" not in "".join(pairs[0]))  # With no header, one row may not show its delimiter.
    assert read(name, FORMS[name](pairs)) == pairs


@in_one_folder
@given(st.sampled_from(list(FORMS)), st.integers(0, 999), st.integers(0, 30), soup(["en", "de", "<tu>", "translation"]))
def test_a_damaged_file_gives_text_or_a_message(name, position, cut, noise):
    whole = FORMS[name](PAIRS)
    position %= len(whole)
    with suppress(UserError):
        pairs = read(name, whole[:position] + noise.encode() + whole[position + cut :])
        assert all(isinstance(side, str) and "\n" not in side for pair in pairs for side in pair)


def test_columns_are_chosen_by_name_or_number():
    rows = [("0.9", de, en) for en, de in PAIRS]
    assert read("a.tsv", delimited(rows, "\t"), source="3", target="2") == PAIRS
    assert read("a.csv", delimited([("score", "Mine", "Theirs"), *rows], ","), source="theirs", target="Mine") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tsv", b"en\tfr\nA dog.\tUn chien.\n", "no columns for en and de. It has: 'en', 'fr'"),
        ("a.tsv", b"0.9\tA dog.\tEin Hund.\n", "set data.columns.source"),
        ("a.tsv", b"A dog.\tEin Hund.\nA\tcat.\tEine Katze.\n", "line 2 has 3 cells"),
        ("a.csv", b"en,de\nYes, a dog.,Ja.\nNo.,Nein.\n", "line 2 has 3 cells"),
        ("a.csv", b"en,de\n", "has no pairs"),
        ("a.jsonl", b'{"en": "One", "de": 1}\n', "should both be text"),
        ("a.tsv", b"English\tEnglisch\nA dog.\tEin Hund.\n", "has no columns for en and de"),
        ("a.tsv", b"Deutsch\tMeaning\nEin Hund.\tA dog.\n", "has no columns for en and de"),
        *(
            ("a.tsv", f"{header}\nHallo.\tHello.\n".encode(), "has no columns for en and de")
            for header in (
                "source (de)\ttarget (en)",
                "translation.de\ttranslation.en",
                "deText\tenText",
                "tgt_text\tsrc_text",
            )
        ),
        ("a.csv", b'"Hello,Hallo\nGood day,Guten Tag\nBye",Tschuess\n', "one row of several"),
        ("a.csv", b"en,de,German\nA dog.,Ein Hund.,Der Hund.\n", "'de' and 'German' could hold the same side"),
        ("a.tsv", b'"Stop, thief!"\t"Halt, Dieb!"\nGo.\tGeh.\n', "may be text, or a spreadsheet's"),
        ("a.po", po(PAIRS).replace(b"de_DE", b"fr"), "translates into fr"),
        ("a.po", b"Open,Offen", "not a valid PO file"),
        ("a.parquet", b"PAR1", "not a whole Parquet file"),
        ("a.tmx", tmx(PAIRS).replace(b"de-DE", b"fr"), "no unit in both en and de"),
        ("a.tmx", tmx(PAIRS)[:-9], "not valid XML"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_that_cannot_be_read_is_refused_with_its_cause(name, content, cause):
    with pytest.raises(UserError, match=cause):
        read(name, content)


def test_a_translation_memory_cannot_bring_in_another_file(tmp_path):
    (tmp_path / "secret").write_text("secret")
    entity = f'<!DOCTYPE tmx [<!ENTITY x SYSTEM "{tmp_path / "secret"}">]>'.encode()
    with pytest.raises(UserError, match="not valid XML"):
        read("a.tmx", tmx(PAIRS).replace(b'<!DOCTYPE tmx SYSTEM "tmx14.dtd">', entity).replace(b"null", b"&x;"))


def as_table(project, split, name="plain.tsv", compression=""):
    """Replaces a split's plain files by a table in one of the `FORMS`, and returns its pairs."""
    pairs = list(zip(project.lines(f"{split}.en"), project.lines(f"{split}.de"), strict=True))
    for language in ("en", "de"):
        (project.data / f"{split}.{language}").unlink()
    path = project.data / f"{split}{Path(name).suffix}{compression}"
    path.write_bytes(compress_for(path, FORMS[name](pairs)))
    return pairs


def test_tables_give_the_same_cache_and_run_as_plain_files(fresh, finished):
    for split in (("train",), ("val", "nested.parquet"), ("test", "memory.tmx", ".zst")):
        as_table(fresh, *split)
    fresh("run").ok()
    assert contents(fresh.cache) == contents(finished.cache)
    assert column(fresh.output, "loss") == column(finished.output, "loss")


def test_one_table_is_enough_and_its_validation_pairs_are_not_trained_on(fresh):
    pairs = as_table(fresh, "train")
    for path in (*fresh.data.glob("val.*"), *fresh.data.glob("test.*")):
        path.unlink()
    results = fresh("run", "train.steps=2", "decode.beam=1", "--json").json
    assert list(results["scores"]) == ["val"]
    assert (results["held_out_examples"], results["overlapping_examples_left_out"]) == (30, 0)
    held_out = list(fresh.task().data_spec.read("val"))
    (fresh.data / "train.tsv").write_bytes(FORMS["plain.tsv"](pairs[::-1]))
    assert list(fresh.task("seed=2").data_spec.read("val")) == held_out
    fresh("run", "data.exclude_overlap=false", "cache.dir=other", "output=other-run").refused("a file of its own")


def test_duplicates_and_pairs_of_unequal_length_are_counted_and_can_be_left_out(fresh):
    en = fresh.lines("train.en")[:20]
    de = fresh.lines("train.de")[:20]
    fresh.write("train.en", [*en, *en[:3], "A man"])
    fresh.write("train.de", [*de, *de[:3], f"{de[0]} {de[1]} {de[2]}"])
    alone = ["teacher.model=null", "loss.nst=0", "data.max_tokens=99"]
    output = fresh("cache", *alone).ok().err
    assert "24 samples" in output and "exact duplicates kept: 3" in output and "3 times as long: 1" in output
    output = fresh("cache", *alone, "data.exclude_duplicates=true", "data.max_length_ratio=3").ok().err
    assert "20 samples" in output and "as exact duplicates: 3" in output and "unequal lengths: 1" in output


def test_files_whose_lines_end_in_cr_alone_are_not_read_as_one_sentence(tmp_path):
    (tmp_path / "val.en").write_bytes(b"A dog.\rA cat.\r")
    (tmp_path / "val.de").write_bytes(b"Ein Hund.\rEine Katze.\r")
    with pytest.raises(UserError, match="end in CR alone"):
        list(read_line_pairs(tmp_path / "val.en", tmp_path / "val.de"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "Deutsch\tEnglisch\nEin Hund.\tA dog.\n"),
        ("a.tsv", "Allemand\tAnglais\nEin Hund.\tA dog.\n"),
        ("a.csv", "German words,English words\nEin Hund.,A dog.\n"),
        ("a.csv", "No., Text (German), Text (English)\n1, Ein Hund., A dog.\n"),
        ("A.TSV.GZ", '"de"\t"en"\n"Ein Hund."\t"A dog."\n'),
    ],
)
def test_a_header_names_the_languages_in_any_language(name, content):
    assert read(name, content.encode()) == [("A dog.", "Ein Hund.")]


@pytest.mark.parametrize(("code", "name"), [("id", "Indonesian"), ("no", "Norwegian")])
def test_a_column_of_row_numbers_is_no_language(code, name):
    languages = ("en", code)
    assert read("a.csv", f"{code.title()},English,{name}\n1,A dog.,Ya.\n".encode(), languages) == [("A dog.", "Ya.")]
    assert read("a.csv", f"en,{code}\nA dog.,Ya.\n".encode(), languages) == [("A dog.", "Ya.")]
    for file, content in [
        ("a.csv", f"{code},English,Theirs\nx1,A dog.,Ya.\n"),
        ("a.csv", f"{code},en\n1,A dog.\n"),
        ("a.csv", f"{code},en,de\ns-001,A dog.,Ein Hund.\n"),
        ("a.jsonl", json.dumps({code: "1", "en": "A dog."})),
    ]:
        with pytest.raises(UserError, match=r"numbers? the rows"):
            read(file, content.encode(), languages)


def test_a_tsv_files_quotes_stay_unless_it_shows_that_they_enclose_cells():
    assert read("a.tsv", b'"Go!"\t"Geh!"\nA dog.\tEin Hund.\n')[0] == ('"Go!"', '"Geh!"')
    assert read("a.tsv", b'"Yes, go."\t"Ja, geh."\nGo.\tGeh.\n' * 5)[0] == ("Yes, go.", "Ja, geh.")


def test_a_translation_memorys_words_stay_apart_and_each_version_is_a_pair():
    english = "First<ph>&lt;br/&gt;</ph>second<!-- note --> <bpt>b</bpt>o<ept>b</ept>ne<ph>{0}</ph>."
    variants = [("en", english), ("de", "Erste"), ("de", "Zweite")]
    unit = "".join(f'<tuv xml:lang="{code}"><seg>{text}</seg></tuv>' for code, text in variants)
    pairs = read("a.tmx", f"<tmx><body><tu>{unit}</tu></body></tmx>".encode())
    assert pairs == [("First second one.", "Erste"), ("First second one.", "Zweite")]


def test_a_catalogue_gives_its_translated_messages_and_their_plurals():
    entries = [
        'msgctxt "menu"\nmsgid "Open"\nmsgstr "Öffnen"\n',
        'msgid "%d file"\nmsgid_plural "%d files"\nmsgstr[0] "%d Datei"\nmsgstr[1] "%d Dateien"\n',
        '#, fuzzy\nmsgid "Close"\nmsgstr "Nah"\n',
        'msgid "Later"\nmsgstr ""\n',
        '#~ msgid "Old"\n#~ msgstr "Alt"\n',
    ]
    content = "\n".join([PO_HEADER, *entries]).encode()
    expected = [("Open", "Öffnen"), ("%d file", "%d Datei"), ("%d files", "%d Dateien")]
    assert read("a.po", content) == expected
    assert read("a.po", content, ("de", "en")) == [pair[::-1] for pair in expected]


def test_held_out_pairs_are_not_reported_as_overlap_and_the_log_names_the_columns(fresh):
    as_table(fresh, "train", "excel.csv")
    for path in fresh.data.glob("val.*"):
        path.unlink()
    output = " ".join(fresh("run", "train.steps=1", "decode.beam=1").ok().err.split())
    assert "Held out 30 training examples for validation" in output and "is also in the validation" not in output
    assert "train.csv has en in the column 'English', and de in 'German'." in output
    assert "| target: ⟦" in dkd("inspect", fresh.cache).ok().out


def test_a_huge_line_is_left_out_without_being_tokenized_whole(fresh, monkeypatch):
    for language in ("en", "de"):
        fresh.write(f"train.{language}", [*fresh.lines(f"train.{language}")[:20], "A man sits " * 1_000_000])
    lengths = []
    encode = Vocabulary.encode
    monkeypatch.setattr(
        Vocabulary, "encode", lambda self, lines: lengths.extend(map(len, lines)) or encode(self, lines)
    )
    assert (
        "20 samples; pairs left out for their length: 1" in fresh("cache", "teacher.model=null", "loss.nst=0").ok().err
    )
    assert max(lengths) == 100_000
