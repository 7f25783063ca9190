import json
import sys
from pathlib import Path

import pytest
from scipy.stats import spearmanr

from dkd.io.tables import read_table
from tests.conftest import dkd
from tests.launching import ROOT, launch

EXAMPLE = ROOT / "examples/embed"


def test_a_sentence_encoder_learns_another_language_and_is_scored_by_spearmans_correlation():
    launch([sys.executable, EXAMPLE / "make_smoke.py"]).ok()
    for output, weight in (("english-only", 0), ("both", 1)):
        dkd("run", EXAMPLE / "smoke.yaml", f"loss.other={weight}", f"output={output}", "tracking.uri=none").ok()
    gold = [float(row["score"]) for row, _ in read_table(Path("data/embed-smoke/test.csv"))]
    expected = 100 * spearmanr(gold, json.loads(Path("both/predictions/test.json").read_text())).statistic
    cell = dkd("compare", "english-only", "both", "--json").json["systems"][1]["scores"]["test"]["spearman"]
    assert cell["mean"] == pytest.approx(expected)
    assert expected > 75 and cell["low"] > 0
    teacher, initial, student = json.loads(Path("both/results.json").read_text())["verdict"]["rows"]
    assert student["scores"]["spearman"]["value"] == pytest.approx(expected)
    assert max(row["scores"]["spearman"]["high"] for row in (teacher, initial)) < expected
    assert dkd("analyze", "both", "--json").json["report"]

    # The training pairs have no scores, so they cannot stand in for validation.
    Path("data/embed-smoke/val.csv").unlink()
    dkd("run", EXAMPLE / "smoke.yaml", "output=unscored", "tracking.uri=none").refused("need a `score`")
