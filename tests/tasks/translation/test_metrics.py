import gzip
import json
import sys
from pathlib import Path

import pytest

from dkd.tasks.translation.metrics import lower_and_tokenize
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
    ours = score(language=language).json
    assert (ours["bleu"], ours["chrf"]) == pytest.approx((bleu["score"], chrf["score"]), abs=1e-8)
    assert ours["signature"] == bleu["signature"]
    assert 0 < ours["bleu"] < ours["bleu_lc_tok"]


def test_a_bom_crlf_gzip_and_no_last_newline_change_nothing():
    Path("saved.gz").write_bytes(gzip.compress("\r\n".join(REFERENCES).encode("utf-8-sig")))
    assert score(references="saved.gz").json == score().json


def test_the_lower_cased_convention():
    assert lower_and_tokenize(REFERENCES[:1], "de") == ["ein mann fährt mit der u-bahn zum &quot; zoo &quot; ."]
    assert lower_and_tokenize(["Dans l'herbe."], "fr") == ["dans l&apos; herbe ."]


def test_decomposed_accents_are_pointed_out():
    Path("hyp").write_text("fa\u0308hrt\nb\nc\n")
    assert "hyp is not NFC in 1 line." in score().ok().err


def test_bad_files_are_refused():
    score("nothing").refused("nothing does not exist")
    score(".").refused("directory")
    Path("hyp").write_text("one\ntwo\n")
    score().refused("hyp has 2 lines and ref has 3")
    Path("hyp").write_text("")
    score(references="hyp").refused("empty")
