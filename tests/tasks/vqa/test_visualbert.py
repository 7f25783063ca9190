import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer, VisualBertConfig, VisualBertForPreTraining, VisualBertForQuestionAnswering

from dkd.cache.joined import JoinedReader, check_cache
from dkd.tasks.vqa.models import backbones
from tests.conftest import column, dkd
from tests.launching import launch_cases
from tests.operations import counted_by_pytorch

VISUALBERT = ["student.architecture=visualbert", "loss.cls=0", "loss.object=0"]
UNTAUGHT = [*VISUALBERT, "loss.pred=0", "student.text_layers_trained=null"]


def checkpoint(folder, **changes):
    """Like the public one, it has no tokenizer and no answer head."""
    shape = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 8}
    sizes = {"vocab_size": len(backbones.load_tokenizer("seeded")), "visual_embedding_dim": 8}
    model = VisualBertForPreTraining(VisualBertConfig(**shape | sizes | changes))
    model.save_pretrained(folder)
    return model


def test_it_learns_with_no_lxmert_and_its_export_answers_the_same_in_stock_transformers(fresh):
    settings = [*UNTAUGHT, "teacher.model=nobody/nothing"]
    fresh("run", *settings).ok()
    losses = column(fresh.output, "loss")
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])

    export, record = fresh.output / "model", fresh.records("test", *settings)[0]
    stock, answers = VisualBertForQuestionAnswering.from_pretrained(export), export / "answers.json"
    text = AutoTokenizer.from_pretrained(export)("Wo ist der Kreis?", return_tensors="pt", return_token_type_ids=False)
    best = stock(**text, visual_embeds=torch.from_numpy(record["features"]).float()[None]).logits[0].sigmoid().max(0)
    photograph = fresh.data / "images" / f"{record['image']}.png"
    given = dkd("answer", export, photograph, "Wo ist der Kreis?", "--picture=seen.png", "--json").json["answers"][0]
    assert given["answer"] == json.loads(answers.read_text())[best.indices]
    assert given["probability"] == pytest.approx(best.values.item(), abs=1e-3)
    dkd("analyze", fresh.output).ok()
    assert (fresh.output / "analysis/alignment.png").exists()


def test_it_starts_from_the_bert_and_trains_only_its_top_and_what_embeds_the_regions(finished):
    network, bert = finished.student(*VISUALBERT).network, backbones.load_text_encoder("seeded").state_dict()
    weights = network.model.visual_bert.state_dict()
    assert all(torch.equal(weights[name], value) for name, value in bert.items())
    assert torch.equal(*(weights[f"embeddings.{kind}position_embeddings.weight"] for kind in ("", "visual_")))
    trained = " ".join(name for name, weight in network.named_parameters() if weight.requires_grad)
    assert [one in trained for one in ("layer.1", "visual_projection", "layer.0", "word_")] == [1, 1, 0, 0]


def test_padding_changes_no_loss_and_is_no_useful_operation(finished):
    task, student = finished.task(*UNTAUGHT), finished.student(*UNTAUGHT)
    parts, collate = check_cache(task), student.collator()
    samples = JoinedReader(parts, "train", task.student_spec.training_fields(parts.stored("train"))).read(range(3))
    samples = [replace(sample, chosen=(number,)) for number, sample in enumerate(samples)]
    together, alone = collate(samples), [collate([sample]) for sample in samples]
    assert not together.text.packing.attention_mask.all()
    torch.testing.assert_close(student(together)["nll"], sum(student(one)["nll"] for one in alone))
    # The count gives each layer a gradient for its input, which the regions' features do not need.
    width = student.network.model.config.hidden_size
    spare, unread_pooler = 2 * together.features.numel() * width, len(samples) * 2 * width * width
    assert student.flops(together) - spare == sum(counted_by_pytorch(student, b) for b in alone) - unread_pooler


def test_it_starts_from_a_checkpoint_that_fits_and_refuses_others(fresh, tmp_path):
    settings = [*UNTAUGHT, fresh.with_tsv(), f"student.checkpoint={tmp_path / 'start'}"]
    started = checkpoint(tmp_path / "start").visual_bert.state_dict()
    fresh("cache", *settings).ok()
    torch.testing.assert_close(fresh.student(*settings).network.model.visual_bert.state_dict(), started)
    checkpoint(tmp_path / "start", visual_embedding_dim=9)
    fresh("train", *settings).refused("reads features of size 9")
    checkpoint(tmp_path / "start", vocab_size=300)
    fresh("train", *settings).refused("reads 300 pieces", "student.text_encoder")


def test_settings_that_do_not_fit_it_are_refused(cached):
    cached("train", "student.architecture=visualbert").refused("loss.cls=0")
    cached("train", "student.checkpoint=any").refused("student.checkpoint needs student.architecture=visualbert")
    cached("train", *VISUALBERT, "student.start=base", "student.text_encoder=null").refused("needs a BERT")


def test_two_ranks_at_zero_3_learn_the_teachers_answers_as_one_does(cached):
    settings = [*VISUALBERT, "train.steps=10"]
    cached("train", *settings).ok()
    divided = cached.arguments(*settings, "train.zero_stage=3", f"output={cached.root / 'divided'}")
    assert launch_cases(2, {"divided": ["train", *divided]}, cached.root) == {"divided": [None, None]}
    assert column(cached.root / "divided", "pred") == pytest.approx(column(cached.output, "pred"), abs=1e-4)
