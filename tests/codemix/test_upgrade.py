"""What an earlier release generated is used, whether it is finished or only partly done."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from dkd.codemix import aligners, phrases, tagger, translators
from dkd.sdk.models import hub
from dkd.tasks.vqa.data import sample
from tests.codemix import models
from tests.codemix.files import lines, write
from tests.conftest import contents, dkd
from tests.tasks.vqa.projects import VqaProject

pytestmark = pytest.mark.usefixtures("_own_folders")


def write_piece(step, prefix, items, results, counts=None):
    """Writes a piece into `work`, named and laid out as the releases before columns did it."""
    hashed = "".join(json.dumps(value, sort_keys=True) + "\n" for value in [prefix, *items])
    path = Path("work", step, f"{hashlib.sha256(hashed.encode()).hexdigest()[:32]}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format_version": 1, "results": results, "counts": counts or {}}))


def digest_in_release_2(model):
    with hub.earlier_digests():
        return hub.source(model, required=True).digest


def forbid_loading(monkeypatch, *column_types):
    for column_type in column_types:
        monkeypatch.setattr(column_type, "load", lambda *_: pytest.fail("A model was loaded."))


def translate(english):
    """Runs `dkd data translate` with the `marian` fixture's model, and returns its lines and its counts."""
    write("en.txt", english)
    options = ["--lang=de", "--model=./marian", "--beam=1", "--work=work", "--out=de.txt", "--ranks=1", "--json"]
    counts = dkd("data", "translate", "en.txt", *options).json["counts"]
    return lines("de.txt"), counts


@pytest.fixture
def marian(_own_folders):
    """Returns the folder of a tiny translator, with a file that only the digest of release 2 covered."""
    folder = Path("marian").resolve()
    models.save("marian", folder)
    (folder / "trainer_state.json").write_text("{}")
    assert digest_in_release_2(str(folder)) != hub.source(str(folder), required=True).digest
    return str(folder)


@pytest.mark.parametrize("release", ["0.2", "after 0.2"])
def test_a_partly_done_translation_is_finished_from_its_pieces(release, marian, monkeypatch):
    monkeypatch.setattr(translators, "BATCH_SIZE", 2)
    if release == "0.2":
        prefix = [digest_in_release_2(marian), "de", 1]
    else:
        prefix = [hub.source(marian, required=True).digest, "de", 1, "by sentence"]
    write_piece("translate", prefix, ["Who?", "Why?"], ["Wer?", "Warum?"], {"over-long sentences cut": 1})
    pieces = contents(Path("work/translate"))

    translations, counts = translate(["Where is it?", "Why?", "Who?"])
    assert translations[1:] == ["Warum?", "Wer?"]
    assert counts["over-long sentences cut"] == 1
    assert contents(Path("work/translate")) == pieces


def test_pieces_that_hold_everything_load_no_translator(marian, monkeypatch):
    write_piece("translate", [digest_in_release_2(marian), "de", 1], ["Who?"], ["Wer?"])
    forbid_loading(monkeypatch, translators.TranslationColumn)
    assert translate(["Who?"])[0] == ["Wer?"]


def test_a_piece_in_which_release_2_may_have_dropped_a_sentence_is_not_used(marian):
    english = ["It is a dog. Where is it?"]
    write_piece("translate", [digest_in_release_2(marian), "de", 1], english, ["Wo ist er?"])
    translations, counts = translate(english)
    assert translations != ["Wo ist er?"]
    assert counts["lines of several sentences"] == 1


@pytest.mark.parametrize("version", ["0.1.0", "0.3.0.dev0"])
@pytest.mark.parametrize("aligner", ["eflomal", "bert"])
def test_old_alignments_and_parses_are_mixed_without_a_model(aligner, version, english_model, mbert, monkeypatch):
    english = "Where is the dog?"
    german = "Wo ist der Hund?"
    parameters = [4] if aligner == "eflomal" else [digest_in_release_2(str(mbert)), 9, 0.15, 0.03, 0.75]
    write_piece("align", [version, *parameters], [[english, german]], ["3-3"])
    write_piece("parse", [version, tagger.digest(tagger.DEFAULT_MODEL)], [english], [[[[3, 4, None]], [3]]])
    forbid_loading(monkeypatch, aligners.EflomalColumn, aligners.EncoderColumn, phrases.ParseColumn)

    write("en.txt", [english])
    write("de.txt", [german])
    options = ["--lang=de", f"--aligner={aligner}", "--work=work", "--out=mix.txt", "--ranks=1"]
    dkd("data", "codemix", "en.txt", "de.txt", *options).ok()
    assert lines("mix.txt") == ["Wo ist der dog?"]


def test_a_finished_language_of_release_2_and_its_cache_are_used_as_they_are(marian, tmp_path, monkeypatch):
    project = VqaProject(tmp_path / "project")
    sample.write(project.data)
    for path in project.data.glob("*.de.jsonl"):
        path.unlink()
    overrides = ["data.languages=en,de", "data.zero_shot=[]", f"translate.model={marian}", "translate.beam=1"]
    stages = ["--stage=fetch", "--stage=data"]
    with hub.earlier_digests():
        project("run", *overrides, *stages).ok()
    shutil.rmtree(project.cache / "made/pieces")
    before = contents(project.cache)

    forbid_loading(monkeypatch, translators.TranslationColumn)
    project("run", *overrides, *stages).ok()
    assert contents(project.cache) == before

    shutil.rmtree(project.cache / "text.de")
    project("run", *overrides, *stages).ok()
    assert contents(project.cache) == before
