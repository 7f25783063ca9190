"""A VQA recipe makes the languages that it has no files for."""

import json
import shutil

import pytest

from dkd.tasks.vqa.data import sample
from dkd.tasks.vqa.data.columns import text_column
from tests.conftest import contents, dkd
from tests.tasks.vqa.projects import VqaProject

pytestmark = pytest.mark.usefixtures("english_model")
FIVE = ["en", "de", "fr", "en-de", "en-fr"]
QUICK = ["data.zero_shot=[]", "codemix.aligner=eflomal", "translate.beam=1", "train.steps=2"]


@pytest.fixture
def project(tmp_path):
    """Returns a project on the sample corpus, which has German questions and no mixed ones."""
    project = VqaProject(tmp_path / "a $project's folder")
    sample.write(project.data)
    for path in project.data.glob("*.en-de.jsonl"):
        path.unlink()
    return project


def texts(project, overrides, language):
    """Returns the test questions that the cache has in a language."""
    records = project.records("test", *overrides)
    return {text for record in records for text in record[text_column(language)]}


def test_one_run_goes_from_english_to_five_set_ups(project, t5):
    for path in project.data.glob("*.de.jsonl"):
        path.unlink()
    given = contents(project.data)
    overrides = [*QUICK, f"data.languages={','.join(FIVE)}", f"translate.model={t5}"]
    scores = project("run", *overrides, "--json").json["scores"]["test"]["by_language"]
    assert {language: one["questions"] for language, one in scores.items()} == dict.fromkeys(FIVE, 28)
    assert "Wo ist der Kreis?" in texts(project, overrides, "de")
    assert "Où est le cercle?" in texts(project, overrides, "fr")
    assert contents(project.data) == given

    before = contents(project.cache)
    assert "The step translate" not in project("run", *overrides).ok().err
    assert contents(project.cache) == before
    again = dkd("evaluate", project.output, f"data.root={project.data}", "--json").json
    assert again["scores"]["test"]["by_language"] == scores
    project("train", *overrides, "translate.beam=2", "output=other").refused("questions in de was translated")


def test_a_mix_is_made_from_the_given_translations_and_follows_them(project, mbert):
    overrides = [*QUICK, "data.languages=en,en-de", "codemix.aligner=bert"]
    project("cache", *overrides).ok()
    assert "Wo ist der circle?" in texts(project, overrides, "en-de")
    (made,) = project.cache.glob("made/en-de.*")
    assert len((made / "train.jsonl").read_text().splitlines()) == len(project.lines("train.de.jsonl"))
    assert "phrases switched" in dkd("inspect", project.cache).ok().out

    project.write("test.de.jsonl", project.lines("test.de.jsonl")[1:])
    project("train", *overrides).refused("stale", "questions in en-de")
    shutil.rmtree(project.data)
    assert "Going by the cache's manifest" in project("train", *overrides).ok().err


def test_a_partial_translation_is_completed_and_its_own_questions_are_kept(project, t5):
    overrides = [*QUICK, "data.languages=en,de,en-de", f"translate.model={t5}", "data.complete=de"]
    everything = project.lines("train.en.jsonl")
    own = [{"id": json.loads(line)["id"], "question": f"Was zeigt Bild {n}?"} for n, line in enumerate(everything[:3])]
    project.write("train.de.jsonl", map(json.dumps, own))
    given = contents(project.data)
    err = project("run", *overrides).ok().err
    assert "train.de.jsonl lacks" in err and "your own translations: 3" in err
    for language in ("de", "en-de"):
        (made,) = project.cache.glob(f"made/{language}.*/train.jsonl")
        assert len(made.read_text().splitlines()) == len(everything)
    (made,) = project.cache.glob("made/de.*/train.jsonl")
    written = {row["id"]: row["question"] for row in map(json.loads, made.read_text().splitlines())}
    assert [written[row["id"]] for row in own] == [row["question"] for row in own]
    assert "Wo ist der Kreis?" in written.values()
    assert texts(project, overrides, "de") == {json.loads(line)["question"] for line in project.lines("test.de.jsonl")}
    assert contents(project.data) == given

    project.write("train.de.jsonl", map(json.dumps, own[1:]))
    project("train", *overrides).refused("questions in de was translated")
    project("train", *overrides, "translate.model=null").refused("data.complete needs a translate.model")
    project("train", *overrides, "data.complete=en-de").refused("data.complete has en-de")


def test_a_zero_shot_mix_needs_only_the_test(project):
    (project.data / "train.de.jsonl").unlink()
    project("run", *QUICK, "data.languages=en", "data.zero_shot=en-de", "--stage=fetch", "--stage=data").ok()
    assert [path.name for path in project.cache.glob("made/en-de.*/t*t.jsonl")] == ["test.jsonl"]
    assert not list(project.cache.glob("made/*/train.jsonl"))


def test_a_language_that_cannot_be_made_is_refused_before_any_work(project, t5):
    for language, phrases in {"hi": ["does not write hi", "train.hi.jsonl"], "en-xx": ["not a language code"]}.items():
        project("run", f"data.languages=en,{language}", f"translate.model={t5}").refused(*phrases)
    project("run", "data.languages=en,en-fr").refused("train.en-fr.jsonl does not exist", "translate.model")
    project("cache", "data.languages=en,en-german", f"translate.model={t5}").refused("not a language code")
    assert not project.cache.exists()
