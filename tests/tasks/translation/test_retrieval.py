import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from retrieval import percent_of_right_nouns, shuffle_pictures
from transformers import AutoModelForSeq2SeqLM, BertConfig, BertModel, BertTokenizer

from dkd.errors import Failure, UserError
from dkd.tasks.translation.data import picture_sample
from dkd.tasks.translation.retrieval.bank import Bank
from dkd.tasks.translation.retrieval.files import read_captions, read_image_lists
from dkd.tasks.translation.retrieval.fusion import phrase_tokens
from dkd.tasks.translation.retrieval.phrases import ground
from tests.conftest import column, contents, dkd
from tests.launching import ALL, ON_CPU, ROOT, launch, launch_cases, lengthy
from tests.tasks.translation.pictures import Pictures

WAYS = ["sentence", "phrase", "given"]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """A project with the sample corpus in which only a picture tells how a noun is translated."""
    project = Pictures(tmp_path_factory.mktemp("pictures"))
    picture_sample.write(project.data)
    return project


@pytest.fixture(scope="module")
def shuffled(tmp_path_factory):
    """The same corpus with its pictures shuffled, so that they tell nothing."""
    project = Pictures(tmp_path_factory.mktemp("shuffled"))
    picture_sample.write(project.data)
    shuffle_pictures(project.data / "images")
    return project


@pytest.fixture
def few(tmp_path, monkeypatch):
    """A project with only a few sentences of that corpus, which a test may change."""
    monkeypatch.setattr(picture_sample, "SIZES", {"train": 24, "val": 3, "test": 6})
    project = Pictures(tmp_path / "few")
    picture_sample.write(project.data)
    return project


def predictions(run, split="test"):
    """Returns a run's translations of a split."""
    return (run / f"predictions/{split}.de.txt").read_text().splitlines()


@pytest.mark.parametrize("way", WAYS)
def test_it_translates_what_only_a_picture_tells(pictures, way):
    assert percent_of_right_nouns(pictures.data, pictures.run(way)) >= 90


@pytest.mark.parametrize("way", WAYS if ALL else ["given"])
def test_it_cannot_tell_that_from_shuffled_pictures(shuffled, way):
    assert 30 < percent_of_right_nouns(shuffled.data, shuffled.run(way)) < 65


def test_text_alone_gets_half_from_the_same_cache_and_compares_with_the_others(pictures):
    assert 30 < percent_of_right_nouns(pictures.data, pictures.run("null")) < 65
    dkd("compare", pictures.run("null"), pictures.run("sentence"), pictures.run("given")).ok()
    dkd("analyze", pictures.run("sentence")).ok()
    assert len(list(pictures.cache.glob("images-*"))) == 1


@pytest.mark.parametrize("way", WAYS)
def test_the_export_alone_translates_as_the_run_did_from_its_cache(pictures, tmp_path, way):
    shutil.copytree(pictures.run(way) / "model", tmp_path / "model")
    options = [f"--given={pictures.data / 'test.given'}", f"--images={pictures.data / 'images'}"] * (way == "given")
    said = dkd("translate", "model", pictures.data / "test.en", *options).ok().out.splitlines()
    assert said == predictions(pictures.run(way))
    dkd("evaluate", pictures.run(way), "data.test=[test]", "--out=again").ok()
    assert predictions(Path("again")) == said

    (row,) = json.loads((pictures.run(way) / "results.json").read_text())["verdict"]["rows"]
    assert row["parameters"] > AutoModelForSeq2SeqLM.from_pretrained("model/translator").num_parameters()
    assert row["bytes"] > sum(path.stat().st_size for path in Path("model").glob("[bf]*/**/*.*")) > 0


@pytest.mark.parametrize("way", ["sentence", "phrase"])
def test_each_sentence_of_a_line_retrieves_for_itself(pictures, way):
    lines, said = pictures.lines("test.en"), predictions(pictures.run(way))
    text = f"{lines[0]} {lines[3]}\n\nIt is.\n{lines[1]}\n"
    outcome = dkd("translate", pictures.run(way), "--json", stdin=text.encode()).json
    assert [outcome["translations"][at] for at in (0, 1, 3)] == [f"{said[0]} {said[3]}", "", said[1]]
    assert outcome["counts"]["sentences with no image"] == 1


def test_nothing_takes_the_export_for_a_text_only_student(pictures, fresh):
    export, text = pictures.run("given") / "model", pictures.data / "test.en"
    with pytest.raises((OSError, ValueError)):
        AutoModelForSeq2SeqLM.from_pretrained(export)
    dkd("export", export, "--out=ct2").refused("needs its image bank")
    fresh("run", f"student.start={export}").refused("needs its image bank")
    fresh("run", f"teacher.translator={export}").refused("needs its image bank")
    dkd("translate", export, text).refused("--given")
    dkd("translate", export, text, f"--given={pictures.data / 'val.given'}", "--images=.").refused("90 lines for 120")
    dkd("translate", pictures.run("sentence"), text, "--images=.").refused("student.retrieval=given")


def bank_of(project, *overrides):
    """Builds the cache, and returns its image bank."""
    project("cache", *overrides).ok()
    student, _ = project.training(*overrides)
    return student.bank


def test_the_bank_has_no_scored_sentences_own_image_whether_a_caption_or_a_list_tells(few):
    own = {path.stem for path in (few.data / "images").iterdir() if "-" not in path.stem}
    few.write("captions.csv", [line.replace("bat.", "BAT .") for line in few.lines("captions.csv")])
    assert len(own) == 9 and len(images := bank_of(few).images) == 66 and not own & set(images)

    few.write("test.images", [""] * 6)
    assert bank_of(few).images == images

    few.write("captions.csv", ["image,caption", *(f"{path.name},a bat" for path in (few.data / "images").iterdir())])
    for split in ("val", "test"):
        few.write(f"{split}.images", [f"{line.split()[-2]}.bmp#17" for line in few.lines(f"{split}.en")])
    assert bank_of(few).images == images
    few("cache", "bank.own_images={split}.imgs").refused("val.imgs does not exist")

    few.write("test.given", few.lines("test.images")[::-1])
    assert not own & set(bank_of(few, *few.of("given")).images)
    assert "test: sentences with no image: 6" in few("train", *few.of("given"), "train.steps=1").ok().err
    assert "test: sentences with no image: 6" in dkd("evaluate", few.root / "given", "data.test=[test]").ok().err


def test_a_test_set_that_training_did_not_know_finds_none_of_its_own_images(pictures, tmp_path):
    run, names = pictures.run("sentence"), [line.split()[-2] for line in pictures.lines("test.en")]
    (tmp_path / "test.own").write_text("".join(f"{name}-1\t{name}-2\n" for name in names))
    (tmp_path / "val.own").write_text("\n" * 90)
    dkd("evaluate", run, f"bank.own_images={tmp_path}/{{split}}.own", "--out=hidden").ok()
    assert percent_of_right_nouns(pictures.data, Path("hidden")) < 65


def test_without_captions_the_bank_is_the_training_set_and_no_sentence_finds_its_own_image(few):
    few.write("train.images", own := [f"{line.split()[-2]}-1" for line in few.lines("train.en")])
    bank, (_, samples) = bank_of(few, "bank.captions=null"), few.training("bank.captions=null")
    assert bank.images == sorted(own)
    for sample, image in zip(samples, own, strict=True):
        assert len(found := [bank.images[row] for row in sample.arrays["rows"].ravel()]) == 2 and image not in found
    assert bank_of(few, "bank.captions=null", "data.max_pairs=6").images == sorted(own[:6])

    bank, (_, samples) = bank_of(few), few.training()
    for sample, image in zip(samples, own, strict=True):
        found = [bank.images[row] for row in sample.arrays["rows"].ravel()]
        assert found[0] == image.replace("-1", "-2") and image not in found


def test_flickr30ks_own_caption_file_gives_the_same_bank_in_a_column_of_its_own(few):
    rows = [line.split(",") for line in few.lines("captions.csv")[1:]]
    few.write("results_20130124.token", ["\r".join(f"{image}#0\t{caption}" for image, caption in rows)])
    ours, theirs = bank_of(few), bank_of(few, "bank.captions=results_20130124.token")
    assert (ours.images, ours.captions) == (theirs.images, theirs.captions)
    (few.data / "other").mkdir()
    few.write("other/captions.csv", few.lines("captions.csv"))
    assert len({ours.folder, theirs.folder, bank_of(few, "bank.captions=other/captions.csv").folder}) == 3


def test_given_images_stay_with_their_line_when_pairs_are_left_out_or_repeated(few):
    lines = few.lines("train.en")
    few.write("train.en", ["", *lines[1:-1], lines[1]])
    bank, (_, samples) = (
        bank_of(few, *few.of("given"), "cache.shard_size=5"),
        few.training(*few.of("given"), "cache.shard_size=5"),
    )
    found = ["\t".join(f"{bank.images[row]}.bmp" for row in sample.arrays["rows"].ravel()) for sample in samples]
    assert found == few.lines("train.given")[1:]


def test_a_sentence_takes_the_images_that_most_of_its_topic_words_name_and_then_the_rarer_words():
    captions = ["A dog.", "The dog and a ball", "a red ball", "a dog", "A zebra", "and so it is"]
    bank = Bank(Path(), "sentence", "en", 3, list("abcdef"), list(enumerate(captions)))
    found = bank.search(["A dog has the ball", "The zebra and the dog", "It is so", "a DOG!"])
    assert [hits.rows.ravel().tolist() for hits in found] == [[1, 2, 0], [4, 0, 1], [], [1]]


def test_a_phrase_gets_the_region_that_the_images_of_its_noun_have_in_common():
    dog, ball, tree = np.eye(3, dtype=np.float32)
    regions = np.array([[dog, ball], [tree, dog], [ball, tree]])
    rows = [(0, "a dog"), (0, "a ball"), (1, "the brown dog"), (2, "one ball")]
    assert ground(rows, regions.mean(axis=1), enumerate(regions)).tolist() == np.array([dog, ball, dog, ball]).tolist()


def test_phrases_are_compared_by_an_encoder_that_the_export_keeps(few):
    words = {word for line in few.lines("captions.csv") for word in line.lower().replace(".", " ").split()}
    vocabulary = {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)])}
    BertTokenizer(vocab=vocabulary).save_pretrained("bert")
    BertModel(BertConfig(vocab_size=len(vocabulary), hidden_size=24, num_hidden_layers=1)).save_pretrained("bert")
    settings = [*few.of("phrase"), "bank.phrase_encoder=./bert", "train.steps=2"]
    few("run", *settings).ok()
    student, (sample, *_) = few.training(*settings)
    rows, spans, source = sample.arrays["rows"], sample.arrays["spans"], sample.record["source"]
    assert {student.bank.images[student.bank._phrases.index["image"][row]][:-2] for row in rows[-1]} == {
        source.split()[-2]
    }
    ids = np.array(sample.record["source_ids"])[phrase_tokens(spans, student.vocabulary.tokenizer, source)[-1]]
    assert student.vocabulary.tokenizer.decode(ids.tolist()).strip() == source[source.index("the ") : -1]
    shutil.rmtree("bert")
    assert dkd("translate", few.root / "phrase", few.data / "test.en").ok().out.splitlines() == predictions(
        few.root / "phrase"
    )


@pytest.mark.parametrize("way", WAYS)
def test_a_batch_is_the_sum_of_its_sentences_and_one_with_no_image_is_read_as_text(pictures, way):
    pictures.run(way)
    student, samples = pictures.training(*pictures.of(way))
    samples, collate = samples[:4], student.collator()
    for sample, slots in zip(samples, (0, 1), strict=False):
        sample.arrays.update({name: array[:slots] for name, array in sample.arrays.items()})
    alone = [student(collate([sample]))["ce"] for sample in samples]
    torch.testing.assert_close(student(collate(samples))["ce"], sum(alone))
    text_only, _ = pictures.training("student.retrieval=null")
    text_only.load_state_dict(student.state_dict(), strict=False)
    same = [
        torch.allclose(text_only(text_only.collator()([one]))["ce"], loss)
        for one, loss in zip(samples, alone, strict=True)
    ]
    assert same == [True, False, False, False]


def test_stored_features_give_the_bank_of_their_photographs_and_a_given_student_reads_both(few):
    dkd(
        "data", "features", few.data / "images", "--extractor=seeded", f"--out={few.data / 'features'}", "--ranks=1"
    ).ok()
    stored = [*few.of("given"), "bank.features=features", "train.steps=20"]
    assert np.array_equal(bank_of(few, *stored).features, bank_of(few, *few.of("given")).features)
    few("train", *stored).ok()
    for images in ("features", "images"):
        options = [f"--given={few.data / 'test.given'}", f"--images={few.data / images}"]
        said = dkd("translate", few.root / "given", few.data / "test.en", *options).ok().out
        assert said.splitlines() == predictions(few.root / "given")


def test_bad_files_and_settings_are_refused_before_any_work(few):
    few("run", "student.bidirectional=true").refused("student.bidirectional=false")
    few("run", "student.retrieval=given", "data.corpora.more=1").refused("data.train alone")
    few("run", "bank.images=photos").refused("photos does not exist")
    few("run", "bank.captions=null").refused("train.images does not exist")
    few.write("train.given", few.lines("train.given")[1:])
    few("run", "student.retrieval=given").refused("train.given has 23 lines for 24 sentences")
    captions = few.lines("captions.csv")
    few.write("captions.csv", [*captions, "absent.jpg,A bat."])
    few("cache").refused("lacks 1 of the images", "absent")
    few.write("captions.csv", ["photo,caption", *captions[1:]])
    few("run").refused("captions.csv, line 2 lacks an `image`")
    assert not contents(few.cache)


def test_a_changed_caption_rebuilds_the_bank_and_not_the_features_and_ends_the_run(few):
    few("run", "train.steps=2").ok()
    features, (student, _) = contents(next(few.cache.glob("images-*"))), few.training()
    few.write("captions.csv", few.lines("captions.csv")[:-20])
    (few.data / "images").rename("elsewhere")
    few("train", "output=other").refused("the bank's captions and lists")
    Path("elsewhere").rename(few.data / "images")
    assert len(bank_of(few).images) < 66 and contents(next(few.cache.glob("images-*"))) == features
    assert few("run", "train.steps=2").code == 2

    student.export(Path("model"))  # The earlier bank is as it was.
    shutil.copy(bank_of(few).folder / "bank.json", student.bank.folder)
    with pytest.raises(Failure, match="changed during training"):
        student.export(Path("other-model"))


@lengthy
def test_two_ranks_at_zero_3_build_the_cache_and_learn_as_one_does(few):
    settings = [
        "train.steps=8",
        "train.log_every=1",
        "student.dropout=0",
        "cache.shard_size=8",
        "train.batch_tokens=128",
    ]
    cases = {}
    for way in ("phrase", "given"):
        few("run", *settings, *few.of(way)).ok()
        own = [f"output={few.root / way}-2", f"cache.dir={few.root / 'cache-2'}", "train.zero_stage=3"]
        cases[way] = ["run", *few.arguments(*settings, *few.of(way), *own, "cache.reuse=false")]
    assert launch_cases(2, cases, few.root) == {way: [None, None] for way in cases}
    for way in cases:
        assert column(few.root / f"{way}-2", "ce") == pytest.approx(column(few.root / way, "ce"), abs=1e-3)


def test_the_main_methods_import_no_baseline():
    script = """
import json, sys
from tests.conftest import dkd
for task in ("translation", "vqa"):
    dkd("run", f"{task}/smoke", "train.steps=1", "tracking.uri=none", f"output={task}", "--ranks=1").ok()
print(json.dumps([name for name in sys.modules if name.startswith("dkd.")]))
"""
    modules = " ".join(json.loads(launch([sys.executable, "-c", script], ON_CPU | {"PYTHONPATH": str(ROOT)}).ok().out))
    assert "vqa.models.student" in modules and "retrieval" not in modules and "vl_bert" not in modules


NAMES = st.from_regex(r"[a-zé][a-z0-9 _-]{0,5}[a-z]", fullmatch=True)


@given(
    st.lists(st.lists(NAMES, max_size=3), min_size=1, max_size=5), st.sampled_from(["\n", "\r\n"]), st.integers(1, 3)
)
def test_lists_of_images_are_read_as_they_were_written(tmp_path_factory, lists, end, ends):
    path = tmp_path_factory.getbasetemp() / "lists"
    path.write_bytes((end.join("\t".join(f"{name}.jpg" for name in names) for names in lists) + end * ends).encode())
    assert read_image_lists(path, len(lists)) == lists
    with pytest.raises(UserError, match="lines for"):
        read_image_lists(path, len(lists) + ends)


@given(
    st.dictionaries(
        st.sampled_from(["image", "Image", "filename", "caption", "text", "x"]),
        st.none() | st.integers() | NAMES | st.lists(NAMES),
    )
)
def test_any_row_is_a_caption_or_is_refused(tmp_path_factory, row):
    (path := tmp_path_factory.getbasetemp() / "captions.jsonl").write_text(json.dumps(row))
    try:
        ((image, caption),) = read_captions(path)
    except UserError as error:
        assert "line 1" in str(error) and not (
            isinstance(row.get("caption"), str) and isinstance(row.get("image"), str) and "Image" not in row
        )
    else:
        assert image and caption in [" ".join(str(value).split()) for value in row.values()]
