"""Question files in the layouts and formats that people have."""

import csv
import gzip
import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.errors import UserError
from dkd.images.names import image_name
from dkd.tasks.vqa.data.questions.answers import read_answers
from dkd.tasks.vqa.data.questions.column_names import parse_cell
from dkd.tasks.vqa.data.questions.reader import read_questions, read_split_questions

ROWS = [(1, 17, "Is it a café, or not?", "yes"), (2, 18, 'How many "cats"?', "2")]
CSV = 'id,image,question,answer\n1,17,"Is it a café, or not?",yes\n2,18,"How many ""cats""?",2\n'
FORMATS = {
    "vqa": {
        "q.json": {"info": {}, "questions": [{"question_id": k, "image_id": i, "question": q} for k, i, q, _ in ROWS]},
        "a.json": {"annotations": [{"question_id": k, "answers": [{"answer": a}] * 10} for k, _, _, a in ROWS]},
    },
    "lxmert": {
        "q.json": [
            {"question_id": k, "img_id": f"COCO_val2014_{i:012d}", "sent": q, "label": {a: 1}} for k, i, q, a in ROWS
        ]
    },
    "gqa": {"q.json": {str(k): {"imageId": str(i), "question": q, "answer": a} for k, i, q, a in ROWS}},
    "jsonl": {
        "q.jsonl": "".join(
            json.dumps({"id": float(k), "image": f"{i}.JPG", "question": q, "answer": a}) + "\n\n"
            for k, i, q, a in ROWS
        )
    },
    "csv": {"q.csv": CSV},
    "spreadsheet": {
        "q.CSV": "\nQuestion ID;Image;Question; Answers;\n1;17; Is it a café,  or not?;yes|yes;\n;;;;\n"
        '2;18;"How many\n""cats""?";2;\n'
    },
}
SAVED = {
    "clean": ("", str.encode),
    "gzipped": (".gz", lambda text: gzip.compress(text.encode())),
    "windows": ("", lambda text: text.rstrip().replace("\n", "\r\n").encode("utf-8-sig")),
    "decomposed": ("", lambda text: unicodedata.normalize("NFD", text).encode()),
}


def read(folder, files, saved="clean"):
    """Writes a split's files in one of the ways of `SAVED`, and reads their questions."""
    suffix, encode = SAVED[saved]
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps(content, indent=1, ensure_ascii=False)
        (folder / f"{name}{suffix}").write_bytes(encode(text))
    return read_split_questions(folder / f"{name}{suffix}" for name in files)


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_questions(tmp_path, name, saved):
    questions = read(tmp_path, FORMATS[name], saved)
    values = [(key, question.image, question.text, question.gold.scores) for key, question in questions.items()]
    assert values == [(str(key), str(image), text, {answer: 1}) for key, image, text, answer in ROWS]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"q.csv": CSV + "1,19,Why?,no\n"}, r"q.csv, line 4: the id 1 is repeated from .*line 2"),
        ({"q.json": '{"7": {"question": "A?"}, "7": {"question": "B?"}}'}, "q.json: the key or id '7' is repeated"),
        ({"q.csv": CSV + "3,19,Red, or blue?,red\n"}, "line 4 has 5 cells"),
        ({"q.csv": CSV + '3,19,"Why?,no\n'}, "line 4: not valid CSV"),
        ({"q.csv": CSV + "3,,Why?,no\n"}, "line 4 has no image"),
        ({"q.csv": CSV + "3,19,,no\n"}, "line 4 has no question"),
        ({"q.csv": "image,question\n17,Why?\n17,How?\n"}, "line 3: the id 17 is repeated.*an id of its own"),
        ({"q.csv": 'id,image,question\n1,17,"A\n2,18,B\n3,19,20"\n'}, "line 2: a cell starts with a quote"),
        ({"q.csv": "id,image,question,answers\n1,17,Why?,[a; b\n"}, "line 2: answers is not a whole list"),
        ({"q.csv": "My questions,,,\n" + CSV}, "line 2 has no id.*no title above it"),
        ({"q.csv": "id,image,text\n1,17,Why?\n"}, "line 2: the id 1 has no question"),
        ({"q.csv": "id,image,question\n"}, "q.csv has no questions"),
        ({"q.jsonl": '{"id": 1}\n{"id": 2,'}, "line 2, column 10: not valid JSON"),
        ({"q.json": ["Why?"]}, "item 1: expected a JSON object"),
        ({"q.json": [{"id": 1, "question": ["Why?"]}]}, "item 1: question is"),
        ({"q.json": [{"id": 1, "question": "Why?", "label": 3}]}, "item 1: label should"),
        ({"q.xlsx": "PK"}, "q.xlsx is not a .json"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files)


def test_image_ids():
    names = ["132417", "COCO_train2014_000000132417", "photos\\000000132417.jpeg", "n161313.jpg", "v1.2", "0"]
    assert list(map(image_name, names)) == ["132417", "132417", "photos/132417", "n161313", "v1.2", "0"]


def test_an_answer_list_is_a_list_a_mapping_or_lines(tmp_path):
    files = {"a.json": '["no", "é"]', "b.json": '{"é": 1, "no": 0}', "c.txt": "no \r\ne\u0301\n\n", "d.txt": "no\ré\r"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert read_answers(tmp_path / name) == ["no", "é"]
    for text, message in {'["no", "no"]': "answers 1 and 2 are both", '{"no": 0, "yes": 2}': "not an answer"}.items():
        (tmp_path / "a.json").write_text(text)
        with pytest.raises(UserError, match=message):
            read_answers(tmp_path / "a.json")


def test_a_csv_takes_the_names_that_gqa_has_and_keeps_a_price(tmp_path):
    (tmp_path / "q.csv").write_text("questionId,imageId,question,answer\n7,n12,How much is it?,5.00\n")
    (question,) = read_questions(tmp_path / "q.csv")
    assert (question.id, question.image, list(question.gold.scores)) == ("7", "n12", ["5.00"])


def test_a_csv_from_pandas_or_a_mac(tmp_path):
    (tmp_path / "q.csv").write_bytes(b"id,image,question,answer\r1.0,10.0,How many?,2.0\r2.0,10.0,Is it 2.0?,no\r")
    questions = read_split_questions([tmp_path / "q.csv"]).values()
    assert [(q.key, q.image, q.text, list(q.gold.scores)) for q in questions] == [
        ("1", "10", "How many?", ["2.0"]),
        ("2", "10", "Is it 2.0?", ["no"]),
    ]
    assert next(iter(questions)).gold.score("2") == 1


@pytest.mark.parametrize(
    "texts",
    [
        ['"Exit" is on which sign?', "Is it on?"],
        ['"Exit” is on which sign?', "Is it on?", 'Is it longer than 5"', "Why?"],
    ],
)
def test_a_tsv_may_have_quotes_as_they_are_or_as_a_spreadsheet_writes_them(tmp_path, texts):
    rows = [["id", "image", "question", "answer"], *([str(n), "1", text, "no"] for n, text in enumerate(texts))]
    (tmp_path / "plain.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    with (tmp_path / "quoted.tsv").open("w") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    for name in ("plain.tsv", "quoted.tsv"):
        assert [question.text for question in read_questions(tmp_path / name)] == texts


@given(st.lists(st.text("ab'\",[] {}1\\é", min_size=1), min_size=1), st.sampled_from([repr, json.dumps, np.array]))
def test_a_list_in_a_cell_comes_back_as_it_was(answers, write):
    assert parse_cell(str(write(answers))) == answers


def test_an_id_keeps_the_type_that_its_file_gives_it(tmp_path):
    (tmp_path / "q.jsonl").write_text('{"id": 7, "question": "Why?"}\n{"id": "8.0", "question": "How?"}\n')
    assert [question.id for question in read_questions(tmp_path / "q.jsonl")] == [7, "8.0"]
