"""Compares the BLIP teacher with stock `transformers` on unpadded questions, and tests the student that inherits it."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import BlipImageProcessorPil

from dkd.api import digest
from dkd.cache.joined import check_cache
from dkd.images.blip import load_blip
from dkd.sdk.batching.packed import Packing
from dkd.standalone.extractors import Patches
from dkd.standalone.model import pool_patches
from dkd.tasks.vqa import losses
from dkd.tasks.vqa.data.batch import pack_questions
from dkd.tasks.vqa.models.backbones import load_text_tokenizer
from dkd.tasks.vqa.teachers import blip as teacher_module
from dkd.tasks.vqa.teachers.bridge import BridgeColumn
from tests.conftest import column, dkd, saved_weights
from tests.tasks.vqa.projects import UNCHECKED

TINY = "seeded-blip"
ANSWERS_ALONE = ["loss.cls=0", "loss.object=0"]


@torch.no_grad()
def stock_outputs(photograph, question, answers):
    """Returns what stock BLIP gives for one question: CLS's states, its attention, and each answer's log-likelihood."""
    model = load_blip(TINY)
    tokenizer = load_text_tokenizer(TINY)
    encoded = stock_encoding(model, photograph, question)

    log_likelihoods = []
    for answer in answers:
        labels = torch.tensor([[model.decoder_start_token_id, *tokenizer(answer).input_ids[1:]]])
        decoded = model.text_decoder(
            labels, encoder_hidden_states=encoded.last_hidden_state, labels=labels, reduction="sum"
        )
        log_likelihoods.append(-decoded.loss)

    cls_states = torch.cat([states[:, 0] for states in encoded.hidden_states[1:]])  # [layers, width]
    attention = torch.cat([probs[:, :, 0] for probs in encoded.cross_attentions])  # [layers, heads, patches]
    return cls_states, attention, torch.stack(log_likelihoods)


def stock_encoding(model, photograph, question):
    """Runs stock BLIP's image encoder and question encoder on one question."""
    processor = BlipImageProcessorPil(size={"height": 48, "width": 48})
    pixel_values = processor(Image.open(photograph), return_tensors="pt").pixel_values
    patches = model.vision_model(pixel_values).last_hidden_state
    input_ids = torch.tensor([load_text_tokenizer(TINY)(question).input_ids])
    return model.text_encoder(
        input_ids, encoder_hidden_states=patches, output_hidden_states=True, output_attentions=True
    )


def teacher_of(project, *overrides):
    """Loads the teacher of the recipe with these overrides, on the assets of the project's own cache."""
    assets = check_cache(project.task()).assets
    return project.task(*overrides).teacher_spec.column.load(assets, torch.device("cpu"))


def teacher_counts(project, split):
    """Returns the counts that the cache job stored for one split of the teacher's column."""
    task = project.task()
    manifest = check_cache(task).manifests[task.teacher_spec.column.name]
    return manifest.splits[split].counts


def test_the_cache_has_what_stock_blip_gives_for_one_unpadded_question(finished_blip):
    answers = list(teacher_of(finished_blip).context.answers)
    for record in finished_blip.records("train")[::7]:
        for index, question in enumerate(record["text.en"]):
            cls, attention, likelihoods = stock_outputs(
                finished_blip.data / f"images/{record['image']}.png", question, answers
            )
            cached = {name: torch.tensor(record[name][index]).float() for name in ("cls", "scores", "logits")}
            torch.testing.assert_close(cached["cls"], cls, atol=1e-2, rtol=0)
            torch.testing.assert_close(cached["scores"].softmax(dim=2), attention, atol=5e-3, rtol=0)
            torch.testing.assert_close(cached["logits"].sigmoid(), likelihoods.softmax(dim=0), atol=1e-2, rtol=0)
            assert record["teacher_answers"][index] == answers[likelihoods.argmax()]


def test_neither_the_batch_nor_its_padding_changes_an_output_and_the_image_does(finished_blip):
    records = finished_blip.records("train")[:3]
    asked = [["Why?", "What colour is the circle on the left?"]] * 3
    teachers = [teacher_of(finished_blip, f"teacher.batch_size={size}") for size in (1, 3, 256)]
    alone, *batched = (teacher.answer(teacher.encode_images(records), asked, Counter()) for teacher in teachers)
    for outputs in batched:
        assert outputs.answers == alone.answers
        torch.testing.assert_close(outputs.arrays, alone.arrays, atol=1e-3, rtol=1e-3)
    assert np.abs(alone.arrays["cls"][0] - alone.arrays["cls"][2]).max() > 0.05


def test_answers_that_cannot_be_near_the_best_are_left_out_and_no_best_one_is(finished_blip, monkeypatch):
    setting = teacher_of(finished_blip).context
    records = finished_blip.records("train")
    teacher = teacher_module.BlipTeacher(replace(setting, answers=[*"abcdefghijklmnop", "ab", "ba", "cab"]))
    asked = [record["text.en"] for record in records]
    results = []
    bias = teacher.decoder.cls.predictions.decoder.bias.data  # Some letters are rare, and an answer soon ends.
    bias += torch.arange(260) % 12
    bias[teacher.config.sep_token_id] = 15
    for margin in (teacher_module.MARGIN, np.inf):
        monkeypatch.setattr(teacher_module, "MARGIN", margin)
        results.append(teacher.answer(teacher.encode_images(records), asked, Counter()))
    pruned, whole = (torch.tensor(outputs.arrays["logits"]).sigmoid() for outputs in results)
    assert results[0].answers == results[1].answers
    assert (pruned == 0).sum() > (whole == 0).sum() and (pruned - whole).abs().max() < 0.03


def test_free_answers_are_those_that_stock_blip_writes_for_one_unpadded_question(finished_blip):
    model = load_blip(TINY)
    tokenizer = load_text_tokenizer(TINY)
    config = model.config.text_config
    records = finished_blip.records("train")[:2]
    questions = ["Why?", "What colour is the circle on the left?", "How?"]

    expected = []
    for record in records:
        for question in questions:
            encoded = stock_encoding(model, finished_blip.data / f"images/{record['image']}.png", question)
            (token_ids,) = model.text_decoder.generate(
                torch.tensor([[config.bos_token_id]]),
                encoder_hidden_states=encoded.last_hidden_state,
                eos_token_id=config.sep_token_id,
                max_new_tokens=8,
            )
            expected.append(tokenizer.decode(token_ids[1:], skip_special_tokens=True))

    teacher = teacher_of(finished_blip, "teacher.batch_size=4")
    assert teacher.answer_freely(teacher.encode_images(records), [questions, questions]) == expected


def test_the_image_encoder_sees_each_photograph_once(blip, monkeypatch):
    photographs = []
    encode = Patches.__call__

    def recording_encode(self, images):
        images = list(images)
        photographs.extend(images)
        return encode(self, images)

    monkeypatch.setattr(Patches, "__call__", recording_encode)
    blip("cache", "cache.teacher_records=0").ok()  # Timing the teacher would encode some blank pictures too.
    assert len(photographs) == 32


def test_the_job_reports_the_accuracy_with_each_image_and_with_the_next_by_hash(finished_blip):
    teacher = teacher_of(finished_blip)
    records = finished_blip.records("test")
    golds = [question["gold"][0] for record in records for question in record["questions"]]
    counts = teacher_counts(finished_blip, "test")
    ring = [record for split in ("train", "val", "test") for record in finished_blip.records(split)]
    ring.sort(key=lambda record: digest([record["image"]]))
    next_record = {record["image"]: ring[(index + 1) % len(ring)] for index, record in enumerate(ring)}
    wrong_records = [next_record[record["image"]] for record in records]
    for name, images in {"right answers": records, "right answers with wrong images": wrong_records}.items():
        answers = teacher.answer(
            teacher.encode_images(images), [record["text.en"] for record in records], Counter()
        ).answers
        assert counts[name] == sum(answer in gold for answer, gold in zip(answers, golds, strict=True))


def test_with_blips_own_embeddings_for_its_bridge_the_student_is_the_teacher(finished_blip):
    network = finished_blip.student().network.eval()
    record = finished_blip.records("train")[0]
    model = load_blip(TINY)
    tokenizer = load_text_tokenizer(TINY)
    answers = teacher_of(finished_blip).context.answers
    ids = tokenizer(record["text.en"]).input_ids
    words = model.text_encoder.embeddings.word_embeddings(torch.tensor(list(chain.from_iterable(ids))))
    network.bridge.register_forward_hook(lambda *_: words)
    patches = torch.tensor(record["features"]).float()[None]
    outputs = network(network.encode_images(patches, None), pack_questions(ids).grouped_by_image(np.zeros(4, int)))
    for name, values in {"cls": outputs.cls_states, "scores": outputs.attention_scores}.items():
        torch.testing.assert_close(values, torch.tensor(record[name]).float(), atol=2e-2, rtol=1e-3)
    states = model.text_encoder(torch.tensor(ids[:1]), encoder_hidden_states=patches)[0]
    first = model.text_decoder(torch.tensor([[model.decoder_start_token_id]]), encoder_hidden_states=states).logits
    firsts = [tokenizer(answer).input_ids[1] for answer in answers]  # Each of these answers has several bytes.
    torch.testing.assert_close(outputs.logits[0], first[0, 0, firsts] - 1, atol=1e-4, rtol=1e-4)


def test_the_bridge_starts_nearer_to_blips_embeddings_for_its_steps(finished_blip):
    words = load_blip(TINY).text_encoder.get_input_embeddings().weight
    errors = []
    for steps in (1, 150):
        task = finished_blip.task(f"student.blip.bridge_steps={steps}")
        bridge_column = BridgeColumn(task.recipe, task.data_spec.corpus)
        example = bridge_column.build_examples(finished_blip.student().network.text_encoder.eval())[0]
        bridge = bridge_column.pretrain_bridge().eval()
        embeddings = bridge(example.inputs, Packing.of([len(example.inputs)]))
        errors.append((embeddings - words[example.target_ids]).square().mean())
    assert errors[1] < errors[0] / 2


def test_training_lowers_the_terms_and_leaves_frozen_layers_as_they_were(finished_blip):
    finished_blip("train", "loss.nll=0", "loss.pred=1e-4", "output=taught").ok()  # With a random teacher, they clash.
    for run, term in [(finished_blip.output, "nll"), *((Path("taught"), term) for term in ("cls", "object"))]:
        values = column(run, term)
        assert np.mean(values[-10:]) < 0.9 * np.mean(values[:10])
    trained = saved_weights(finished_blip.output, 60)
    changed = {name for name, start in finished_blip.student().named_parameters() if not start.equal(trained[name])}
    parts = "network.bridge.", "network.head.correction.", "network.encoder.encoder.layer.2."
    assert {next((part for part in parts if name.startswith(part)), name) for name in changed} == set(parts)


def test_a_smaller_student_is_compared_with_the_layers_that_it_keeps_and_with_pooled_patches(finished_blip):
    small = finished_blip.student("student.blip.layers=2", "student.blip.patch_grid=2").network
    layers = load_blip(TINY).text_encoder.encoder.layer
    assert small.encoder.encoder.layer[1].output.dense.weight.equal(layers[2].output.dense.weight)
    targets = small.align_targets(
        {"cls": torch.arange(3.0).view(1, 3, 1), "object": torch.arange(17.0).expand(1, 3, 1, 17)}
    )
    assert targets["cls"].flatten().tolist() == [0, 2]
    assert targets["object"].tolist() == [[[[0, 3.5, 5.5, 11.5, 13.5]]] * 2]
    assert pool_patches(torch.ones(17), None).shape == (17,) and small.attended_boxes(np.zeros((17, 4))).shape == (5, 4)


def test_kl_on_a_case_written_out():
    logits = torch.tensor([[1.0, 3.0]] * 2).log()
    scores = torch.tensor([[0.3, 0.3], [0, 0]])
    assert losses.kl(logits, scores).tolist() == pytest.approx([0.5 * np.log(2) + 0.5 * np.log(2 / 3), 0])


def test_a_photograph_is_answered_with_one_softmax_and_the_report_has_both_attentions(finished_blip):
    photograph = finished_blip.data / "images/3.png"
    result = dkd("answer", finished_blip.output, photograph, "Wo?", "--top=99", "--picture=looked.png", "--json").json
    assert sum(entry["probability"] for entry in result["answers"]) == pytest.approx(1)
    assert Image.open("looked.png").size == (48, 48)
    dkd("analyze", shutil.copytree(finished_blip.output, "copy")).ok()
    (page,) = Path("copy").rglob("*.html")
    assert "teacher, en: " in page.read_text() and "student, de: " in page.read_text()


def test_a_saved_blip_teaches_a_student_of_other_regions_from_the_photographs(blip, finished_blip):
    load_blip(TINY).save_pretrained("saved")
    load_text_tokenizer(TINY).save_pretrained("saved")
    overrides = ["teacher.model=./saved", "teacher.fine_tune=false", "student.architecture=visualbert", *ANSWERS_ALONE]
    overrides.append(UNCHECKED)  # A random BLIP never gives a gold answer.
    blip.recipe = "vqa/smoke"
    blip("run", *overrides, "train.steps=2").ok()
    for from_photograph, from_patches in zip(
        blip.records("train", *overrides), finished_blip.records("train"), strict=True
    ):
        assert from_photograph["features"].shape == (36, 32)
        np.testing.assert_allclose(from_photograph["cls"], from_patches["cls"], atol=2e-2)
    blip("cache", *overrides, blip.with_tsv(), "cache.dir=stored").refused("reads photographs")
    assert json.loads((blip.output / "model/config.json").read_text())["id2label"]["0"] == "no"


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["teacher.fine_tune=true"], "is a BLIP, which dkd cannot fine-tune"),
        (["teacher.prompt=Q: {question}"], "Leave teacher.prompt unset"),
        (["teacher.model=seeded"], "a blip student starts from a BLIP"),
        (["student.blip.layers=4"], "student.blip.layers is 4, and seeded-blip has 3"),
        (["student.blip.patch_grid=5"], "has 4"),
        (["student.blip.layers=2", "loss.cls_layers=3"], "Choose from 1 to 2"),
        (["data.extractor=facebook/detr-resnet-50"], "has BLIP's image encoder"),
        (["student.checkpoint=another"], "Set both to 0"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_work(blip, overrides, cause):
    blip("cache", *overrides).refused(cause)
    assert not blip.cache.exists()


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ([], "is a BLIP, and an lxmert student starts from an LXMERT. Set student.architecture=blip"),
        (["student.blip.layers=2"], "need student.architecture=blip"),
    ],
)
def test_an_lxmert_recipe_that_is_given_a_blip_says_what_to_set(fresh, overrides, cause):
    fresh("cache", f"teacher.model={TINY}", *overrides).refused(cause)
