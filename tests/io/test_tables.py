"""Tables are written and read in every format."""

from pathlib import Path

import pytest

from dkd.io.tables import TABLE_FORMATS, encode_table, read_table

ROWS = [{"id": "a", "text": '=1+1, "so"\tthen'}, {"id": "b", "text": "'Größe'\nmore"}, {"id": "c"}]


def read(name, content, **options):
    Path(name).write_bytes(content)
    return [row for row, _ in read_table(Path(name), **options)]


@pytest.mark.parametrize("compression", ["", ".zst"])
@pytest.mark.parametrize("suffix", TABLE_FORMATS)
def test_an_encoded_table_comes_back_as_it_was(suffix, compression):
    name = f"table{suffix}{compression}"
    content = encode_table(Path(name), ROWS, ["id", "text"])
    assert read(name, content, drop_parquet_nulls=True) == ROWS


def test_parquet_keeps_its_nulls_unless_asked_and_takes_ids_of_two_types():
    content = encode_table(Path("a.parquet"), [{"id": 1, "text": "a"}, {"id": "b"}], ["id", "text"])
    assert read("a.parquet", content) == [{"id": "1", "text": "a"}, {"id": "b", "text": None}]


@pytest.mark.parametrize(
    ("content", "row"),
    [
        (b"text\none; two\n", {"text": "one; two"}),
        (b"id;text\n1;one, two, three\n", {"id": "1", "text": "one, two, three"}),
        (b'id,"a;b;c"\n1,two\n', {"id": "1", "a;b;c": "two"}),
    ],
)
def test_the_delimiter_is_one_that_the_header_has_and_that_divides_the_rows_alike(content, row):
    assert read("table.csv", content) == [row]


def test_a_row_knows_the_columns_of_its_empty_cells():
    (row,) = read("table.csv", b"Image ID,Answer,\n1,,\n")
    assert row == {"image_id": "1"}
    assert row.columns == ["image_id", "answer"]
