"""The teachers get only the inputs that no nearby cache has an output for, and the cache is as if built at once."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer

from dkd.cache.joined import JoinedReader, check_cache
from dkd.sdk.generation.outputs import Generation
from dkd.tasks.translation.data import picture_sample, sample
from dkd.tasks.translation.retrieval.bank import Bank
from dkd.tasks.translation.retrieval.phrases import PhraseSearch
from dkd.tasks.translation.teachers.distributions import DistributionsColumn
from dkd.translate.sentences import split_sentences
from dkd.translate.seq2seq import Seq2Seq
from tests.conftest import Project, column, contents, dkd
from tests.formats.write import COMMON, TINY, translations_recipe
from tests.launching import ROOT, accelerate, launch
from tests.tasks.translation import recording as recording_script
from tests.tasks.translation.pictures import Pictures
from tests.tasks.translation.recording import recording
from tests.tasks.translation.teachers import save_teacher

NOTHING = {"encoded": [], "translated": [], "checked": [], "forced": []}
NO_TRANSLATOR = ["teacher.translator=null", "loss.kd=0"]
NO_ENCODER = ["teacher.model=null", "loss.nst=0"]


class Versions:
    """A corpus of 100 pairs with a text encoder and a translator. Each version's cache is beside the others."""

    def __init__(self, project, translator):
        self.project = project
        pairs = list(dict(zip(project.lines("train.en"), project.lines("train.de"), strict=True)).items())
        self.pairs = pairs[:100]
        self.spare_pairs = pairs[100:]
        self.write("train", self.pairs)

        encoder = project.root / "encoder"
        save_teacher(encoder, "bert", project.lines("train.en") + project.lines("train.de"))
        self.encoder_tokenizer = Tokenizer.from_file(str(encoder / "tokenizer.json"))
        self.translator = Seq2Seq(str(translator / "model"), "en", "de")
        self.overrides = [
            *(f"teacher.model={encoder}", f"teacher.translator={translator}", "loss.kd=1"),
            *("teacher.beam=1", "teacher.quantize=null", "teacher.top_k=3", "teacher.tail_samples=2"),
            *("data.max_tokens=70", "cache.shard_size=32", "cache.teacher_records=0", "decode.beam=1"),
        ]
        self.count = 0
        self.seen = {"encoded": set(), "translated": set(), "forced": set()}

    def write(self, name, pairs):
        self.project.write(f"{name}.en", [source for source, _ in pairs])
        self.project.write(f"{name}.de", [target for _, target in pairs])

    def edit(self):
        """Shuffles the corpus, and edits, deletes and adds one pair in a hundred. The edit brings new pieces."""
        self.pairs[3] = ("A zebra " + self.pairs[3][0], "Ein Zebra, quäx " + self.pairs[3][1])
        self.pairs[50] = self.spare_pairs.pop()
        random.Random(0).shuffle(self.pairs)
        self.write("train", self.pairs)

    def next_cache(self, *overrides):
        self.count += 1
        return [*self.overrides, f"cache.dir={self.project.root / f'cache-{self.count}'}", *overrides]

    def build(self, *overrides):
        """Builds a new cache, checks that the teachers got just its new inputs, and returns those and its overrides."""
        overrides = self.next_cache(*overrides)
        with recording() as given:
            self.project("cache", *overrides).ok()
        self.check(given, overrides)
        return given, overrides

    def check(self, given, overrides):
        for teacher, inputs in self.inputs_of(self.project.task(*overrides)).items():
            assert set(given[teacher]) == inputs - self.seen[teacher], teacher
            self.seen[teacher] |= inputs
        assert set(given["checked"]) <= set(given["translated"])

    def inputs_of(self, task):
        """Returns all that each teacher must have read for the task's cache."""
        recipe = task.recipe
        inputs = {teacher: set() for teacher in self.seen}
        for record in (stored.record for stored in samples_of(task)):
            if recipe.loss.nst:
                encodings = self.encoder_tokenizer.encode_batch([record["source"], record["target"]])
                inputs["encoded"].update(tuple(encoding.ids) for encoding in encodings)
            if recipe.loss.kd:
                (source_ids,) = self.translator.source_ids([record["source"]])
                (target_ids,) = self.translator.target_ids([record["target"]])
                if max(len(source_ids), len(target_ids)) <= self.translator.max_tokens:
                    inputs["forced"].add((*source_ids, *target_ids))

        if recipe.generates_pairs:
            lines = self.project.lines("train.en")[: recipe.data.max_pairs]
            for name in recipe.data.corpora:
                lines += self.project.lines(f"{name}.en")
            assert all(len(split_sentences(line, "en")) == 1 for line in lines)
            inputs["translated"] = set(map(tuple, self.translator.source_ids(lines, truncate=True)))
        return inputs


@pytest.fixture
def versions(fresh, finished):
    return Versions(fresh, finished.output)


def samples_of(task):
    cache = check_cache(task)
    split = task.recipe.data.train
    reader = JoinedReader(cache, split, cache.stored_fields(split))
    return reader.read(range(len(reader)))


def assert_same_samples(task, expected_task):
    for actual, expected in zip(samples_of(task), samples_of(expected_task), strict=True):
        assert actual.record == expected.record
        assert actual.arrays.keys() == expected.arrays.keys()
        for name, array in actual.arrays.items():
            np.testing.assert_allclose(array, expected.arrays[name], rtol=2e-3, atol=1e-4)


def counts_of(task):
    manifests = check_cache(task).manifests
    return {
        (name, split): manifest.splits[split].counts
        for name, manifest in manifests.items()
        for split in manifest.splits
    }


@pytest.mark.parametrize("store", ["embeddings", "matrices"])
def test_after_an_edit_the_teachers_get_only_the_new_inputs_and_the_cache_is_as_if_built_at_once(versions, store):
    project = versions.project
    versions.build(f"cache.store={store}")
    versions.edit()
    given, in_steps = versions.build(f"cache.store={store}")
    assert len(given["translated"]) == 2
    assert 2 <= len(given["forced"]) <= 4
    assert 4 <= len(given["encoded"]) <= 8

    at_once = versions.next_cache(f"cache.store={store}", "cache.reuse=false")
    for name, overrides in [("steps", in_steps), ("once", at_once)]:
        project("run", *overrides, f"output={name}", "train.steps=4").ok()
    assert_same_samples(project.task(*in_steps), project.task(*at_once))
    expected_counts = counts_of(project.task(*at_once))
    for key, counts in counts_of(project.task(*in_steps)).items():
        assert counts == pytest.approx(expected_counts[key], rel=1e-3)
    assert column(Path("steps"), "loss") == pytest.approx(column(Path("once"), "loss"), rel=1e-4)

    tokenizers = [path.read_bytes() for path in project.root.glob("cache-[12]/pairs-*/assets/tokenizer.json")]
    assert len(set(tokenizers)) == 2


def test_appended_rows_cost_only_themselves_and_leave_the_earlier_shards_linked(versions):
    versions.build("data.generated_weight=0", "student.bidirectional=false", "loss.nst=0")
    versions.write("train", versions.pairs + versions.spare_pairs[:2])
    given, _ = versions.build("data.generated_weight=0", "student.bidirectional=false", "loss.nst=0")
    assert len(given["forced"]) == 2
    shards = sorted(versions.project.root.glob("cache-2/distributions-*/*.tar"))
    assert [shard.stat().st_nlink for shard in shards] == [2, 2, 2, 1]


def test_switching_nst_off_and_on_asks_no_teacher_again(versions):
    versions.build("data.generated_weight=0")
    assert versions.build("data.generated_weight=0", "loss.nst=0")[0] == NOTHING
    assert versions.build("data.generated_weight=0", "loss.nst=1")[0] == NOTHING


def test_another_vocabulary_asks_no_teacher_again(versions):
    versions.build("data.max_tokens=200")
    assert versions.build("data.max_tokens=200", "student.trim_vocabulary=false")[0] == NOTHING
    assert versions.build("data.max_tokens=200", "loss.kd=0", "student.vocabulary_size=420")[0] == NOTHING
    assert versions.build("data.max_tokens=200", "loss.kd=0")[0] == NOTHING


def test_other_limits_and_another_corpus_cost_only_the_pairs_that_they_add(versions):
    versions.build("data.max_pairs=40", "data.max_tokens=20")
    given, _ = versions.build("data.max_pairs=50", "data.max_tokens=20")
    assert len(given["translated"]) == 10
    given, _ = versions.build("data.max_pairs=50")
    assert given["forced"] and not given["translated"]
    assert versions.build("data.max_pairs=30", "data.max_tokens=60")[0] == NOTHING

    versions.write("news", versions.pairs[:20] + versions.spare_pairs[:3])
    given, _ = versions.build("data.max_pairs=50", "data.corpora.news=1")
    assert len(given["translated"]) == 3


def test_another_holdout_asks_no_teacher_again(versions):
    for path in versions.project.data.glob("val.*"):
        path.unlink()
    versions.build("data.holdout=2")
    assert versions.build("data.holdout=3")[0] == NOTHING


@pytest.mark.parametrize(
    ("override", "teachers"),
    [
        ("teacher.beam=2", {"translated"}),
        ("teacher.quantize=int8", {"translated"}),
        ("teacher.top_k=4", {"forced"}),
        ("teacher.precision=bf16", {"encoded", "forced"}),
        ("cache.dtype=float32", {"encoded", "forced"}),
        ("cache.store=matrices", {"encoded"}),
    ],
)
def test_an_output_is_not_reused_under_a_setting_that_shapes_it(versions, override, teachers):
    first, _ = versions.build("data.max_pairs=6")
    with recording() as given:
        versions.project("cache", *versions.next_cache("data.max_pairs=6", override)).ok()
    repeating = {teacher for teacher in versions.seen if set(given[teacher]) & set(first[teacher])}
    assert repeating == teachers


def test_another_encoder_or_seeded_tokenizer_is_another_teacher(versions):
    first, _ = versions.build(*NO_TRANSLATOR)
    project = versions.project
    save_teacher(project.root / "encoder", "bert", project.lines("train.en") + project.lines("train.de"), seed=1)
    for overrides in (
        [],
        ["teacher.model=seeded"],
        ["teacher.model=seeded", "data.max_pairs=99", "teacher.seeded.words=9"],
    ):
        with recording() as given:
            project("cache", *versions.next_cache(*NO_TRANSLATOR, *overrides)).ok()
        assert len(given["encoded"]) > 0.8 * len(first["encoded"])

    versions.edit()
    with recording() as given:
        project("cache", *versions.next_cache(*NO_TRANSLATOR, "teacher.model=seeded")).ok()
    assert len(given["encoded"]) > 0.8 * len(first["encoded"])


def test_two_ranks_together_get_only_the_new_inputs(versions, tmp_path):
    versions.build()
    versions.edit()
    overrides = versions.next_cache()
    arguments = versions.project.arguments(*overrides)
    launch([*accelerate(2), recording_script.__file__, tmp_path, "cache", *arguments]).ok()

    given = {teacher: [] for teacher in NOTHING}
    for rank in range(2):
        for teacher, inputs in json.loads((tmp_path / f"given-{rank}.json").read_text()).items():
            given[teacher] += map(tuple, inputs)
    versions.check(given, overrides)
    assert len(given["translated"]) == 2


def test_a_translation_is_cut_at_its_own_limit_whatever_else_is_in_its_batch(finished):
    teacher = Seq2Seq(str(finished.output / "model"), "en", "de")
    lines = ["A man.", "A man waits in the park."]
    # This search writes 30 tokens for every source, which is too many for the short one alone.
    written = Generation([*teacher.target_ids(["man"])[0][-1:] * 29, teacher.tokenizer.eos_token_id], is_cut=False)
    short, long = teacher.translate(lambda sources: [written] * len(sources), lines, Counter())
    assert not short.is_whole
    assert long.is_whole, long
    assert short.counts == {"translations cut at twice the length": 1}


# Caches of earlier releases


def unpack(name):
    shutil.unpack_archive(ROOT / f"tests/formats/{name}.tar.xz", ".", filter="data")


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_cache_gives_the_outputs_that_lost_no_token(version):
    unpack(f"{version}/translation")
    project = Project(Path.cwd())
    sample.write(project.data)
    with recording() as given:
        project("cache", *TINY["translation"]).ok()
    assert given == NOTHING

    overrides = [*TINY["translation"], "cache.shard_size=100"]
    with recording() as given:
        project("cache", *overrides, "cache.dir=new").ok()
    with recording() as all_inputs:
        project("cache", *overrides, "cache.dir=once", "cache.reuse=false").ok()
    assert len(given["encoded"]) < 0.3 * len(all_inputs["encoded"])
    assert_same_samples(*(project.task(*overrides, f"cache.dir={name}") for name in ("new", "once")))


def test_a_released_column_is_repaired_in_its_own_form():
    unpack("2/translation")
    project = Project(Path.cwd())
    sample.write(project.data)
    expected = samples_of(project.task(*TINY["translation"]))
    for shard in project.cache.glob("source_matrices/*.tar"):
        shard.unlink()
    project("cache", *TINY["translation"]).ok()
    for actual, earlier in zip(samples_of(project.task(*TINY["translation"])), expected, strict=True):
        assert actual.record == earlier.record
        np.testing.assert_allclose(actual.arrays["source_matrices"], earlier.arrays["source_matrices"], atol=1e-3)


def translate_again(*recipe):
    """Builds a cache of other shards beside the released ones, and returns the log."""
    return dkd("cache", *recipe, "cache.dir=caches/new", "cache.shard_size=100", "--ranks=1").ok().err


def test_released_translations_are_reused_apart_from_lines_of_several_sentences():
    unpack("2/faulty-translations")
    log = translate_again(*translations_recipe("sound", "two"))
    assert ".two: reused 0, computed 3" in log
    assert ".train: reused 5, computed 0" in log


def test_released_translations_by_a_wrong_conversion_are_not_reused():
    unpack("2/faulty-translations")
    translate_again(*translations_recipe("marian"))
    shutil.move("caches", "aside")
    translate_again(*translations_recipe("marian"))
    assert contents(Path("caches/new")) == contents(Path("aside/new"))


@pytest.mark.parametrize("top_k", ["3", "null"])
def test_distributions_of_version_1_train_and_serve_if_the_student_had_every_piece(versions, monkeypatch, top_k):
    project = versions.project
    overrides = [*NO_ENCODER, "data.generated_weight=0", "data.max_pairs=20", f"teacher.top_k={top_k}"]
    whole = [*overrides, "student.trim_vocabulary=false"]

    def build_version_1(*overrides):
        overrides = versions.next_cache(*overrides)
        with monkeypatch.context() as patch:
            patch.setattr(DistributionsColumn, "format_version", lambda self: 1)
            patch.setattr(DistributionsColumn, "is_reusable", False)
            project("cache", *overrides).ok()
        return overrides

    def kd_loss(overrides):
        task = project.task(*overrides)
        torch.manual_seed(0)
        student = task.student_spec.build(check_cache(task).assets)
        return student(student.collator()(samples_of(task)))["kd"].item()

    build_version_1(*overrides, "data.max_pairs=2")
    with recording() as given:
        project("cache", *versions.next_cache(*overrides)).ok()
    assert len(given["forced"]) == 20
    shutil.rmtree(project.root / "cache-2")

    released = build_version_1(*whole)
    assert "kd_ids" in samples_of(project.task(*released))[0].arrays
    converted = versions.next_cache(*whole, "cache.shard_size=7")
    with recording() as given:
        project("cache", *converted).ok()
    assert given == NOTHING
    assert kd_loss(converted) == pytest.approx(kd_loss(released), rel=1e-3)


# Retrieval


@pytest.mark.parametrize("way", ["sentence", "phrase"])
def test_while_the_bank_stays_the_same_only_new_sentences_search_it(tmp_path, monkeypatch, way):
    monkeypatch.setattr(picture_sample, "SIZES", {"train": 24, "val": 3, "test": 3})
    project = Pictures(tmp_path / "pictures")
    picture_sample.write(project.data)
    overrides = [*project.of(way), "bank.filter_steps=2", *COMMON]
    project("cache", *overrides).ok()

    searched = []
    search = Bank.search

    def recording_search(bank, sentences, own_images):
        searched.extend(sentences)
        return search(bank, sentences, own_images)

    lines = project.lines("train.en")
    lines[5] = f"Today {lines[5]}"
    project.write("train.en", lines)
    edited = [*overrides, f"cache.dir={project.root / 'edited'}"]
    with monkeypatch.context() as patch:
        patch.setattr(Bank, "search", recording_search)
        patch.delattr(PhraseSearch, "build_index")
        project("cache", *edited).ok()
    assert searched == [lines[5]]

    at_once = [*overrides, f"cache.dir={project.root / 'once'}", "cache.reuse=false"]
    project("cache", *at_once).ok()
    assert_same_samples(project.task(*edited), project.task(*at_once))

    captions = project.lines("captions.csv")
    project.write("captions.csv", [captions[0], *captions[2:]])
    searched.clear()
    monkeypatch.setattr(Bank, "search", recording_search)
    project("cache", *overrides, f"cache.dir={project.root / 'other-bank'}").ok()
    assert set(searched) >= set(lines)


def test_only_a_new_photograph_goes_to_the_extractor(tmp_path, monkeypatch):
    monkeypatch.setattr(picture_sample, "SIZES", {"train": 6, "val": 3, "test": 3})
    project = Pictures(tmp_path / "pictures")
    picture_sample.write(project.data)
    project("cache").ok()

    photograph_count = len(list((project.data / "images").iterdir()))
    Image.new("RGB", (32, 32), (1, 2, 3)).save(project.data / "images/new.png")
    assert f"reused {photograph_count}, computed 1\n" in project("cache").ok().err


def test_a_conversion_is_checked_on_the_first_lines_whichever_lines_a_rank_has(versions, tmp_path):
    first_lines = [source for source, _ in versions.pairs[:8]]
    expected = set(map(tuple, versions.translator.source_ids(first_lines)))
    given, _ = versions.build(*NO_ENCODER)
    assert set(given["checked"]) == expected

    # Only a later line is new, as for a rank that has a later shard.
    shutil.rmtree(tmp_path / "xdg")
    versions.pairs[50] = versions.spare_pairs.pop()
    versions.write("train", versions.pairs)
    with recording() as given:
        versions.project("cache", *versions.next_cache(*NO_ENCODER)).ok()
    assert len(given["translated"]) == 1 and set(given["checked"]) == expected
