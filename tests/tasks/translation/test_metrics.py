import gzip
import json
import sys
import unicodedata
from pathlib import Path

import pytest
from sacrebleu.metrics import BLEU
from sacrebleu.tokenizers import tokenizer_ja_mecab

from dkd.tasks.translation.metrics.bleu import Scorer
from tests.conftest import dkd
from tests.launching import launch

REFERENCES = [
    "Ein Mann fährt mit der U-Bahn zum „Zoo“.",
    "Zwei Hunde\x85spielen im\u2028Schnee, oder?",
    "Es regnet heute.",
]
HYPOTHESES = ['ein Mann fährt mit der U-Bahn zum "Zoo".', "Zwei Hunde spielen im Schnee.", ""]


@pytest.fixture(autouse=True)
def _files(_own_folders):
    Path("ref").write_text("\n".join(REFERENCES) + "\n")
    Path("hyp").write_text("\n".join(HYPOTHESES) + "\n")


def score(hypotheses="hyp", references="ref", language="de"):
    """Runs `dkd score translation` on two files, and returns its outcome."""
    return dkd("score", "translation", hypotheses, references, "--lang", language, "--json")


@pytest.mark.parametrize("language", ["de", "zh"])
def test_scores_equal_sacrebleus_own_command(language):
    command = [
        sys.executable,
        "-m",
        "sacrebleu",
        "ref",
        "-i",
        "hyp",
        "-l",
        f"en-{language}",
        "-w9",
        "-m",
        "bleu",
        "chrf",
    ]
    bleu, chrf = json.loads(launch(command).ok().out)
    scores = score(language=language).json
    assert (scores["bleu"], scores["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-8)
    assert scores["signature"] == bleu["signature"]
    assert 0 < scores["bleu"] < scores["bleu_lc_tok"]


def test_a_bom_crlf_gzip_and_no_last_newline_change_nothing():
    Path("saved.gz").write_bytes(gzip.compress("\r\n".join(REFERENCES).encode("utf-8-sig")))
    assert score(references="saved.gz").json == score().json


def test_the_lower_cased_convention():
    assert Scorer("de", []).lower_and_tokenize(REFERENCES[:1]) == [
        "ein mann fährt mit der u-bahn zum &quot; zoo &quot; ."
    ]
    for code in ("fr", "FR", "fr_XX", "fra_Latn", "fr-CA"):
        assert Scorer(code, []).lower_and_tokenize(["Dans l'herbe."]) == ["dans l&apos; herbe ."]


def test_decomposed_accents_change_nothing():
    Path("decomposed").write_text(unicodedata.normalize("NFD", Path("hyp").read_text()))
    assert score("decomposed").json == score().json


UNSPACED = {
    "zh": (
        "今天早上我坐火车去北京看朋友。",
        "今天晚上我坐火车去北京看朋友。",
        "zh-CN ZH zho_Hans cmn yue zh_TW cn tgt",
    ),
    "ja-mecab": (
        "今朝は電車で東京の友達に会いに行きました。",
        "今夜は電車で東京の友達に会いに行きました。",
        "ja ja_XX jpn_Jpan JP",
    ),
    "ko-mecab": (
        "오늘 아침에 기차를 타고 친구를 만나러 갔다.",
        "오늘 저녁에 기차를 타고 친구를 만나러 갔다.",
        "ko ko_KR kor_Hang",
    ),
    "char": ("เช้านี้ฉันนั่งรถไฟไปหาเพื่อน", "เย็นนี้ฉันนั่งรถไฟไปหาเพื่อน", "th tha_Thai TH km out"),
}


@pytest.mark.parametrize(("name", "code"), [(name, code) for name in UNSPACED for code in UNSPACED[name][2].split()])
def test_any_spelling_of_a_language_is_scored_with_its_tokenizer(name, code):
    reference, hypothesis, _ = UNSPACED[name]
    Path("ref").write_text(reference)
    Path("hyp").write_text(hypothesis)
    scores = score(language=code).json
    expected = BLEU(tokenize=name).corpus_score([hypothesis], [[reference]]).score
    assert 50 < scores["bleu"] == scores["bleu_lc_tok"] == expected < 100
    assert f"tok:{name}" in scores["signature"]


@pytest.mark.parametrize("apostrophe", ["&apos;", "'"])
def test_tokenised_text_is_pointed_out_and_not_tokenised_twice(apostrophe):
    Path("ref").write_text("Le chat dort près de l'arbre.\n")
    Path("hyp").write_text(f"le chat dort près de l{apostrophe} arbre .\n")
    outcome = score(language="fr")
    assert outcome.json["bleu_lc_tok"] == pytest.approx(100)
    assert "hyp is tokenised" in outcome.err and "ref is" not in outcome.err


def in_chinese(project, code):
    """Writes each split with a Chinese character for each German word. Returns the override that targets it."""
    characters = {}
    for split in ("train", "val", "test"):
        lines = []
        for german in project.lines(f"{split}.de"):
            for word in german.split():
                characters.setdefault(word, chr(0x4E00 + len(characters)))
            lines.append("".join(characters[word] for word in german.split()))
        project.write(f"{split}.{code}", lines)
    return f"data.target={code}"


def test_validation_means_something_in_a_script_without_spaces(fresh):
    results = fresh("run", in_chinese(fresh, "zh_CN"), "--json").json
    assert results["scores"]["val"]["bleu"] > 10
    assert dkd("compare", fresh.output, "--json").json["systems"][0]["scores"]["test"]["bleu"]["mean"] > 10


def test_a_missing_word_splitter_is_found_before_any_work(fresh, monkeypatch):
    monkeypatch.setattr(tokenizer_ja_mecab, "MeCab", None)
    japanese = in_chinese(fresh, "ja")
    fresh("run", japanese).refused("sacrebleu[ja]")
    assert not fresh.cache.exists()
    assert "FAILED  scores: Japanese" in dkd("doctor", *fresh.arguments(japanese)).out


def test_bad_files_are_refused():
    score("nothing").refused("nothing does not exist")
    score(".").refused("directory")
    Path("hyp").write_text("one\ntwo\n")
    score().refused("hyp has 2 lines and ref has 3")
    Path("hyp").write_text("")
    score(references="hyp").refused("empty")
