"""A language teacher is asked only about new prompts and sequences, and the cache is as if it were built at once."""

import csv
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from dkd.api import Generation, open_column
from dkd.cache.joined import JoinedReader, check_cache
from dkd.cache.versions import with_fitting_cache_folder
from dkd.tasks.lm import sample
from dkd.tasks.lm.replies import Reply
from tests.conftest import column, flip_byte
from tests.formats.write import TINY, chats_recipe
from tests.launching import ROOT, accelerate, launch, lengthy
from tests.tasks.lm import asking
from tests.tasks.lm.asking import Asked, watching_the_teacher
from tests.tasks.lm.families import tiny_model
from tests.tasks.lm.projects import LmProject

LIMIT = 6
GENERATE = f"teacher.generate={LIMIT}"
AT_ONCE = ["cache.dir=at-once/cache", "cache.reuse=false"]
STOP_TOKEN_IDS = [1, *range(100, 130)]
"""With so many stop tokens, about half of a random teacher's replies end within `LIMIT`."""
PROMPT_TOKENS = 22
"""The chat template makes this many tokens of the prompt of each of `numbered_rows`."""
with_and_without_replies = pytest.mark.parametrize(
    "overrides", [pytest.param([], marks=lengthy), [GENERATE]], ids=["targets", "replies"]
)
"""A recipe with generated replies has targets too, so it covers both columns."""


class Corpus(LmProject):
    """A project whose files the test writes, and whose cache is found again after they change."""

    def arguments(self, *overrides):
        return super().arguments("data.corpus=null", "cache.dir=null", "cache.teacher_records=0", *overrides)

    def task(self, *overrides):
        return with_fitting_cache_folder(super().task(*overrides))

    def ask(self, *overrides):
        """Runs the cache job, and returns what the teacher was given. It keeps the job's messages in `log`."""
        with watching_the_teacher() as asked:
            self.log = self("cache", *overrides).ok().err
        return asked

    def split_samples(self, *overrides):
        """Returns each split's samples, with all their columns joined."""
        task = self.task(*overrides)
        cache = check_cache(task)
        samples = {}
        for split in task.teacher_spec.tokens:
            reader = JoinedReader(cache, split, cache.stored_fields(split))
            samples[split] = reader.read(range(len(reader)))
        return samples

    def sequences(self, split, *overrides):
        return [sample.record["ids"] for sample in self.split_samples(*overrides)[split]]

    def replies(self, *overrides):
        return [Reply.of(sample.record) for sample in self.split_samples(*overrides)["train"]]

    def counts(self, *overrides):
        """Returns what each split of each column has counted."""
        task = self.task(*overrides)
        manifests = check_cache(task).manifests
        return [manifests[column.name].splits[column.split].counts for column in task.teacher_spec.columns()]

    def assert_is_as_if_built_at_once(self, *overrides):
        self.ask(*overrides, *AT_ONCE)
        assert self.counts(*overrides) == self.counts(*overrides, *AT_ONCE)

        expected_samples = self.split_samples(*overrides, *AT_ONCE)
        for split, samples in self.split_samples(*overrides).items():
            for actual, expected in zip(samples, expected_samples[split], strict=True):
                assert (actual.record, actual.lengths) == (expected.record, expected.lengths)
                assert actual.arrays.keys() == expected.arrays.keys()
                if actual.arrays:
                    assert_same_targets(actual.arrays, expected.arrays)
        shutil.rmtree("at-once")


def assert_same_targets(actual, expected):
    """Checks that the targets are equal but for a float's last digit, which depends on the batch and the machine.

    That digit can also tip a draw from the tail over to the next token, in rare cases.
    """
    assert actual["target_ids"].dtype == expected["target_ids"].dtype
    different_ids = actual["target_ids"] != expected["target_ids"]
    assert different_ids.sum() <= max(1, 0.01 * different_ids.size)
    is_half = expected["target_probs"].dtype == np.float16
    tolerance = 1e-3 if is_half else 1e-4
    np.testing.assert_allclose(actual["target_probs"], expected["target_probs"], rtol=tolerance, atol=1e-7, strict=True)


def numbered_rows(start, stop):
    return [{"prompt": f"{number:03}", "completion": f"It is {number}."} for number in range(start, stop)]


def new_items(after, before):
    return sorted(item for item in after if item not in before)


@pytest.fixture
def corpus(tmp_path):
    project = Corpus(tmp_path / "project")
    sample.write(project.data)
    (project.data / "teacher/generation_config.json").write_text(json.dumps({"eos_token_id": STOP_TOKEN_IDS}))
    project.write_rows("train.jsonl", numbered_rows(0, 40))
    project.write_rows("val.jsonl", numbered_rows(900, 903))
    project.write_rows("test.jsonl", numbered_rows(910, 913))
    return project


def shuffled_and_edited(rows):
    """Returns the rows in another order, with one edited, one deleted and one added."""
    rows = list(rows)
    rows[7] = {"prompt": "Edited?", "completion": "Yes."}
    del rows[20]
    rows.append({"prompt": "Added?", "completion": "Yes."})
    random.Random(0).shuffle(rows)
    return rows


@pytest.mark.parametrize(
    "overrides",
    [[], [GENERATE], pytest.param(["teacher.top_k=null"], marks=lengthy)],
    ids=["sparse", "replies", "dense"],
)
def test_a_shuffled_and_edited_corpus_costs_only_its_new_rows_and_trains_the_same(corpus, overrides):
    rows = numbered_rows(0, 100)
    corpus.write_rows("train.jsonl", rows)
    assert len(corpus.ask(*overrides).sequences) == 106
    before = corpus.sequences("train", *overrides)

    corpus.write_rows("train.jsonl", shuffled_and_edited(rows))
    asked = corpus.ask(*overrides)
    assert len(asked.sequences) == 2
    assert sorted(asked.sequences) == new_items(corpus.sequences("train", *overrides), before)
    assert len(asked.prompts) == (2 if GENERATE in overrides else 0)
    assert "reused 98, computed 2" in corpus.log

    corpus("run", *overrides, "train.steps=4").ok()
    corpus("run", *overrides, "train.steps=4", *AT_ONCE, "output=other").ok()
    assert column(corpus.output, "loss") == pytest.approx(column(Path("other"), "loss"), rel=1e-4)
    corpus.assert_is_as_if_built_at_once(*overrides)


@lengthy
def test_two_ranks_together_ask_about_each_new_row_once(corpus):
    rows = numbered_rows(0, 100)
    corpus.write_rows("train.jsonl", rows)
    corpus.ask(GENERATE)
    before = corpus.sequences("train", GENERATE)

    corpus.write_rows("train.jsonl", shuffled_and_edited(rows))
    launch([*accelerate(2), asking.__file__, "cache", *corpus.arguments(GENERATE)]).ok()
    first, second = (Asked(**json.loads(Path(f"asked-{rank}.json").read_text())) for rank in range(2))
    assert len(first.prompts + second.prompts) == 2
    assert sorted(first.sequences + second.sequences) == new_items(corpus.sequences("train", GENERATE), before)
    corpus.assert_is_as_if_built_at_once(GENERATE)


def test_appended_rows_are_all_that_is_asked_and_the_full_shards_are_linked(corpus):
    corpus.ask(GENERATE)
    corpus.write_rows("train.jsonl", numbered_rows(0, 43))
    asked = corpus.ask(GENERATE)
    assert asked.prompts == [reply.prompt_ids for reply in corpus.replies(GENERATE)[40:]]
    assert sorted(asked.sequences) == sorted(corpus.sequences("train", GENERATE)[40:])
    assert asked.passes == []

    first_shards = list(Path("caches").glob("*/*/train-000000.tar"))
    assert len(first_shards) == 4
    assert len({path.stat().st_ino for path in first_shards}) == 2  # The tokens and the targets.


def test_edited_completions_cost_nothing_where_the_teacher_writes_them(corpus):
    corpus.ask(GENERATE)
    corpus.write_rows("train.jsonl", [row | {"completion": "Who knows?"} for row in numbered_rows(0, 40)])
    assert corpus.ask(GENERATE) == Asked()


def test_a_reply_that_leaves_the_loss_makes_a_new_input(corpus):
    turns = [{"role": role, "content": "Hello"} for role in ["user", "assistant"] * 2]
    corpus.write_rows("train.jsonl", [{"messages": turns}])
    corpus.ask()
    before = corpus.sequences("train")

    turns[1]["weight"] = 0
    corpus.write_rows("train.jsonl", [{"messages": turns}])
    assert corpus.ask().sequences == before
    corpus.assert_is_as_if_built_at_once()


@with_and_without_replies
def test_a_larger_holdout_costs_only_the_row_that_is_now_scored(corpus, overrides):
    corpus.ask(*overrides, "data.holdout=2")
    before = corpus.sequences("val", *overrides, "data.holdout=2")

    asked = corpus.ask(*overrides, "data.holdout=3")
    assert (len(asked.sequences), len(asked.prompts)) == (1, 0)
    assert asked.sequences == new_items(corpus.sequences("val", *overrides, "data.holdout=3"), before)
    corpus.assert_is_as_if_built_at_once(*overrides, "data.holdout=3")


@with_and_without_replies
def test_a_length_limit_that_cuts_nothing_does_not_load_the_teacher(corpus, overrides):
    corpus.ask(*overrides, "data.max_tokens=100")
    for max_tokens in (50, 200):
        assert corpus.ask(*overrides, f"data.max_tokens={max_tokens}") == Asked()
    corpus.assert_is_as_if_built_at_once(*overrides, "data.max_tokens=50")


def test_a_length_limit_that_cuts_one_row_costs_that_row(corpus):
    corpus.write_rows("train.jsonl", [*numbered_rows(0, 5), {"prompt": "Long?", "completion": "Very. " * 20}])
    corpus.ask()
    assert [len(ids) for ids in corpus.ask("data.max_tokens=50").sequences] == [50]
    corpus.assert_is_as_if_built_at_once("data.max_tokens=50")


@pytest.mark.parametrize(
    "lower", ["teacher.generate=3", pytest.param(f"data.max_tokens={PROMPT_TOKENS + 3}", marks=lengthy)]
)
def test_replies_are_cut_for_a_lower_limit_and_written_again_only_if_they_were_cut(corpus, lower):
    corpus.ask(GENERATE, lower, "loss.kl=0")
    short_replies = corpus.replies(GENERATE, lower, "loss.kl=0")
    cut_prompts = [prompt for prompt, reply in short_replies if reply[-1] not in STOP_TOKEN_IDS]
    assert 0 < len(cut_prompts) < len(short_replies)
    assert {len(reply) for prompt, reply in short_replies if prompt in cut_prompts} == {3}

    assert sorted(corpus.ask(GENERATE).prompts) == sorted(cut_prompts)
    corpus.assert_is_as_if_built_at_once(GENERATE)

    # The newest replies are too short for the last limit, and so the longer ones must be found behind them.
    for limit in (2, 5):
        assert corpus.ask(f"teacher.generate={limit}").prompts == []
        corpus.assert_is_as_if_built_at_once(f"teacher.generate={limit}")


def test_a_prompt_with_no_room_for_a_reply_is_counted_until_it_gets_one(corpus):
    rows = [{"prompt": "Long? " * 20}, *numbered_rows(0, 5)]
    corpus.write_rows("train.jsonl", rows)
    assert len(corpus.ask(GENERATE, "data.max_tokens=50").prompts) == 5

    corpus.write_rows("train.jsonl", rows[::-1])
    assert corpus.ask(GENERATE, "data.max_tokens=50") == Asked()
    assert corpus.counts(GENERATE, "data.max_tokens=50")[0]["examples left out, with no room for a reply"] == 1
    assert [len(ids) for ids in corpus.ask(GENERATE).prompts] == [PROMPT_TOKENS - 3 + 120]


def test_another_or_an_edited_test_set_costs_only_its_new_rows(corpus):
    corpus.ask()
    corpus.write_rows("more.jsonl", [*corpus.rows("val.jsonl"), *numbered_rows(912, 914)])
    assert corpus.ask("data.test=more").sequences == corpus.sequences("more", "data.test=more")[-1:]

    corpus.write_rows("test.jsonl", numbered_rows(910, 915))
    assert corpus.ask().sequences == corpus.sequences("test")[-1:]
    corpus.assert_is_as_if_built_at_once()


def test_a_scored_splits_own_replies_never_pass_for_the_teachers(corpus):
    answered, unanswered = numbered_rows(910, 912)
    del unanswered["completion"]
    corpus.write_rows("test.jsonl", [answered, unanswered])
    corpus.ask(GENERATE)

    del answered["completion"]
    corpus.write_rows("more.jsonl", [unanswered, answered])
    overrides = [GENERATE, "data.test=more", "data.max_tokens=99"]
    asked = corpus.ask(*overrides)
    assert asked.prompts == [corpus.sequences("more", *overrides)[1][:PROMPT_TOKENS]]
    corpus.assert_is_as_if_built_at_once(*overrides)


def test_other_column_names_and_another_file_format_do_not_load_the_teacher(corpus):
    corpus.ask(GENERATE)
    for split in ("train", "val", "test"):
        rows = corpus.rows(f"{split}.jsonl")
        (corpus.data / f"{split}.jsonl").unlink()
        with (corpus.data / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["q", "a"], *(row.values() for row in rows)])

    assert corpus.ask(GENERATE, "data.columns.prompt=q", "data.columns.completion=a") == Asked()
    assert "reused 40, computed 0" in corpus.log


@pytest.mark.parametrize(
    ("overrides", "prompts", "sequences"),
    [
        (["teacher.top_k=5"], 0, 40),
        (["teacher.tail_samples=5"], 0, 40),
        (["teacher.temperature=2", "loss.temperature=2"], 0, 40),
        (["cache.dtype=float32"], 0, 40),
        (["teacher.precision=bf16"], 40, 46),
        (["teacher.model=./other/teacher"], 40, 46),
    ],
    ids=["top_k", "tail_samples", "temperature", "dtype", "precision", "weights"],
)
def test_nothing_is_reused_that_something_else_shaped(corpus, overrides, prompts, sequences):
    shutil.copytree(corpus.data / "teacher", "other/teacher")
    tiny_model("llama", max_position_embeddings=2048).save_pretrained("other/teacher")
    corpus.ask(GENERATE)
    asked = corpus.ask(GENERATE, *overrides)
    assert (len(asked.prompts), len(asked.sequences)) == (prompts, sequences)


def test_the_tails_draws_do_not_depend_on_the_batch_where_a_sequence_has_several_blocks(corpus, monkeypatch):
    monkeypatch.setattr("dkd.sdk.targets.blockwise._CPU_LOGITS_PER_BLOCK", 4 * 264)
    corpus.ask("teacher.batch_tokens=1")
    corpus.assert_is_as_if_built_at_once()


def test_tokens_with_no_generated_replies_have_no_keys(corpus):
    corpus.ask(GENERATE)
    names = {path.parent.name.split("-")[0] + " " + path.name for path in Path("caches").glob("*/*/*.keys.npy")}
    assert {name for name in names if "tokens" in name} == {"tokens train.keys.npy"}


def test_the_rows_of_a_damaged_shard_are_asked_again(corpus):
    corpus.ask()
    flip_byte(next(Path("caches").glob("*/targets-*/train-000001.tar")), 2000)
    corpus.write_rows("train.jsonl", numbered_rows(0, 40)[::-1])
    assert corpus.ask().sequences == corpus.sequences("train")[:8]
    corpus.assert_is_as_if_built_at_once()


@with_and_without_replies
def test_another_corpus_costs_its_rows_once_whatever_its_weight(corpus, overrides):
    corpus.ask(*overrides)
    corpus.write_rows("news.jsonl", numbered_rows(200, 205))
    asked = corpus.ask(*overrides, "data.corpora.news=3")
    assert (len(asked.sequences), len(asked.prompts)) == (5, 5 if overrides else 0)

    assert corpus.ask(*overrides, "data.corpora.news=0.5") == Asked()
    corpus.assert_is_as_if_built_at_once(*overrides, "data.corpora.news=0.5")


def test_a_document_that_grows_costs_only_its_last_windows(corpus):
    text = " ".join(f"Sentence {number}." for number in range(40))
    corpus.write_rows("train.jsonl", [{"text": text}])
    corpus.ask("data.max_tokens=50")
    before = corpus.sequences("train", "data.max_tokens=50")

    corpus.write_rows("train.jsonl", [{"text": f"{text} One more."}])
    asked = corpus.ask("data.max_tokens=50")
    assert sorted(asked.sequences) == new_items(corpus.sequences("train", "data.max_tokens=50"), before)
    assert 1 <= len(asked.sequences) <= 2 < len(before)


REPLIES_WITH_PADDING = 2
"""So many replies in the archive `replies` have a padding row of the output layer, which no teacher writes today."""


class Released(Corpus):
    """A project with the cache that dkd 0.2 wrote, and with that cache's teacher and corpus."""

    def __init__(self, name):
        super().__init__(Path.cwd())
        shutil.unpack_archive(ROOT / f"tests/formats/2/{name}.tar.xz", filter="data")
        sample.write(Path("sample"))
        self.data = Path("corpus/lm").resolve()
        for path in Path("sample").glob("*.jsonl"):
            shutil.copy(path, self.data)

    def arguments(self, *overrides):
        return super().arguments("cache.dir=cache", *TINY["lm"], *overrides)


@pytest.mark.parametrize(("name", "overrides"), [("lm", []), ("lora", []), ("replies", [GENERATE])])
def test_a_released_cache_serves_an_edited_corpus(name, overrides):
    released = Released(name)
    assert released.ask(*overrides) == Asked()
    before = released.sequences("train", *overrides)

    released.write_rows("train.jsonl", shuffled_and_edited(released.rows("train.jsonl")[:32]))
    for name in ("val.jsonl", "test.jsonl"):
        released.write_rows(name, released.rows(name)[:4][::-1])
    asked = released.ask(*overrides)
    new_replies = 2 + REPLIES_WITH_PADDING if overrides else 0
    assert (len(asked.sequences), len(asked.prompts)) == (max(2, new_replies), new_replies)
    assert sorted(asked.sequences) == new_items(released.sequences("train", *overrides), before)
    released.assert_is_as_if_built_at_once(*overrides)


def test_released_replies_serve_a_lower_limit_and_not_a_higher_one():
    released = Released("replies")
    assert len(released.ask("teacher.generate=4").prompts) == REPLIES_WITH_PADDING
    released.ask("teacher.generate=4", *AT_ONCE)
    assert released.replies("teacher.generate=4") == released.replies("teacher.generate=4", *AT_ONCE)
    assert len(released.ask("teacher.generate=7").prompts) == 32


def test_a_released_cache_of_another_teacher_does_not_serve():
    released = Released("replies")
    tiny_model("llama", max_position_embeddings=2048).save_pretrained(released.data / "teacher")
    asked = released.ask(GENERATE, "cache.dir=new")
    assert (len(asked.prompts), len(asked.sequences)) == (32, 40)


@dataclass
class ReleasedChats(Corpus):
    """A project with one of the corpora of chats that dkd 0.2 cached, with its first row held out."""

    name: str

    def __post_init__(self):
        shutil.unpack_archive(ROOT / "tests/formats/2/faulty-chats.tar.xz", self.root, filter="data")
        for path in (self.root / "caches").iterdir():
            if path.name != self.name:
                shutil.rmtree(path)

    def arguments(self, *overrides):
        return [*chats_recipe(self.name), "output=new", "cache.teacher_records=0", *overrides]


def test_a_hash_holdout_on_a_released_cache_costs_only_the_rows_that_changed_split(tmp_path):
    chats = ReleasedChats(tmp_path, "sound")
    assert chats.ask("output=run") == Asked()  # The released run keeps its own holdout and columns.
    assert "Writing" not in chats.log

    assert chats.task().recipe.data.holdout_by == "hash"
    asked = chats.ask("data.holdout=2")
    moved = []
    for split in ("train", "val"):
        moved += new_items(chats.sequences(split, "data.holdout=2"), chats.sequences(split, "data.holdout_by=first"))
    assert sorted(asked.sequences) == sorted(moved)
    assert len(moved) == 1  # Of the three rows, the first has the smallest hash too, and stays where it was.


def test_a_released_cache_gives_the_replies_of_the_rows_that_a_holdout_leaves_in_training():
    released = Released("replies")
    before = released.sequences("train", GENERATE)
    overrides = [GENERATE, "data.holdout=4", "data.max_examples=28"]
    asked = released.ask(*overrides)
    rewritten = new_items(released.sequences("train", *overrides), before)
    assert len(asked.prompts) == len(rewritten) <= REPLIES_WITH_PADDING
    assert sorted(asked.sequences) == sorted(rewritten + released.sequences("val", *overrides))


def test_a_faulty_released_cache_gives_only_the_targets_of_sequences_that_are_right(tmp_path):
    chats = ReleasedChats(tmp_path, "spelled")
    faulty_ids = next(open_column(next(Path("caches").glob("*/tokens-*.train"))).records("train"))["ids"]

    overrides = ["data.holdout_by=first", "cache.dir=caches/new"]
    asked = chats.ask(*overrides)
    assert asked.sequences == chats.sequences("train", *overrides) != [faulty_ids]


def forget_keys(*, revision):
    """Makes the manifests say that no keys were stored. dkd 0.2 has the `revision` 0."""
    for path in Path("caches").glob("*/*/manifest.json"):
        manifest = json.loads(path.read_text())
        manifest["ingredients"] |= {"teacher_identity": None, "revision": revision}
        path.write_text(json.dumps(manifest))


def test_released_replies_that_ran_on_or_came_from_nan_or_padding_are_written_again(corpus):
    corpus.write_rows("train.jsonl", numbered_rows(0, 4))
    replies = [[0] * LIMIT, [50, 100, 50, 1], [260, 1], [50, 1]]
    written = ((index, Generation(reply, is_cut=False), None) for index, reply in enumerate(replies))
    with mock.patch("dkd.tasks.lm.replies.write_replies", return_value=written):
        corpus.ask(GENERATE, "loss.kl=0")
    prompts = [reply.prompt_ids for reply in corpus.replies(GENERATE, "loss.kl=0")]

    forget_keys(revision=0)
    corpus.write_rows("train.jsonl", [row | {"id": 1} for row in corpus.rows("train.jsonl")])
    assert corpus.ask(GENERATE, "loss.kl=0").prompts == prompts[:3]


@pytest.mark.parametrize(("revision", "asked_again"), [(0, 2), (1, 0)])
def test_a_longrope_teacher_is_asked_again_only_what_the_release_batched_wrongly(corpus, revision, asked_again):
    teacher = tiny_model("phi3-longrope", original_max_position_embeddings=40)
    teacher.save_pretrained(corpus.data / "teacher")
    corpus.write_rows("train.jsonl", [{"prompt": "?"}, {"prompt": "?" * 60}])
    overrides = [GENERATE, "data.max_tokens=200"]
    corpus.ask(*overrides)

    forget_keys(revision=revision)
    corpus.write_rows("train.jsonl", corpus.rows("train.jsonl")[::-1])
    asked = corpus.ask(*overrides, "cache.dir=caches/new")
    assert (len(asked.prompts), len(asked.sequences)) == (asked_again, asked_again)
