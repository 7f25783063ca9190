"""What a method's teacher gives comes back as it was, and all of its student's state is kept."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from speed import passes
from torch.nn import functional

from dkd import api
from dkd.io.tables import read_table
from tests.conftest import contents, dkd
from tests.formats.test_later_keys import unpack
from tests.formats.write import MORE, PLUGIN
from tests.launching import ON_CPU, launch_cases

WITH_BATCH_NORM = """
import dkd_classify, torch

usual_student = dkd_classify.Classify.student

def student(*arguments):
    model = usual_student(*arguments)
    model.bert.norm = torch.nn.BatchNorm1d(model.config.hidden_size)
    model.bert.pooler.register_forward_hook(lambda pooler, _, output: pooler.owner[0](output))
    model.bert.pooler.owner = [model.bert.norm]
    return model
"""


def test_integers_and_booleans_keep_their_kind(fresh, monkeypatch):
    method, ids = type(fresh.task()), torch.tensor([2049, 70001, 2**40 + 1])
    teach = method.teach
    more = {"ids": ids, "mask": ids > 3000}
    monkeypatch.setattr(method, "teach", lambda *given: [one | more for one in teach(*given)])
    fresh("cache").ok()
    _, taught, _ = passes.steps_of(fresh.task()).warmup_batch()
    assert {name: taught[name].dtype for name in taught} == {
        "ids": torch.int64,
        "mask": torch.bool,
        "logits": torch.float32,
        "hidden": torch.float32,
    }
    assert torch.equal(taught["ids"][0], ids)


@pytest.fixture
def with_batch_norm(cached, monkeypatch):
    names = {}
    exec(WITH_BATCH_NORM, names)
    monkeypatch.setattr(type(cached.task()), "student", names["student"])
    return cached


@pytest.mark.parametrize(("stage", "precision"), [(0, "fp32"), (2, "bf16"), (3, "fp32")])
def test_buffers_are_checkpointed_resumed_and_exported(with_batch_norm, stage, precision):
    layout = [f"train.zero_stage={stage}", f"train.precision={precision}", "train.export=last"]
    for output, steps in (("whole", 6), ("resumed", 3), ("resumed", 6)):
        with_batch_norm("train", *layout, f"output={output}", f"train.steps={steps}").ok()
    whole, resumed = (load_file(f"{output}/model/model.safetensors") for output in ("whole", "resumed"))
    assert whole["bert.norm.num_batches_tracked"] == 6 and whole["bert.norm.running_mean"].abs().min() > 0
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_batch_norm_needs_two_examples_in_each_micro_batch(with_batch_norm):
    with_batch_norm("train", "train.batch_size=4", "train.accumulation=4").refused("too small for batch norm")


def test_two_ranks_resume_their_buffers_exactly(cached, installed, tmp_path):
    site = Path(shutil.copytree(installed, tmp_path / "site"))
    with (site / "dkd_classify.py").open("a") as file:
        file.write(WITH_BATCH_NORM + "\nClassify.student = student\n")
    runs = {"whole": ("whole", 4), "first": ("resumed", 2), "second": ("resumed", 4)}
    cases = {
        name: ["train", *cached.arguments(f"output={tmp_path / output}", f"train.steps={steps}", "train.export=last")]
        for name, (output, steps) in runs.items()
    }
    env = ON_CPU | {"PYTHONPATH": str(site)}
    assert launch_cases(2, cases, tmp_path, env) == {name: [None, None] for name in cases}
    assert load_file("whole/model/model.safetensors")["bert.norm.num_batches_tracked"] == 4
    assert contents(Path("whole/model")) == contents(Path("resumed/model"))


def contrastive(hidden, teacher_hidden):
    return functional.cross_entropy(hidden @ teacher_hidden.T, torch.arange(len(hidden)), reduction="none")


@pytest.mark.parametrize(
    ("term", "is_coupled"),
    [
        (contrastive, True),
        (lambda hidden, taught: contrastive(hidden + torch.randn_like(hidden), taught), True),
        (lambda hidden, taught: (hidden + torch.randn_like(hidden) - taught).square().mean(1), False),
    ],
    ids=["contrastive", "contrastive-with-noise", "noise"],
)
def test_a_term_that_couples_examples_is_refused_where_the_layout_would_change_it(
    cached, monkeypatch, term, is_coupled
):
    method = type(cached.task())
    usual = method.losses

    def losses(self, student, batch, taught):
        hidden = student.widen(student(**batch, output_hidden_states=True).hidden_states[-1][:, 0])
        return usual(self, student, batch, taught) | {"hidden": term(hidden, taught["hidden"])}

    monkeypatch.setattr(method, "losses", losses)
    cached("train", "train.steps=1", "output=one").ok()
    if is_coupled:
        cached("train", "train.accumulation=2").refused("loss term hidden depends on the others", "per_device_terms")
        monkeypatch.setattr(method, "per_device_terms", ("hidden",))
    cached("train", "train.steps=1", "train.accumulation=2").ok()


def test_load_model_takes_a_type_and_ignores_no_setting(finished):
    def load(**settings):
        return api.load_model(transformers.AutoModelForSequenceClassification, finished.data / "teacher", **settings)

    assert load().dtype == torch.float32
    assert load(dtype=torch.bfloat16).dtype == torch.bfloat16
    with pytest.raises(api.UserError, match=r"torch_dtype\. Call it dtype"):
        load(torch_dtype="float16")
    assert load(attn_implementation="eager", hidden_dropout_prob=0.3).config._attn_implementation == "eager"
    with pytest.raises(api.UserError, match="device_map, which is no setting"):
        load(device_map="auto")


@pytest.mark.parametrize("cell", ["photos/17.png", "17.png", "17", "{data}/photos/17.png"])
def test_a_cache_is_stale_once_an_image_that_its_rows_name_changes(fresh, cell):
    photos = fresh.data / "photos"
    photos.mkdir()
    for name in ("17.png", "unused.png"):
        (photos / name).write_bytes(b"one")
    header, first, *others = fresh.lines("train.csv")
    fresh.write("train.csv", [f"{header},photo", f"{first},{cell.format(data=fresh.data)}", *others[:20]])
    fresh("cache").ok()
    (photos / "unused.png").write_bytes(b"two")
    assert "finished and intact" in fresh("cache").ok().err
    (photos / "17.png").write_bytes(b"two")
    fresh("train").refused("the files that the training rows name has changed")
    shutil.rmtree(photos)
    assert "Going by the cache's manifest" in fresh("train", "train.steps=1").ok().err


def test_a_released_cache_does_not_know_its_images_and_still_serves(monkeypatch):
    unpack("plugin")
    monkeypatch.setattr("dkd.sdk.method.teacher.digest_of_named_files", lambda *_: "some images")
    assert "finished and intact" in dkd("run", *PLUGIN, MORE, "--ranks=1").ok().err


def test_a_cell_stays_as_it_is_written():
    Path("rows.csv").write_text("version,text\n2.0,10.0\n")
    assert [row for row, _ in read_table(Path("rows.csv"))] == [{"version": "2.0", "text": "10.0"}]
