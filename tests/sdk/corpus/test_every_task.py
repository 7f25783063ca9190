"""Every task, and a `Method`, reads a split in every table format and compression."""

from pathlib import Path

import pytest

from dkd import api
from dkd.io.lines import COMPRESSIONS, compress_for
from dkd.io.tables import TABLE_FORMATS, encode_table
from dkd.sdk.method.data import MethodData
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.registry import load_task
from tests.tasks.translation.test_corpus import po, tmx

PAIRS = [("Is it a café, or not?", "Ja; „schon“."), ('How many "cats"?', "Zwei.")]


class PairHooks(Hooks):
    """The least of a method that reading its corpus takes."""

    def __init__(self, columns):
        self.columns = columns
        self.recipe = api.Recipe.model_construct(data=api.Data(root=Path.cwd()))

    def record(self, row):
        return {"pair": tuple(row[column] for column in self.columns)}


PairHooks.__abstractmethods__ = frozenset()


def read_as_method(path, columns):
    records = MethodData(PairHooks(columns)).read("train")
    return [record["record"]["pair"] for record in records]


def read_as_translation(path, columns):
    overrides = [f"data.root={path.parent}", f"data.columns.source={columns[0]}", f"data.columns.target={columns[1]}"]
    records = load_task("translation/smoke", overrides).data_spec.read("train")
    return [(record["source"], record["target"]) for record in records]


def read_as_lm(path, columns):
    names = [f"data.columns.prompt={columns[0]}", f"data.columns.completion={columns[1]}"]
    records = load_task("lm/smoke", [f"data.root={path.parent}", *names]).data_spec.read("train")
    return [tuple(message["content"] for message in record["messages"]) for record in records]


def read_as_vqa(path, columns):
    names = [f"data.columns.question={columns[0]}", f"data.columns.answer={columns[1]}"]
    task = load_task("vqa/smoke", [f"data.root={path.parent}", f"data.train={path.name}", *names])
    questions = task.data_spec.corpus.training_questions.values()
    return [(question.text, *question.gold.scores) for question in questions]


@pytest.mark.parametrize("suffix", TABLE_FORMATS)
@pytest.mark.parametrize("read", [read_as_translation, read_as_lm, read_as_vqa, read_as_method])
def test_every_task_reads_every_table_format(read, suffix):
    rows = []
    for index, (question, reply) in enumerate(PAIRS):
        rows.append({"id": index, "image": f"{index}.png", "asked": question, "reply": reply})

    for compression in ("", *COMPRESSIONS):
        path = Path(f"train{suffix}{compression}").resolve()
        path.write_bytes(encode_table(path, rows, list(rows[0])))
        assert read(path, ("asked", "reply")) == PAIRS
        path.unlink()


@pytest.mark.parametrize(
    ("name", "encode", "columns"), [("train.tmx.gz", tmx, ("EN-US", "de-DE")), ("train.po", po, ("msgid", "msgstr"))]
)
@pytest.mark.parametrize("read", [read_as_translation, read_as_lm, read_as_method])
def test_every_task_of_texts_reads_a_translators_files(read, name, encode, columns):
    """These formats have no column for an image, which a VQA question needs."""
    path = Path(name).resolve()
    path.write_bytes(compress_for(path, encode(PAIRS)))
    assert read(path, columns) == PAIRS
