import json
import shutil
from pathlib import Path

import pytest

from tests.conftest import contents, dkd


def test_translate_equals_the_runs_predictions(finished):
    outcome = dkd("translate", finished.output / "model", "--to", "de", finished.data / "test.en").ok()
    assert outcome.out == (finished.output / "predictions/test.de.txt").read_text()


def test_a_bidirectional_student_translates_back(finished):
    english = dkd("translate", finished.output, "--to", "en", finished.data / "test.de").ok().out
    Path("english").write_text(english)
    assert dkd("score", "translation", "english", finished.data / "test.en", "--lang=en", "--json").json["bleu"] > 10


def test_one_line_comes_out_for_each_line_in(finished):
    lines = ["The dog waits.", "", "the cat runs and " * 40, "a\x85b\u2028c\rd", "Жираф", " "]
    outcome = dkd("translate", finished.output, "--beam=1", stdin="\r\n".join(lines).encode("utf-8-sig")).ok()
    assert [bool(line) for line in outcome.out.splitlines()] == [True, False, True, True, True, False]
    assert "empty lines: 2" in outcome.err
    assert "long lines translated in parts: 1" in outcome.err
    assert "unknown tokens" not in outcome.err


def test_translations_that_never_end_are_counted(finished):
    lines = b"The dog waits.\nThe cat runs.\n"
    model = Path(shutil.copytree(finished.output / "model", "endless"))
    assert "were cut" not in dkd("translate", model, "--beam=1", stdin=lines).ok().err
    settings = json.loads((model / "generation_config.json").read_text())
    settings["suppress_tokens"].append(settings["eos_token_id"])
    (model / "generation_config.json").write_text(json.dumps(settings))
    log = dkd("translate", model, "--beam=1", stdin=lines).ok().err
    assert "translations that reached data.max_tokens and were cut: 2" in log


def test_translate_refuses_what_it_cannot_do(trained):
    dkd("translate", trained.output, "--to", "fr", stdin=b"Hi").refused("does not write fr", "de or en")
    dkd("translate", trained.cache).refused("not an exported student")
    Path("latin1").write_bytes(b"fine\n" * 300 + b"caf\xe9\n")
    dkd("translate", trained.output, "latin1").refused("latin1, line 301")
    (trained.output / "model/model.safetensors").write_bytes(b"cut")
    dkd("translate", trained.output).refused("Could not load", trained.output / "model")


def test_evaluate_gives_the_runs_scores_again_and_leaves_them_alone(trained):
    before = contents(trained.output)
    assert dkd("evaluate", trained.output, "--json").json["scores"] == json.loads(before["results.json"])["scores"]
    assert before.items() < contents(trained.output).items()
    assert contents(trained.output / "evaluation/predictions") == contents(trained.output / "predictions")


def test_evaluate_needs_only_the_cache_or_only_the_corpus(cached):
    scores = cached("train", "train.steps=30", "--json").json["scores"]
    cached.data.rename(cached.root / "away")
    assert dkd("evaluate", cached.output, "--json").json["scores"] == scores
    (cached.root / "away").rename(cached.data)
    shutil.rmtree(cached.cache)
    assert dkd("evaluate", cached.output, "--json").json["scores"] == scores


def test_evaluate_on_another_test_set_with_another_beam(trained):
    for language in ("en", "de"):
        trained.write(f"news.{language}", trained.lines(f"train.{language}")[:30])
    arguments = [f"data.root={trained.data}", "decode.beam=1", "--split=news", "--out=there", "--json"]
    assert list(dkd("evaluate", trained.output, *arguments).json["scores"]) == ["news"]
    greedy, beam = (dkd("translate", trained.output, trained.data / "news.en", f"--beam={n}").out for n in (1, 2))
    assert Path("there/predictions/news.de.txt").read_text() == greedy != beam


def test_evaluate_in_the_other_direction(trained):
    dkd("evaluate", trained.output, "data.source=de", "data.target=en", "--split=test").ok()
    expected = dkd("translate", trained.output, "--to=en", trained.data / "test.de").ok().out
    assert (trained.output / "evaluation/predictions/test.en.txt").read_text() == expected


def test_evaluate_refuses_what_it_cannot_do(trained):
    dkd("evaluate", trained.cache).refused("not a finished run")
    dkd("evaluate", trained.output, "--split=news").refused("news.en does not exist")
    dkd("evaluate", trained.output, "--out", trained.output).refused("results would be lost")
    shutil.copy(trained.data / "val.de", trained.data / "val.fr")
    french = [f"data.root={trained.data}", "data.target=fr", "--split=val"]
    dkd("evaluate", trained.output, *french).refused("does not write fr")


def test_evaluate_scores_the_test_file_as_it_is_now(cached):
    cached("train", "train.steps=30").ok()
    for language in ("en", "de"):
        cached.write(f"test.{language}", cached.lines(f"test.{language}")[:4])
    dkd("evaluate", cached.output).ok()
    assert len((cached.output / "evaluation/predictions/test.de.txt").read_text().splitlines()) == 4


@pytest.mark.parametrize("name", ["results.json", "predictions/test.de.txt"])
def test_evaluate_overwrites_nothing_of_the_users(trained, name):
    Path("mine/predictions" if "/" in name else "mine").mkdir(parents=True)
    Path("mine", name).write_text('{"scores": 1}')
    dkd("evaluate", trained.output, "--out=mine").refused(f"mine/{name.partition('/')[0]} is not from")
    assert contents(Path("mine")) == {name: b'{"scores": 1}'}


def test_a_second_evaluation_keeps_the_first_and_each_records_its_overrides(trained):
    first, second = (dkd("evaluate", trained.output, f"decode.beam={beam}", "--json").json for beam in (1, 3))
    out = trained.output / "evaluation"
    assert [json.loads((folder / "results.json").read_text()) for folder in (out / "earlier/1", out)] == [first, second]
    assert (first["overrides"], second["overrides"]) == (["decode.beam=1"], ["decode.beam=3"])
    assert (out / "earlier/1/predictions/test.de.txt").exists()


@pytest.mark.parametrize("command", ["evaluate", "compare", "analyze"])
@pytest.mark.parametrize("override", ["student.layers=6", "loss.nst=0", "train.steps=3", "decode.validation_beam=4"])
def test_an_override_that_would_do_nothing_is_refused(finished, command, override):
    dkd(command, finished.output, override).refused(f"{override.partition('=')[0]} would have no effect")
