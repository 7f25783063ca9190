"""Every task, and a `Method`, reads a split in every table format, compression and layout."""

import random
from pathlib import Path

import pytest

from dkd import api
from dkd.config.files import parse_overrides, validate
from dkd.io.lines import COMPRESSIONS, compress_for
from dkd.io.tables import TABLE_FORMATS, encode_table
from dkd.sdk.method.data import MethodData
from dkd.sdk.method.hooks import Hooks
from dkd.sdk.registry import load_task
from tests.sdk.corpus.published import NAME, SAVED, SAVED_PAIRS, layouts, serving_hub, write_files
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
    # With a validation split of another name, no row is held out.
    records = load_task("lm/smoke", [f"data.root={path.parent}", "data.validation=other", *names]).data_spec.read(
        "train"
    )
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


# Layouts

ROWS = [
    {"id": number, "image": f"{number}.png", "question": f"Is {number} odd?", "answer": f"Ask {number}."}
    for number in range(200)
]
LAYOUTS = layouts(ROWS[:6], ROWS[6:8])
TASK_OVERRIDES = {
    "translation": ["data.columns.source=question", "data.columns.target=answer"],
    "lm": ["data.columns.prompt=question", "data.columns.completion=answer"],
    "vqa": ["data.languages=en", "data.zero_shot=[]"],
    "method": [],
}


def data_spec(task, *overrides):
    if task != "method":
        common_overrides = ["data.corpus=null", "data.root=null", "data.test=[]"]
        return load_task(f"{task}/smoke", [*common_overrides, *TASK_OVERRIDES[task], *overrides]).data_spec

    hooks = PairHooks(["question", "answer"])
    settings = parse_overrides([override.removeprefix("data.") for override in overrides])
    hooks.recipe = api.Recipe.model_construct(data=validate(api.Data, settings, "the test"))
    return MethodData(hooks)


def questions(task, data, split):
    if task == "vqa":
        return [question.text for group in data.corpus.splits[split].values() for question in group]
    records = data.read(split)
    if task == "lm":
        return [record["messages"][0]["content"] for record in records]
    return [record["source"] if task == "translation" else record["record"]["pair"][0] for record in records]


def assert_reads_the_rows(task, data):
    expected = [row["question"] for row in ROWS]
    assert questions(task, data, "train") == expected[:6]
    assert questions(task, data, "val") == expected[6:8]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("task", TASK_OVERRIDES)
def test_every_task_reads_every_layout_from_a_folder(task, layout):
    contents, overrides = LAYOUTS[layout]
    assert_reads_the_rows(task, data_spec(task, f"data.root={write_files('corpus', contents)}", *overrides))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("task", TASK_OVERRIDES)
def test_every_task_fetches_every_layout_from_the_hub(task, layout):
    contents, overrides = LAYOUTS[layout]
    images = {f"images/{row['image']}": row["question"] for row in ROWS[:8]}
    with serving_hub() as hub:
        hub.publish(write_files("published", contents | images))
        data = data_spec(task, f"data.hub={NAME}", *overrides)
        data.check_columns()
        data.fetch()
        hub.requests.clear()
        assert_reads_the_rows(task, data)
        assert not data.splits.train_contains_validation
        assert hub.requests == []
    assert not any(name.startswith("other/") for name in hub.downloads)


@pytest.mark.parametrize("task", ["lm", "vqa", "method"])
def test_a_task_reads_a_folder_that_datasets_saved(task):
    assert_reads_the_rows(task, data_spec(task, f"data.root={SAVED}"))


def test_translation_reads_a_folder_that_datasets_saved():
    data = load_task("translation/smoke", [f"data.root={SAVED_PAIRS}"]).data_spec
    assert [pair["target"] for pair in data.read("train")] == [f"Nummer {number}." for number in range(6)]
    assert [pair["source"] for pair in data.read("val")] == ["Number 6.", "Number 7."]


@pytest.mark.parametrize("task", TASK_OVERRIDES)
def test_every_task_holds_out_the_same_examples_in_any_order_and_nearly_so_after_growth(task):
    def held_out(name, rows):
        root = write_files(name, {"train.jsonl": rows})
        return set(questions(task, data_spec(task, f"data.root={root}"), "val"))

    chosen = held_out("sorted", ROWS[:196])
    assert len(chosen) >= 9
    assert held_out("shuffled", random.Random(0).sample(ROWS[:196], 196)) == chosen
    assert len(chosen - held_out("grown", ROWS)) <= 1
