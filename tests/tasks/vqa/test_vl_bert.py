"""The VL-BERT baseline, against its paper's description and its authors' format of checkpoint."""

import math
import os
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import gelu, layer_norm, linear
from transformers.models.bert.modeling_bert import BertEncoder

from dkd.tasks.vqa.data.batch import pack_questions
from dkd.tasks.vqa.models import backbones
from tests.conftest import column, contents, dkd
from tests.launching import lengthy
from tests.operations import counted_by_pytorch
from tests.tasks.vqa.students import assert_zero_3_equals_one_rank, training_samples

VL_BERT = ["student.architecture=vl-bert", "loss.cls=0", "loss.object=0"]
WIDTH = 40
SEP_ID = 2
MASK_ID = 3
WITHOUT_TEACHER = [*VL_BERT, "loss.pred=0", "student.text_layers_trained=null"]


def published_weights(feature_size=8, vocab_size=259, num_layers=2):
    """Returns random weights under the names of the authors' pretrained checkpoint, in the seeded BERT's shape."""
    torch.manual_seed(0)
    encoder = BertEncoder(backbones.load_text_encoder("seeded", num_layers).config)
    shapes_without_bias = {
        "vlbert.word_embeddings": (vocab_size, WIDTH),
        "vlbert.position_embeddings": (512, WIDTH),
        "vlbert.token_type_embeddings": (3, WIDTH),
        "vlbert.end_embedding": (1, WIDTH),
        "object_linguistic_embeddings": (1, WIDTH),
        "object_mask_visual_embedding": (1, feature_size),
    }
    shapes_with_bias = {
        "vlbert.embedding_LayerNorm": (WIDTH,),
        "vlbert.visual_ln_text": (WIDTH,),
        "vlbert.visual_ln_object": (WIDTH,),
        "image_feature_extractor.obj_downsample.1": (WIDTH, 2048 + feature_size),
        "vlbert.mlm_head.predictions.transform.dense": (WIDTH, WIDTH),
        "vlbert.mlm_head.predictions.transform.LayerNorm": (WIDTH,),
    }

    weights = {}
    for name, shape in (shapes_without_bias | shapes_with_bias).items():
        weights[f"{name}.weight"] = torch.randn(shape)
    for name in shapes_with_bias:
        weights[f"{name}.bias"] = torch.randn(WIDTH)
    for name, value in encoder.state_dict().items():
        weights[f"vlbert.encoder.{name}"] = value
    return weights


def box_embedding(x1, y1, x2, y2):
    """Returns the sines and cosines of a box's centre and size, in percent of the image, at 256 wavelengths."""
    values = []
    for percent in (50 * (x1 + x2), 50 * (y1 + y2), 100 * (x2 - x1), 100 * (y2 - y1)):
        angles = [percent / 1000 ** (index / 256) for index in range(256)]
        values += map(math.sin, angles)
        values += map(math.cos, angles)
    return values


def as_in_the_paper(weights, input_ids, features, boxes):
    """Returns the input of the answer layer for one question with no padding, computed as the paper describes it."""

    def project(states, name):
        return linear(states, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def normalize(states, name):
        return layer_norm(states, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"], eps=1e-12)

    def embed(table, ids):
        return weights[f"vlbert.{table}_embeddings.weight"][ids]

    # The first region is the whole image, with the mean of the other regions' features.
    geometry = torch.tensor([box_embedding(*box) for box in [(0, 0, 1, 1), *boxes.tolist()]])
    features = torch.cat([features.mean(0, keepdim=True), features])
    regions = project(torch.cat([geometry, features], dim=1), "image_feature_extractor.obj_downsample.1").relu()

    text = embed("word", [*input_ids, MASK_ID, SEP_ID]) + normalize(regions[0], "vlbert.visual_ln_text")
    image = weights["object_linguistic_embeddings.weight"] + normalize(regions, "vlbert.visual_ln_object")
    position_ids = list(range(len(text))) + [len(text)] * len(image) + [len(text) + 1]
    segment_ids = [0] * len(input_ids) + [1, 1] + [2] * (len(image) + 1)
    embeddings = torch.cat([text, image, weights["vlbert.end_embedding.weight"]])
    embeddings += embed("position", position_ids)
    embeddings += embed("token_type", segment_ids)
    embeddings = normalize(embeddings, "vlbert.embedding_LayerNorm")

    encoder = backbones.load_text_encoder("seeded").encoder.eval()
    encoder.load_state_dict({name: weights[f"vlbert.encoder.{name}"] for name in encoder.state_dict()})
    mask_state = encoder(embeddings[None]).last_hidden_state[0, len(input_ids)]

    transform = "vlbert.mlm_head.predictions.transform"
    return normalize(gelu(project(mask_state, f"{transform}.dense")), f"{transform}.LayerNorm")


@pytest.mark.parametrize("prefix", ["", "module."])
def test_from_its_authors_checkpoint_a_padded_batch_gives_what_the_paper_describes(fresh, tmp_path, prefix):
    weights = published_weights()
    settings = [*WITHOUT_TEACHER, fresh.with_tsv(), "student.checkpoint=base.model"]
    torch.save({"state_dict": {prefix + name: value for name, value in weights.items()}}, "base.model")
    tokenizer = backbones.load_text_tokenizer("seeded")
    tokenizer.mask_token = tokenizer.convert_ids_to_tokens(MASK_ID)
    for part in (tokenizer, backbones.load_text_encoder("seeded")):
        part.save_pretrained("bert")
    settings.append("student.text_encoder=./bert")
    fresh("cache", *settings).ok()
    network = fresh.student(*settings).network.eval()
    questions = [[1, 7, 8, 9, 10, 2], [1, 5, 2]]
    features = torch.randn(2, 5, 8)
    boxes = torch.rand(2, 5, 2, 2).sort(dim=2).values.flatten(2)
    outputs = network(network.encode_images(features, boxes), pack_questions(questions), torch.tensor([0, 1]))
    expected = torch.stack(
        [as_in_the_paper(weights, *inputs) for inputs in zip(questions, features, boxes, strict=True)]
    )
    torch.testing.assert_close(outputs.logits, network.answer_layer(expected), atol=1e-4, rtol=0)
    assert outputs.attention_scores.shape == (2, 1, 2, 5)


class Program:
    """Makes a folder if it is unpickled, which shows whether reading a checkpoint runs code."""

    def __reduce__(self):
        return os.mkdir, ("was-run",)


def test_a_checkpoint_that_does_not_fit_is_refused(fresh, tmp_path):
    settings = [*WITHOUT_TEACHER, fresh.with_tsv(), "student.checkpoint=base.model"]
    fresh("run", *settings).refused("base.model", "No such file")
    for saved, message in [
        ({"state_dict": published_weights(), "more": Program()}, "more than weights"),
        (published_weights() | {"image_feature_extractor.backbone.conv1.weight": torch.ones(1)}, "end to end"),
        ({"weight": torch.ones(1)}, "no projection"),
        ([1], "not a dictionary"),
    ]:
        torch.save(saved, "base.model")
        fresh("run", *settings).refused(message)
    assert not contents(fresh.cache) and not (tmp_path / "was-run").exists()
    for shape, message in [
        ({"feature_size": 9}, "size 9"),
        ({"vocab_size": 300}, "word_embeddings"),
        ({"num_layers": 3}, "layer.2"),
    ]:
        torch.save({"state_dict": published_weights(**shape)}, "base.model")
        fresh("run", *settings).refused(message)


def test_it_starts_as_its_bert_learns_and_can_be_asked_and_analysed(fresh):
    fresh("run", *WITHOUT_TEACHER, "teacher.model=nobody/nothing").ok()
    losses = column(fresh.output, "loss")
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])
    started = fresh.student(*WITHOUT_TEACHER).network.model.bert.state_dict()
    bert = backbones.load_text_encoder("seeded")
    assert all(torch.equal(started[name][: len(value)], value) for name, value in bert.state_dict().items())
    photograph = next((fresh.data / "images").glob("*.png"))
    assert dkd("answer", fresh.output, photograph, "Wo ist der Kreis?", "--picture=seen.png", "--json").json["answers"]
    dkd("analyze", fresh.output).ok()


def test_it_counts_its_operations(finished):
    student = finished.student(*WITHOUT_TEACHER)
    (sample,) = training_samples(finished, [0], *WITHOUT_TEACHER)
    batch = student.collator()([replace(sample, chosen=(0,))])
    unneeded_gradient = 2 * (batch.features.shape[1] + 1) * student.network.model.projection.weight.numel()
    assert student.flops(batch) - unneeded_gradient == counted_by_pytorch(student, batch)


@lengthy
def test_two_ranks_at_zero_3_learn_the_teachers_answers_as_one_does(cached):
    assert_zero_3_equals_one_rank(cached, *VL_BERT, "train.steps=10")
