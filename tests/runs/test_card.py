"""An export's model card says what it was made from, how it scored and how to load it."""

import json
import re
import shutil

from dkd.runs.card import card_text
from dkd.sdk.models import hub


def test_the_card_has_the_scores_and_code_that_runs_and_no_path(finished, capsys):
    card = (finished.output / "model/README.md").read_text()
    scores = json.loads((finished.output / "results.json").read_text())["scores"]
    assert f"| test | bleu | {scores['test']['bleu']:.2f} |" in card
    assert "| teacher | random weights |" in card
    assert str(finished.root) not in card
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {"FOLDER": finished.output / "model"})
    assert capsys.readouterr().out.strip()


def test_a_teachers_licence_comes_from_its_own_card(finished, tmp_path):
    teacher = shutil.copytree(finished.output / "model", tmp_path / "my <teacher>")
    assert hub.licence(str(teacher)) is None
    (teacher / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    card = card_text(finished.task(f"teacher.model={teacher}", "data.root=null", "data.corpus=multi30k"), {}, 1)
    assert r"| teacher | my \<teacher\> | apache-2.0 |" in card
    assert "| data | multi30k | for research and education |" in card


def test_the_card_says_which_weights_decayed(finished):
    card = card_text(finished.task("loss.nst=20", "train.nst_decay=0.5", "student.bidirectional=false"), {}, 1)
    assert "loss weights: ce 1, nst 20 falling to 0." in card
