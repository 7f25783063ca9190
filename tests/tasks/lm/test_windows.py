"""A long text is split into windows, in which every token is predicted once."""

import hashlib
import json
import math
import tracemalloc
from collections import Counter
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dkd.api import open_column
from dkd.tasks.lm import overlap, released
from dkd.tasks.lm.passages import divide, passages_of
from dkd.tasks.lm.recipe import LmDataConfig
from dkd.tasks.lm.tokens import Encoder
from tests.conftest import contents, dkd
from tests.faults.jobs import run
from tests.tasks.lm.documents import labels_of, prose, trained_tokenizer

KINDS = ["gpt2", "llama3", "llama2"]
SHORT = ["data.max_tokens=64", "data.max_scored=2", "train.steps=1", "cache.teacher_records=0"]
tokenizer_of = cache(trained_tokenizer)


def windows_of(text, kind, max_tokens, passage_size=10**6):
    encoder = Encoder(tokenizer_of(kind), LmDataConfig(max_tokens=max_tokens))
    passages = passages_of({"text": text, "key": "k", "location": "a.txt"}, passage_size)
    return [window for passage in passages for window in encoder.sequences(passage, Counter())]


@settings(max_examples=40)
@given(
    kind=st.sampled_from(KINDS),
    length=st.integers(1, 3000),
    max_tokens=st.integers(2, 80),
    passage_size=st.sampled_from([100, 10**6]),
)
def test_the_windows_predict_each_token_of_the_whole_text_once(kind, length, max_tokens, passage_size):
    text = prose(length, seed=length)
    tokenizer = tokenizer_of(kind)
    windows = windows_of(text, kind, max_tokens, passage_size)

    assert labels_of(windows) == [*tokenizer(text)["input_ids"][1:], tokenizer.eos_token_id]
    assert max(len(window["ids"]) for window in windows) <= max_tokens
    assert {window["key"] for window in windows} == {"k"}


@pytest.mark.parametrize("kind", KINDS)
def test_a_window_opens_with_the_models_start_token_and_the_last_token_before_it(kind):
    text = prose(2000)
    windows = windows_of(text, kind, max_tokens=50)
    opening = [] if kind == "gpt2" else [0]
    assert {len(window["ids"]) for window in windows[:-1]} == {50}

    for before, window in zip(windows, windows[1:], strict=False):  # noqa: RUF007
        ((first_label, _),) = window["spans"]
        assert window["ids"][:first_label] == [*opening, before["ids"][-1]]


@pytest.mark.parametrize("text", ["x" * 1001, "你好" * 500, "你好\n\n" * 300, "a" + " " * 999 + "a"])
def test_a_text_with_no_words_loses_nothing_between_its_passages(text):
    windows = windows_of(text, "llama3", max_tokens=16, passage_size=101)
    assert tokenizer_of("llama3").decode(labels_of(windows)) == f"{text}</s>"


def test_an_edit_moves_no_distant_passage():
    text = prose(200_000)
    edited = f"{text[:30_000]} A new sentence. {text[30_000:]} And a new end."

    def passages(document):
        return [document[part.start : part.stop] for part in divide(document, range(len(document)), 2000)]

    assert "".join(passages(edited)) == edited
    assert len(passages(text)) > 50
    assert len(set(passages(edited)) - set(passages(text))) <= 3


@given(st.text(alphabet='ab \n\t\u2028e\u0301é"]', max_size=40), st.integers(1, 9))
def test_a_texts_key_is_the_one_that_released_caches_have_whatever_the_blocks(text, block_size):
    expected = hashlib.sha256(overlap._canonical_bytes(text)).hexdigest()[:16]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_BLOCK_CHARACTERS", block_size)
        assert overlap.text_key(text) == expected


def test_reading_a_huge_document_takes_a_few_times_its_size(fresh):
    (fresh.data / "huge.txt").write_text(prose(1_000_000).encode("ascii", "ignore").decode() * 5)
    data = fresh.task("data.train=huge").data_spec

    tracemalloc.start()
    lengths = [len(record["text"]) for record in data.read("huge")]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert sum(lengths) == (fresh.data / "huge.txt").stat().st_size
    assert max(lengths) <= 200_000 and peak_bytes < 4 * sum(lengths)


def test_text_files_are_trained_on_whole_and_a_scored_one_is_left_out(fresh):
    documents = [prose(length, seed=length) for length in (20, 700, 900)]
    for folder, texts in {"books": documents, "exam": [documents[1].replace(" ", "  ")]}.items():
        (fresh.data / folder).mkdir()
        for index, text in enumerate(texts):
            (fresh.data / folder / f"{index}.txt").write_text(text)
    overrides = [*SHORT, "data.train=books", "data.test=exam", "cache.shard_size=7"]

    log = " ".join(fresh("run", *overrides).ok().err.split())
    sequences = [sample.record for sample in fresh.samples(*overrides)]
    # The sample's tokenizer has a token for each byte. The first is not predicted, and the end token is.
    byte_counts = [len(text.encode()) for text in documents]
    window_counts = [math.ceil(count / 63) for count in byte_counts]
    assert len(labels_of(sequences)) == sum(byte_counts) and len(sequences) == sum(window_counts)
    assert "texts split into windows: 2" in log and f"windows: {sum(window_counts[1:])}" in log
    assert f"Left out {window_counts[1]} training examples" in log

    # Scored straight from the file, with no cache, the text has the same windows.
    (fresh.data / "again.txt").write_bytes((fresh.data / "exam/0.txt").read_bytes())
    scores = dkd("evaluate", fresh.output, "data.test=again", "--json").json["scores"]["again"]
    cached = json.loads((fresh.output / "results.json").read_text())["scores"]["exam"]
    assert scores["perplexity"] == pytest.approx(cached["perplexity"])


def test_passages_of_several_corpora_give_the_same_cache_on_any_ranks(fresh):
    (fresh.data / "book.txt").write_text(prose(450_000))
    overrides = ["data.corpora.book=2", "data.max_examples=5", "data.max_scored=2", "loss.kl=0"]
    fresh("cache", *overrides).ok()
    run("cache", fresh.arguments(*overrides, f"cache.dir={fresh.root / 'two'}", "cache.reuse=false"), 2).ok()
    assert contents(fresh.root / "two") == contents(fresh.cache)

    book_sequences = [sample.record for sample in fresh.samples(*overrides)[5:]]
    assert len(labels_of(book_sequences)) == (fresh.data / "book.txt").stat().st_size


@pytest.mark.parametrize("length", [20, 300])
def test_a_cache_that_cuts_serves_a_recipe_of_windows_only_if_it_has_cut_nothing(fresh, length):
    """With `data.long_text=cut`, a column has just the settings that dkd 0.2 gave it."""
    texts = [prose(length, seed)[:length] for seed in range(3)]
    fresh.write_rows("train.jsonl", [{"text": text} for text in texts])
    fresh("run", *SHORT, "data.long_text=cut").ok()
    (folder,) = fresh.cache.glob("tokens-*.train")
    before = contents(folder)
    assert "data.long_text" not in open_column(folder).settings

    log = fresh("run", *SHORT, f"output={fresh.root / 'new'}").ok().err
    assert ("Writing" in log) == (length == 300) == ("texts split into windows: 3" in " ".join(log.split()))
    assert contents(folder) == before
    assert "Writing" not in fresh("run", *SHORT, "train.steps=2").ok().err  # The first run goes on as it began.

    # Where the corpus is not at hand, the stored tokens show what was cut.
    (fresh.data / "train.jsonl").unlink()
    data = fresh.task(*SHORT, "data.long_text=windows").data_spec
    fault = released.fault_of_tokens(open_column(folder), data, "train", has_generated_replies=False)
    assert fault.is_grave == (length == 300)
