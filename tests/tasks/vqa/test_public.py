"""`dkd data get`, against a server on loopback that holds generated files in the published layouts."""

import io
import json
import random
import zipfile

import pytest

from dkd.sdk.registry import load_task
from tests.conftest import contents, dkd


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


ASKED = {"question_id": 1, "image_id": 1}
CONTENTS = {
    "Questions": json.dumps({"questions": [ASKED | {"question": "Is it?"}]}),
    "Annotations": json.dumps({"annotations": [ASKED | {"answers": [{"answer": "yes"}] * 10}]}),
}


def serve_vqa(server, prefix):
    """Puts a version of VQA on the server, with one question a split and an unwanted file in each archive."""
    server.files["trainval_label2ans.json"] = b'["yes"]'
    for split in ("train", "val"):
        for kind, member in (("Questions", "OpenEnded_mscoco"), ("Annotations", "mscoco")):
            members = {f"{prefix}{member}_{split}2014_{kind.lower()}.json": CONTENTS[kind], "MultipleChoice.json": ""}
            server.files[f"{prefix}{kind}_{split.title()}_mscoco.zip"] = zipped(members)


@pytest.mark.parametrize(("name", "prefix"), [("vqa1", ""), ("vqa2", "v2_")])
def test_vqa_states_its_size_resumes_and_keeps_only_what_recipes_read(server, tmp_path, name, prefix):
    serve_vqa(server, prefix)
    command = ["data", "get", name, "here", f"--mirror={server.url}"]
    server.cut_after = 300
    assert "MB to download" in dkd(*command).refused("closed early").err
    server.cut_after = None
    dkd(*command).ok()
    assert (f"{prefix}Questions_Train_mscoco.zip", 300) in server.requests
    files = contents(tmp_path / "here")
    assert (len(files), files[f"{prefix}mscoco_val2014_annotations.json"]) == (5, CONTENTS["Annotations"].encode())
    server.requests.clear()
    dkd(*command).ok()
    assert not server.requests


def test_the_papers_recipe_finds_the_files_where_they_are_put(server):
    serve_vqa(server, "")
    server.files["train2014_obj36.zip"] = zipped({"train2014_obj36.tsv": "train"})
    server.files["val2014_obj36.zip"] = zipped({"mscoco_imgfeat/val2014_obj36.tsv": "val"})
    for name in ("vqa1", "coco-features"):
        dkd("data", "get", name, f"--mirror={server.url}").ok()
    task = load_task("vqa/paper")
    data = task.recipe.data
    assert [task.data_spec.corpus.file(name).read_text() for name in data.regions] == ["train", "val"]
    assert all(task.data_spec.corpus.find(name) for name in (*data.train, *data.test, data.answers))
    dkd("fetch", "vqa/paper", "translate.model=null").refused("hi/train.json does not exist")


def test_a_damaged_archive_is_thrown_away(server, tmp_path):
    server.files["train2014_obj36.zip"] = zipped({"train2014_obj36.tsv": "whole"}).replace(b"whole", b"whale")
    dkd("data", "get", "coco-features", "here", f"--mirror={server.url}").refused("came damaged")
    assert not contents(tmp_path / "here")


def test_xgqa_takes_only_its_own_photographs_from_the_large_archive(server):
    generator = random.Random(0)
    photographs = {f"images/n{index}.jpg": generator.randbytes(100_000) for index in range(100)}
    english = [{"question_id": "1", "img_id": "n7", "sent": "A?"}, {"question_id": "2", "img_id": "n60", "sent": "B?"}]
    server.files["testdev_en_lxmert.json"] = json.dumps(english).encode()
    for language in ("en", "bn", "de", "id", "ko", "pt", "ru", "zh"):
        server.files |= {f"{language}/{split}.json": language.encode() for split in ("train_48", "dev", "test")}
    command = ["data", "get", "xgqa", f"--mirror={server.url}"]
    dkd(*command).refused("Could not read the photographs", "images.zip")
    server.files["images.zip"] = zipped({"images/n60.jpg": photographs["images/n60.jpg"]})
    dkd(*command).refused("has no n7.jpg")
    corpus = load_task("vqa/xgqa").data_spec.corpus
    assert not corpus.find("images")  # Or `dkd fetch` would take the download for finished.
    server.files["images.zip"] = zipped(photographs)
    dkd(*command).ok()
    assert contents(corpus.file("images")) == {name: photographs[f"images/{name}"] for name in ("n7.jpg", "n60.jpg")}
    assert [path.read_text() for path in corpus.translation_files("bn")] == ["bn", "bn"]
    assert server.sent < len(server.files["images.zip"]) / 5
