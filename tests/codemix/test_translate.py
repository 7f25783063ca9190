import json
from pathlib import Path

import pytest

from dkd.codemix import translators
from dkd.config.languages import LanguageCode
from dkd.tasks.vqa.data.questions.reader import read_questions
from tests.codemix import models
from tests.codemix.files import lines, write
from tests.conftest import dkd
from tests.launching import DKD, launch, lengthy

QUESTIONS = {7: "What color is the dog?", 8: "Where is the house?", 9: "What color is the dog?", 10: ""}


def translate(*options, english="en.jsonl", out="de.jsonl"):
    """Runs `dkd data translate` on one rank."""
    return dkd("data", "translate", english, f"--out={out}", "--ranks=1", *options)


def texts(name):
    """Returns the texts of a question file, by id."""
    return {question.id: question.text for question in read_questions(Path(name))}


@pytest.fixture(autouse=True)
def _questions(_own_folders):
    write("en.jsonl", (json.dumps({"id": key, "image": 1, "question": text}) for key, text in QUESTIONS.items()))


def test_a_real_model_translates_each_distinct_question_once(t5):
    result = translate("--lang=de", f"--model={t5}", "--json").json
    dog = texts("de.jsonl")[7]
    assert texts("de.jsonl") == {7: dog, 8: "Wo ist das Haus?", 9: dog, 10: ""} and dog.startswith("Welche Farbe")
    assert result["counts"] == {"distinct sentences": 2, "empty lines": 1}
    translate("--lang=hi", f"--model={t5}").refused("does not write hi", "de, fr, ro")


@pytest.mark.parametrize("kind", ["nllb", "m2m", "marian", "marian-many"])
def test_each_family_is_asked_for_the_language_as_its_makers_say(kind, tmp_path):
    model, tokenizer, prefix, first = models.save(kind, tmp_path / "model")
    write("en.txt", [QUESTIONS[8]])
    translate("--lang=de", "--model=./model", "--beam=2", english="en.txt", out="de.txt").ok()
    inputs = tokenizer(prefix + QUESTIONS[8], return_tensors="pt")
    limits = {"max_length": 2 * inputs.input_ids.shape[1] + 10, "forced_eos_token_id": None}
    (ids,) = model.generate(**inputs, num_beams=2, forced_bos_token_id=first, **limits)
    wanted = " ".join(tokenizer.decode(ids[1 + bool(first) :], skip_special_tokens=True).split())
    assert lines("de.txt") == [wanted] != [""]
    french = translate("--lang=fr", "--model=./model", "--beam=2", english="en.txt", out="fr.txt")
    assert french.refused("does not write fr") if kind == "marian" else lines("fr.txt") != lines("de.txt")
    translate("--lang=tlh", "--model=./model").refused("does not write tlh")


def test_codes_find_a_models_own_names():
    wanted = {"ko": "kor_Hang", "ps": "pbt_Arab", "zh": "zho_Hans", "zh-TW": "zho_Hant", "ar": "arb_Arab", "no": None}
    assert {code: LanguageCode(code).best_match(models.FAIRSEQ_LANGUAGE_CODES) for code in wanted} == wanted
    assert LanguageCode("no").related(models.FAIRSEQ_LANGUAGE_CODES) == ["nno_Latn", "nob_Latn"]
    assert LanguageCode("fr").best_match(["fr_BE", "fr", "es"]) == "fr"


def test_a_dkd_student_translates(finished):
    source = finished.data / "test.en"
    translate("--lang=de", f"--model={finished.output}", "--beam=2", english=source, out="de.txt").ok()
    assert lines("de.txt") == dkd("translate", finished.output, source).ok().out.splitlines()
    translate("--lang=fr", f"--model={finished.output}").refused("does not write fr")


@lengthy
def test_two_ranks_write_what_one_does(finished):
    source = finished.lines("train.en")
    write("en.txt", (f"{a} {b}" for a in source[:20] for b in source[:20]))
    options = ["--lang=de", f"--model={finished.output}", "--beam=1"]
    counts = translate(*options, "--json", english="en.txt", out="one.txt").json["counts"]
    assert counts["distinct sentences"] > translators.BATCH_SIZE
    launch([*DKD, "data", "translate", "en.txt", *options, "--out=two.txt", "--work=other", "--ranks=2"]).ok()
    assert lines("two.txt") == lines("one.txt")


def test_an_outside_service_gets_each_text_once_and_its_result_comes_back_by_id():
    translate("--export", out="sent.txt").ok()
    assert lines("sent.txt") == [f"7\t{QUESTIONS[7]}", f"8\t{QUESTIONS[8]}"]
    write("back.txt", ["৮ বাড়ি কোথায়?\r\r7\tরঙ কী?"])
    translate("--import=back.txt").ok()
    assert texts("de.jsonl") == {7: "রঙ কী?", 8: "বাড়ি কোথায়?", 9: "রঙ কী?", 10: ""}

    translate("--export", out="sent.csv").ok()
    Path("back.csv").write_text(Path("sent.csv").read_text().replace(QUESTIONS[7], "Welche Farbe?"))
    counts = translate("--import=back.csv", "--json", out="de.csv").json["counts"]
    assert (texts("de.csv")["9"], counts) == ("Welche Farbe?", {"untranslated lines": 1, "empty lines": 1})


def test_mistakes():
    write("back.txt", ["7\tWelche Farbe?", "Wo ist das Haus?"])
    translate("--import=back.txt").refused("back.txt, line 2 starts with 'Wo', which is no id of en.jsonl")
    write("back.txt", ["7\tWelche Farbe?", "7\tWo?"])
    translate("--import=back.txt").refused("the id 7 is repeated")
    write("back.txt", ["7\t", "8"])
    translate("--import=back.txt").refused("back.txt has no translations")
    write("half.jsonl", ['{"id": 1, "question": "Is it \\ud83d"}'])
    translate("--export", english="half.jsonl").refused("line 1: half of an escaped character")
    translate().refused("--lang")
    translate("--lang=xx").refused("'xx' is not a language code")
    translate("--lang=de", "--model=./nowhere").refused("./nowhere does not exist")
    translate("--lang=de", out="de.txt").refused("de.txt plain text")
    translate("--export", "--import=back.txt").refused("only one of")
    assert not Path("de.jsonl").exists()
