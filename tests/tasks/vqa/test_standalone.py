"""Every kind of export answers from its model card's lines, where dkd cannot be imported."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from transformers import AutoConfig, AutoModel

from tests.conftest import dkd
from tests.launching import launch
from tests.tasks.vqa.projects import PLAIN, BlipProject

QUESTION = "What colour is the car?"
WITHOUT_DKD = """
import json, sys
sys.modules["dkd"] = None
for FOLDER, lines in json.loads(sys.argv[1]):
    exec(lines)
    model = VqaModel(FOLDER)
    from vqa_student.pixels import read_photograph
    (regions,) = model.extractor([read_photograph("photo.jpg")])
    print(json.dumps(model.logits(regions.features, regions.boxes, sys.argv[2]).tolist()))
"""


def card_lines(export):
    """Returns the Python example in an export's model card."""
    card = (export / "README.md").read_text()
    return re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]


def test_the_cards_lines_give_dkds_answer_from_dkds_logits(fresh, finished, finished_blip):
    small = ["student.blip.layers=2", "student.blip.decoder_layers=1", "student.blip.patch_grid=3"]
    variants = {
        "lxmert": (fresh, *PLAIN, "student.text_encoder=null"),
        "vl-bert": (fresh, "student.architecture=vl-bert", "loss.cls=0", "loss.object=0"),
        "visualbert": (fresh, "student.architecture=visualbert", "loss.cls=0", "loss.object=0"),
        "small": (BlipProject(fresh.root), *small, "cache.dir=patches"),
    }
    for name, (project, *overrides) in variants.items():
        project("run", *overrides, f"output={name}", "train.steps=3").ok()
    exports = [run / "model" for run in (finished.output, finished_blip.output, *map(Path, variants))]
    twelve_bits = 16 * np.asarray(Image.open(fresh.data / "images/3.png").convert("L"), np.uint16)
    Image.fromarray(twelve_bits).save("photo.jpg", "PNG")
    cases = json.dumps([(str(export), card_lines(export)) for export in exports])
    lines_printed = launch([sys.executable, "-B", "-c", WITHOUT_DKD, cases, QUESTION]).ok().out.splitlines()
    for export, answer, logits in zip(exports, lines_printed[::2], lines_printed[1::2], strict=True):
        dkd_output = dkd("answer", export, "photo.jpg", QUESTION, "--top=99", "--json").json["answers"]
        dkd_ranking = [entry["answer"] for entry in dkd_output]
        answer_list = json.loads((export / "answers.json").read_text())
        standalone_logits = dict(zip(answer_list, json.loads(logits), strict=True))
        assert answer == dkd_ranking[0]
        assert sorted(standalone_logits, key=standalone_logits.get, reverse=True) == dkd_ranking
    with pytest.raises(ValueError, match="vl-bert"):
        AutoModel.from_pretrained("vl-bert/model")
    for name in ("lxmert", "visualbert"):
        labels = AutoConfig.from_pretrained(f"{name}/model").id2label
        assert list(labels.values()) == json.loads(Path(name, "model/answers.json").read_text())


def test_stock_transformers_does_not_take_a_part_of_a_student_for_the_whole(exported):
    with pytest.raises((OSError, ValueError)):
        AutoModel.from_pretrained(exported)


def test_the_card_of_a_student_of_stored_features_asks_with_those(fresh, capsys, monkeypatch):
    fresh("run", fresh.with_tsv(), "train.steps=1").ok()
    record = fresh.records("test", "data.regions=regions.tsv")[0]
    export = fresh.output / "model"
    monkeypatch.setattr(sys, "path", sys.path.copy())
    exec(card_lines(export), {"FOLDER": str(export), "features": record["features"], "boxes": record["boxes"]})
    regions = f"--regions={fresh.data / 'regions.tsv'}"
    dkd_output = dkd("answer", export, record["image"], QUESTION, regions, "--json").json
    assert capsys.readouterr().out.strip() == dkd_output["answers"][0]["answer"]
