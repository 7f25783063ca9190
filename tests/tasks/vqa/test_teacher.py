"""LXMERT as a teacher: its cached outputs, its fine-tuning, and the checks of its answer list and features."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, LxmertConfig, LxmertForPreTraining, LxmertForQuestionAnswering
from transformers.models.lxmert.modeling_lxmert import LxmertVisualFeatureEncoder

from dkd.cache.format import read_manifest
from dkd.sdk.registry import teacher_task
from dkd.tasks.vqa.data import sample
from tests.conftest import column, contents, dkd, metrics
from tests.tasks.vqa.projects import ANSWERS, PLAIN, VqaProject, tsv_row

TUNED = ["teacher.fine_tune=true", "teacher.train.steps=3"]


def stock_outputs(folder, record):
    """Returns what stock transformers computes for an image's English questions, under the cache's names.

    The stock model gives only the attention after softmax, so the raw scores are computed from hooked projections.
    """
    model = LxmertForQuestionAnswering.from_pretrained(folder)
    queries = []
    keys = []
    for layer in model.lxmert.encoder.x_layers:
        attention = layer.visual_attention.att
        attention.query.register_forward_hook(lambda module, inputs, output: queries.append(output))
        attention.key.register_forward_hook(lambda module, inputs, output: keys.append(output))

    text = AutoTokenizer.from_pretrained(folder)(record["text.en"], padding=True, return_tensors="pt")
    num_questions = len(text.input_ids)
    features = torch.tensor(record["features"]).expand(num_questions, -1, -1)
    boxes = torch.tensor(record["boxes"]).expand(num_questions, -1, -1)
    with torch.no_grad():
        output = model(
            text.input_ids, features, boxes, text.attention_mask, output_hidden_states=True, output_attentions=True
        )

    # Each layer runs its cross-attention twice. In the first run, the words attend to the regions.
    num_heads = model.config.num_attention_heads
    scores = []
    for query, key in zip(queries[::2], keys[::2], strict=True):
        cls_query = query[:, 0].unflatten(-1, (num_heads, -1))  # [questions, heads, head size]
        key = key.unflatten(-1, (num_heads, -1))  # [questions, regions, heads, head size]
        scores.append(torch.einsum("qhd,qrhd->qhr", cls_query, key) / cls_query.shape[-1] ** 0.5)

    cross_modal_states = output.language_hidden_states[-model.config.x_layers :]
    return {
        "cls": torch.stack([states[:, 0] for states in cross_modal_states], dim=1),
        "scores": torch.stack(scores, dim=1),
        "logits": output.question_answering_score,
        "attention": torch.stack([probs[:, :, 0] for probs in output.cross_encoder_attentions], dim=1),
    }


def test_each_cached_field_equals_stock_lxmert(fresh):
    overrides = [*fresh.with_stock_teacher(), "cache.dtype=float32", "teacher.batch_size=7"]
    report = fresh("cache", *overrides).ok().err
    right = []
    for record in fresh.records("train", *overrides):
        stock = stock_outputs(fresh.root / "stock", record)
        cached = {name: torch.tensor(record[name]) for name in ("cls", "scores", "logits")}
        torch.testing.assert_close(cached | {"attention": cached["scores"].softmax(dim=-1)}, stock, atol=1e-4, rtol=0)
        answers = (ANSWERS[index] for index in stock["logits"].argmax(dim=1))
        right += [answer in q["gold"][0] for answer, q in zip(answers, record["questions"], strict=True)]
    counts = read_manifest(next(fresh.cache.glob("teacher-*"))).splits["train"].counts
    assert 0 < counts["right answers"] == sum(right)
    assert counts["unknown tokens"] == 2 * 20  # "Which" and "shape".
    assert f"right answers: {sum(right)}" in report


def test_the_object_encoder_runs_once_an_image(fresh, monkeypatch):
    batch_sizes = []
    forward = LxmertVisualFeatureEncoder.forward

    def recording_forward(self, features, boxes):
        batch_sizes.append(len(features))
        return forward(self, features, boxes)

    monkeypatch.setattr(LxmertVisualFeatureEncoder, "forward", recording_forward)
    fresh("cache", fresh.with_tsv(), "teacher.batch_size=3", "cache.teacher_records=0").ok()  # Nothing is timed.
    # The three training shards come first. Each of the 12 scored images has a wrong image, which may be encoded again.
    assert batch_sizes[:3] == [8, 8, 4]
    assert 12 <= sum(batch_sizes[3:]) <= 24


def test_a_teacher_that_is_used_as_it_is_needs_its_own_answers_and_features(fresh):
    overrides = fresh.with_stock_teacher()
    fresh.write("short.txt", ANSWERS[:-1])

    def cache(name, *changes):
        return fresh("cache", *overrides, f"cache.dir={fresh.root / name}", *changes)

    cache("a", "data.answers=short.txt").refused("short.txt has 10 answers", "has 11", "teacher.fine_tune=true")
    (fresh.root / "stock/answers.json").write_text(json.dumps([ANSWERS[0], *ANSWERS[:0:-1]]))
    cache("b").refused("answers.txt has 'yes' as answer 2")
    (fresh.root / "stock/answers.json").unlink()
    cache("c", "data.regions=[]").refused("reads features of size 8", "a grid of seeded (36 × 32)")


@pytest.mark.parametrize("key", ["cls_layers=4", "cls_heads=4", "object_layers=1,9", "object_heads=4"])
def test_a_layer_or_head_out_of_range(fresh, key):
    fresh("run", f"loss.{key}").refused(f"loss.{key.partition('=')[0]} has", "Choose from 1 to 2")
    fresh("run", *fresh.with_stock_teacher(), f"loss.{key}").refused(f"loss.{key.partition('=')[0]} has", "1 to 3")
    fresh("run", "loss.cls_layers=0").refused("loss.cls_layers")
    assert not fresh.cache.exists()


def test_the_teacher_stage_trains_one_from_a_configuration_which_every_student_shares(fresh):
    tuned = [
        "teacher.fine_tune=true",
        "teacher.train.steps=250",
        "teacher.train.validate_every=250",
        "cache.dtype=float32",
    ]
    dkd("run", *fresh.arguments(*tuned), "--stage=cache", "--ranks=1").refused("no trained teacher", "--stage teacher")
    scores = dkd("run", *fresh.arguments(*tuned), "--stage=teacher", "--ranks=1", "--json").json["scores"]
    assert list(scores["test"]["by_language"]) == ["en"]
    (run,) = fresh.cache.glob("teacher-*.run")
    assert {"cls", "object", "pred"}.isdisjoint(metrics(run)[0])
    before = contents(run)

    student = ["loss.nll=0", "loss.pred=1", "loss.cls=0.1", "loss.object=0.1", "train.steps=200", "seed=3"]
    results = fresh("run", *tuned, *student, "--json").json
    assert contents(run) == before
    splits = read_manifest(run.with_suffix("")).splits
    assert 100 * splits["test"].counts["right answers"] / 28 == pytest.approx(scores["test"]["accuracy"])
    assert splits["train"].counts["right answers"] > 56  # The questions alone give about 44 of 80.
    assert results["scores"]["test"]["by_language"]["de"]["accuracy"] > 40  # No one answer gets more than 25.
    record = fresh.records("train", *tuned)[0]
    stock = stock_outputs(run / "model", record)
    torch.testing.assert_close(torch.tensor(record["logits"]), stock["logits"], atol=1e-4, rtol=0)


def test_the_caches_precision_does_not_make_another_teachers_run(fresh):
    plain, half = (
        fresh.task("teacher.fine_tune=true", f"teacher.precision={precision}") for precision in ("fp32", "bf16")
    )
    assert teacher_task(plain).recipe == teacher_task(half).recipe
    assert plain.teacher_spec.column.name != half.teacher_spec.column.name


def test_a_failure_of_the_teachers_run_names_the_teachers_keys(fresh):
    tuned = [fresh.with_tsv(), "teacher.fine_tune=true", "teacher.train.lr=1e30"]
    outcome = fresh("cache", *tuned)
    assert (outcome.code, "the keys are teacher.train.*" in outcome.err) == (1, True)


def test_fine_tuning_keeps_the_head_only_for_its_own_answers(fresh):
    overrides = [*fresh.with_stock_teacher(), *PLAIN, "student.text_encoder=null"]
    stock = LxmertForQuestionAnswering.from_pretrained(fresh.root / "stock").state_dict()
    for name, answers, keeps_head in (("own", "answers.txt", True), ("other", "null", False)):
        changes = [f"data.answers={answers}", f"cache.dir={fresh.root / name}"]
        fresh("cache", *overrides, *changes).ok()
        start = fresh.student(*overrides, *changes).network.lxmert.state_dict()
        differing = {key.partition(".")[0] for key in stock if not torch.equal(start[key], stock[key])}
        assert differing == (set() if keeps_head else {"answer_head"})


def test_a_pretraining_checkpoint_is_fine_tuned_and_a_change_to_it_is_noticed(fresh):
    overrides = [*fresh.with_stock_teacher(), "data.answers=null", *TUNED, "train.steps=2"]
    config = LxmertConfig.from_pretrained(fresh.root / "stock", task_qa=False)
    LxmertForPreTraining(config).save_pretrained(fresh.root / "stock")
    fresh("run", *overrides).ok()
    (run,) = fresh.cache.glob("teacher-*.run")
    assert column(run, "step") == [1, 3]
    assert LxmertForQuestionAnswering.from_pretrained(run / "model").config.num_qa_labels == 10
    fresh("cache", *overrides, "teacher.fine_tune=false").refused("its weights lack answer_head")
    LxmertForPreTraining(config).save_pretrained(fresh.root / "stock")
    fresh("run", *overrides).refused("was trained from other weights")


def test_a_teacher_with_an_output_of_its_own_is_trained_once_for_two_caches(fresh):
    shared = [*TUNED, f"teacher.output={fresh.root / 'teacher'}"]
    fresh("cache", *shared).ok()
    before = contents(fresh.root / "teacher")
    fresh.write_rows("theirs.de.jsonl", fresh.rows("train.de.jsonl")[::2])
    fresh("cache", *shared, f"cache.dir={fresh.root / 'other'}", "data.train_translations=theirs.{language}.jsonl").ok()
    assert contents(fresh.root / "teacher") == before
    first, second = (read_manifest(next(cache.glob("teacher-*"))) for cache in (fresh.cache, fresh.root / "other"))
    assert first.fingerprint == second.fingerprint


def test_a_teacher_whose_head_starts_from_its_answers_is_another_teacher(fresh):
    plain, started = (
        teacher_task(fresh.task(*TUNED, *more)).recipe for more in ([], ["teacher.answer_embedding=seeded"])
    )
    assert (plain.student.answer_embedding, started.student.answer_embedding) == (None, "seeded")
    assert plain.output != started.output


@pytest.fixture(scope="module")
def accurate(tmp_path_factory):
    """Trains an LXMERT that knows the sample. Returns its folder, stripped to a stock checkpoint, and its answers."""
    project = VqaProject(tmp_path_factory.mktemp("accurate"))
    sample.write(project.data)
    overrides = ["teacher.fine_tune=true", "teacher.train.steps=250", "teacher.train.validate_every=250"]
    dkd("run", *project.arguments(*overrides), "--stage=teacher", "--ranks=1").ok()
    (folder,) = project.cache.glob("teacher-*.run/model")
    answers = json.loads((folder / "answers.json").read_text())

    (folder / "answers.json").unlink()
    (folder / "dkd.json").unlink()
    config = json.loads((folder / "config.json").read_text())
    del config["id2label"]
    del config["label2id"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder, answers


def test_a_teacher_is_stopped_when_its_accuracy_shows_a_wrong_list_or_wrong_features(fresh, accurate):
    model, answers = accurate
    opposite = {"yes": "no", "no": "yes", "left": "right", "right": "left"}

    def cache(name, listed, *more):
        fresh.write(f"{name}.txt", listed)
        return fresh("cache", f"teacher.model={model}", f"data.answers={name}.txt", f"cache.dir={name}", *more)

    assert "training questions" in cache("own", answers).ok().err
    cache("reversed", answers[::-1]).refused("answer list", "teacher.check_accuracy=false")
    cache("swapped", [opposite.get(answer, answer) for answer in answers]).refused("not in its order")
    assert not list(Path("swapped").glob("teacher-*/*.tar"))
    fresh.write("noise.tsv", (tsv_row(image, regions=36, size=32) for image in range(1, 33)))
    cache("noise", answers, "data.regions=noise.tsv").refused("features", "data.regions")


def test_a_checkpoints_own_labels_are_the_answer_list(fresh, accurate):
    model = Path(shutil.copytree(accurate[0], "labelled")).resolve()
    answers = accurate[1]
    labelled = [*answers[:-1], "never asked"]
    LxmertConfig.from_pretrained(model, id2label=dict(enumerate(labelled))).save_pretrained(model)
    fresh.write("other.txt", answers)
    fresh("cache", f"teacher.model={model}", "data.answers=other.txt", "cache.dir=other").refused("as answer 10")
    fresh("cache", f"teacher.model={model}").ok()
    shutil.rmtree(model)
    fresh("train", f"teacher.model={model}", "train.steps=1").ok()
    assert json.loads((fresh.output / "model/answers.json").read_text()) == labelled
