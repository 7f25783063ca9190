"""The VisualBERT baseline: what it starts from, and that stock transformers runs its export."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer, VisualBertConfig, VisualBertForPreTraining, VisualBertForQuestionAnswering

from dkd.tasks.vqa.models import backbones
from tests.conftest import column, dkd
from tests.operations import counted_by_pytorch
from tests.tasks.vqa.students import assert_zero_3_equals_one_rank, training_samples

VISUALBERT = ["student.architecture=visualbert", "loss.cls=0", "loss.object=0"]
WITHOUT_TEACHER = [*VISUALBERT, "loss.pred=0", "student.text_layers_trained=null"]


def save_checkpoint(folder, **settings):
    """Saves and returns a tiny VisualBERT. Like the public one, it has no tokenizer and no answer head."""
    defaults = {
        "hidden_size": 12,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "intermediate_size": 8,
        "vocab_size": len(backbones.load_text_tokenizer("seeded")),
        "visual_embedding_dim": 8,
    }
    model = VisualBertForPreTraining(VisualBertConfig(**(defaults | settings)))
    model.save_pretrained(folder)
    return model


def test_it_learns_with_no_lxmert_and_its_export_answers_the_same_in_stock_transformers(fresh):
    settings = [*WITHOUT_TEACHER, "teacher.model=nobody/nothing"]
    fresh("run", *settings).ok()
    losses = column(fresh.output, "loss")
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])

    export = fresh.output / "model"
    record = fresh.records("test", *settings)[0]
    stock = VisualBertForQuestionAnswering.from_pretrained(export)
    answers = export / "answers.json"
    text = AutoTokenizer.from_pretrained(export)("Wo ist der Kreis?", return_tensors="pt", return_token_type_ids=False)
    best = stock(**text, visual_embeds=torch.from_numpy(record["features"]).float()[None]).logits[0].sigmoid().max(0)
    photograph = fresh.data / "images" / f"{record['image']}.png"
    given = dkd("answer", export, photograph, "Wo ist der Kreis?", "--picture=seen.png", "--json").json["answers"][0]
    assert given["answer"] == json.loads(answers.read_text())[best.indices]
    assert given["probability"] == pytest.approx(best.values.item(), abs=1e-3)
    dkd("analyze", fresh.output).ok()
    assert (fresh.output / "analysis/alignment.png").exists()


def test_it_starts_from_the_bert_and_trains_only_its_top_and_what_embeds_the_regions(finished):
    network = finished.student(*VISUALBERT).network
    bert = backbones.load_text_encoder("seeded").state_dict()
    weights = network.model.visual_bert.state_dict()
    assert all(torch.equal(weights[name], value) for name, value in bert.items())
    assert torch.equal(*(weights[f"embeddings.{kind}position_embeddings.weight"] for kind in ("", "visual_")))
    trained = " ".join(name for name, weight in network.named_parameters() if weight.requires_grad)
    assert [part in trained for part in ("layer.1", "visual_projection", "layer.0", "word_")] == [1, 1, 0, 0]


def test_padding_changes_no_loss_and_is_no_useful_operation(finished):
    student = finished.student(*WITHOUT_TEACHER)
    collate = student.collator()
    samples = training_samples(finished, range(3), *WITHOUT_TEACHER)
    samples = [replace(sample, chosen=(index,)) for index, sample in enumerate(samples)]
    together = collate(samples)
    alone = [collate([sample]) for sample in samples]
    assert not together.text.packing.attention_mask.all()
    torch.testing.assert_close(student(together)["nll"], sum(student(batch)["nll"] for batch in alone))
    # The count gives each layer a gradient for its input, which the regions' features do not need.
    width = student.network.model.config.hidden_size
    spare = 2 * together.features.numel() * width
    unread_pooler = len(samples) * 2 * width * width
    assert student.flops(together) - spare == sum(counted_by_pytorch(student, b) for b in alone) - unread_pooler


def test_it_starts_from_a_checkpoint_that_fits_and_refuses_others(fresh, tmp_path):
    settings = [*WITHOUT_TEACHER, fresh.with_tsv(), f"student.checkpoint={tmp_path / 'start'}"]
    started = save_checkpoint(tmp_path / "start").visual_bert.state_dict()
    fresh("cache", *settings).ok()
    torch.testing.assert_close(fresh.student(*settings).network.model.visual_bert.state_dict(), started)
    save_checkpoint(tmp_path / "start", visual_embedding_dim=9)
    fresh("train", *settings).refused("reads features of size 9")
    save_checkpoint(tmp_path / "start", vocab_size=300)
    fresh("train", *settings).refused("reads 300 pieces", "student.text_encoder")


def test_settings_that_do_not_fit_it_are_refused(cached):
    cached("train", "student.architecture=visualbert").refused("loss.cls=0")
    cached("train", "student.checkpoint=any").refused("student.checkpoint needs student.architecture=visualbert")
    cached("train", *VISUALBERT, "student.start=base", "student.text_encoder=null").refused("needs a BERT")


def test_two_ranks_at_zero_3_learn_the_teachers_answers_as_one_does(cached):
    assert_zero_3_equals_one_rank(cached, *VISUALBERT, "train.steps=10")
