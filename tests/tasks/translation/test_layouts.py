"""Parallel corpora as they are published: in many files, in a Hub repository's layout, or saved by `datasets`."""

import gzip
import json
from pathlib import Path

import pyarrow
import pytest

from dkd.errors import UserError
from dkd.sdk.registry import load_task
from dkd.tasks.translation.data.files import subset_for_languages
from tests.conftest import column, contents, dkd
from tests.sdk.corpus.published import NAME, serving_hub
from tests.tasks.translation.test_corpus import FORMS, jsonl, parquet

PAIRS = [(f"Dog number {number} runs.", f"Hund Nummer {number} läuft.") for number in range(120)]
TRAIN = PAIRS[:100]
VAL = PAIRS[100:110]
TEST = PAIRS[110:]
nested = FORMS["nested.parquet"]


def write(files, root=Path("corpus")):
    """Writes these files, each given as text or bytes under its path in `root`."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def sides(stem, pairs):
    """Returns the two plain files of these pairs."""
    return {f"{stem}.en": "".join(f"{en}\n" for en, _ in pairs), f"{stem}.de": "".join(f"{de}\n" for _, de in pairs)}


def data_of(*overrides):
    return load_task("translation/smoke", ["data.root=corpus", *overrides]).data_spec


def pairs_of(data, split):
    return [(pair["source"], pair["target"]) for pair in data.read(split)]


def repository(train, validation=None, test=None, card=True):
    """Returns the files of a repository that is laid out as wmt14 is, with the subsets de-en and fr-en."""
    third = len(train) // 3
    shards = [train[:third], train[third : 2 * third], train[2 * third :]]
    files = {f"de-en/train-{index:05}-of-00003.parquet": nested(shard) for index, shard in enumerate(shards)}
    splits = ["train"]
    for split, pairs in (("validation", validation), ("test", test)):
        if pairs:
            files[f"de-en/{split}-00000-of-00001.parquet"] = nested(pairs)
            splits.append(split)
    files["fr-en/train-00000-of-00001.parquet"] = parquet([{"translation": {"fr": "Un chien.", "en": "A dog."}}])

    if card:
        configs = []
        for subset, subset_splits in (("fr-en", ["train"]), ("de-en", splits)):
            data_files = [{"split": split, "path": f"{subset}/{split}-*"} for split in subset_splits]
            configs.append({"config_name": subset, "default": subset == "fr-en", "data_files": data_files})
        files["README.md"] = f"---\nconfigs: {json.dumps(configs)}\n---\n"
    return files


def saved(folder, *shards):
    """Returns the files that `Dataset.save_to_disk` writes."""
    files = {}
    for index, pairs in enumerate(shards):
        table = pyarrow.Table.from_pylist([{"translation": {"de": de, "en": en}} for en, de in pairs])
        sink = pyarrow.BufferOutputStream()
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        files[f"data-{index:05}-of-{len(shards):05}.arrow"] = sink.getvalue().to_pybytes()
    files["state.json"] = json.dumps({"_data_files": [{"filename": name} for name in files]})
    files["dataset_info.json"] = "{}"
    return {f"{folder}/{name}": content for name, content in files.items()}


SCORED = sides("val", VAL) | sides("test", TEST)
LAYOUTS = {
    "numbered plain files": (
        sides("train-01", TRAIN[:30]) | sides("train-02", TRAIN[30:]) | sides("dev", VAL) | sides("test", TEST),
        [],
    ),
    "a folder of plain files, one of them compressed": (
        sides("train/part2", TRAIN[:30])
        | {"train/part10.en": sides("", TRAIN[30:])[".en"]}
        | {"train/part10.de.gz": gzip.compress(sides("", TRAIN[30:])[".de"].encode())}
        | SCORED,
        [],
    ),
    "globs of plain files": (
        sides("europarl.de-en", TRAIN[:30]) | sides("news.de-en", TRAIN[30:]) | SCORED,
        ["data.files.train=*.de-en.*"],
    ),
    "a glob of tables with an empty one": (
        {"x/a.csv": FORMS["excel.csv"](TRAIN[:7]), "x/b.csv": "", "x/c.csv": FORMS["excel.csv"](TRAIN[7:])} | SCORED,
        ["data.files.train=x/*.csv"],
    ),
    "a repository": (repository(TRAIN, VAL, TEST), []),
    "a repository without a card": (repository(TRAIN, VAL, TEST, card=False), []),
    "save_to_disk": (
        saved("train", TRAIN[:50], TRAIN[50:])
        | saved("validation", VAL)
        | saved("test", TEST)
        | {"dataset_dict.json": '{"splits": ["train", "validation", "test"]}'},
        [],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_splits_and_fingerprints(layout):
    files, overrides = LAYOUTS[layout]
    write(files)
    write(sides("train", TRAIN) | SCORED, Path("single"))
    data = data_of(*overrides)
    single = data_of("data.root=single")

    assert data.splits == single.splits
    for split, pairs in (("train", TRAIN), ("val", VAL), ("test", TEST)):
        assert pairs_of(data, split) == pairs
        assert data.sources(split, required=True) == single.sources(split, required=True)


def test_a_repository_gives_the_same_cache_and_run_as_plain_files(fresh, finished):
    data = fresh.task().data_spec
    files = repository(*(pairs_of(data, split) for split in ("train", "val", "test")))
    for path in fresh.data.iterdir():
        path.unlink()
    write(files, fresh.data)

    assert "has 3 files, from de-en/train-00000-of-00003.parquet" in " ".join(fresh("run").ok().err.split())
    assert contents(fresh.cache) == contents(finished.cache)
    assert column(fresh.output, "loss") == column(finished.output, "loss")


@pytest.mark.parametrize("files", [repository(TRAIN), saved(".", TRAIN)], ids=["repository", "save_to_disk"])
def test_a_data_set_with_only_training_pairs_holds_out_what_a_single_file_does(files):
    write(files)
    write(sides("train", TRAIN[::-1]), Path("single"))
    data = data_of()
    assert data.splits.train_contains_validation and not data.splits.tests
    assert len(pairs_of(data, "val")) == 5
    assert pairs_of(data, "val") == pairs_of(data_of("data.root=single"), "val")


def test_a_hub_data_set_is_fetched_in_one_subset_and_needs_only_training_pairs():
    write(repository(TRAIN))
    arguments = ["translation/smoke", f"data.hub={NAME}", "tracking.uri=none", "decode.beam=1", "--ranks=1", "--json"]
    with serving_hub() as hub:
        commit = hub.publish(Path("corpus"))
        results = dkd("run", *arguments, "train.steps=1").json
        assert sorted(hub.downloads) == ["README.md", *(f"de-en/train-0000{n}-of-00003.parquet" for n in range(3))]
        assert (list(results["scores"]), results["held_out_examples"]) == (["val"], 5)
        assert commit in Path("runs/smoke/recipe.yaml").read_text()
        assert [path.name.startswith(NAME.split("/")[1]) for path in Path("caches").glob("*-en-de-*")] == [True]

        hub.requests.clear()
        dkd("run", *arguments, "train.steps=2").ok()
        dkd("evaluate", "runs/smoke").ok()
        assert hub.requests == []


def test_a_hub_data_set_may_have_plain_files_and_documents():
    write(sides("train-0", TRAIN) | sides("dev", VAL) | {"books/a.txt": "A dog. A cat.", "train-0.fr": "Non."})
    with serving_hub() as hub:
        hub.publish(Path("corpus"))
        data = data_of("data.root=null", f"data.hub={NAME}", "teacher.translator=t5", "data.monolingual=books")
        data.fetch()
        assert "train-0.fr" not in hub.downloads
        assert (pairs_of(data, "train"), pairs_of(data, "val")) == (TRAIN, VAL)
        assert list(data.corpus.lines("books", "en")) == ["A dog.", "A cat."]


def test_another_corpus_may_have_many_files():
    write(sides("train", TRAIN) | {"news/1.tsv": FORMS["plain.tsv"](VAL), "news/2.tsv": FORMS["plain.tsv"](TEST)})
    assert pairs_of(data_of("data.corpora.news=0.5"), "news") == VAL + TEST


def test_a_file_with_just_the_splits_name_goes_before_every_other_layout():
    others = sides("train-01", VAL) | sides("dev", TEST) | repository(TEST, TEST, TEST, card=False)
    write({"train.tsv": FORMS["plain.tsv"](TRAIN), "val.tsv": FORMS["plain.tsv"](VAL)} | others)
    data = data_of()
    assert (pairs_of(data, "train"), pairs_of(data, "val"), data.splits.tests) == (TRAIN, VAL, ())


@pytest.mark.parametrize(
    ("names", "languages", "subset"),
    [
        (["cs-en", "de-en", "de-fr"], ("en", "de"), "de-en"),
        (["iwslt2017-de-en", "iwslt2017-en-de"], ("en", "de"), "iwslt2017-en-de"),
        (["deu_Latn-eng_Latn", "deu_Latn-fra_Latn"], ("en", "de"), "deu_Latn-eng_Latn"),
        (["en-pt", "en-pt-BR"], ("en", "pt-BR"), "en-pt-BR"),
        (["news-de-en", "talks-de-en"], ("en", "de"), None),
        (["default", "images", "de", "code-en"], ("en", "de"), None),
    ],
)
def test_the_languages_choose_a_subset_only_if_one_fits(names, languages, subset):
    assert subset_for_languages(names, languages) == subset


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            # The totals agree, so only a check of each pair of files can tell.
            {"train-1.en": "A\nB\n", "train-1.de": "A\n", "train-2.en": "C\n", "train-2.de": "B\nC\n"},
            "train-1.en has 2 lines and .*train-1.de has 1",
        ),
        (sides("train/a", VAL) | {"train/b.de": "B\n"}, "b.en does not exist"),
        ({"train/a.en": "A\n", "train/b.de": "B\n"}, "a.de does not exist"),
        ({"train-1.en": "A\n"}, "train-1.de does not exist"),
        (
            {"train-0.tsv": "de\ten\nEin Hund.\tA dog.\n", "train-1.tsv": "Eine Katze.\tA cat.\n"},
            "train-1.tsv has its pairs in the columns number 1 and number 2",
        ),
        (sides("train/a", VAL) | {"train/b.jsonl": jsonl([{"en": "A", "de": "B"}])}, "could each be of train"),
        ({"news-de-en/train.parquet": nested(VAL), "talks-de-en/train.parquet": nested(VAL)}, "Set data.subset"),
        ({"train.txt": "A dog.\n"}, "train.en does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_do_not_make_one_split_are_refused(files, cause):
    write(files)
    with pytest.raises(UserError, match=cause):
        pairs_of(data_of(), "train")
