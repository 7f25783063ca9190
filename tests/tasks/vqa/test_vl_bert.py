import math
import os
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import gelu, layer_norm, linear
from transformers.models.bert.modeling_bert import BertEncoder

from dkd.cache.joined import JoinedReader, check_cache
from dkd.tasks.vqa.data.batch import pack_questions
from dkd.tasks.vqa.models import backbones
from tests.conftest import column, contents, dkd
from tests.launching import launch_cases
from tests.operations import counted_by_pytorch

VL_BERT = ["student.architecture=vl-bert", "loss.cls=0", "loss.object=0"]
MASK = 3
UNTAUGHT = [*VL_BERT, "loss.pred=0", "student.text_layers_trained=null"]


def published(features=8, words=259, layers=2):
    """Random weights under the names of the authors' pretrained checkpoint, in the seeded BERT's shape."""
    torch.manual_seed(0)
    encoder = BertEncoder(backbones.load_text_encoder("seeded", layers).config)
    shapes = {
        "vlbert.word_embeddings": (words, 40),
        "vlbert.position_embeddings": (512, 40),
        "vlbert.token_type_embeddings": (3, 40),
        "vlbert.end_embedding": (1, 40),
        "object_linguistic_embeddings": (1, 40),
        "object_mask_visual_embedding": (1, features),
    }
    with_bias = {f"vlbert.{name}": (40,) for name in ("embedding_LayerNorm", "visual_ln_text", "visual_ln_object")}
    with_bias["image_feature_extractor.obj_downsample.1"] = (40, 2048 + features)
    with_bias["vlbert.mlm_head.predictions.transform.dense"] = (40, 40)
    with_bias["vlbert.mlm_head.predictions.transform.LayerNorm"] = (40,)
    weights = {f"{name}.weight": torch.randn(shape) for name, shape in (shapes | with_bias).items()}
    weights |= {f"{name}.bias": torch.randn(40) for name in with_bias}
    return weights | {f"vlbert.encoder.{name}": value for name, value in encoder.state_dict().items()}


def as_in_the_paper(weights, ids, features, boxes):
    """What the answers' layer reads, for one question with no padding."""

    def of(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    def norm(x, name):
        return layer_norm(x, (40,), *of(f"vlbert.{name}"), eps=1e-12)

    def table(name, rows):
        return weights[f"vlbert.{name}_embeddings.weight"][rows]

    def waves(x1, y1, x2, y2):
        percents = [50 * (x1 + x2), 50 * (y1 + y2), 100 * (x2 - x1), 100 * (y2 - y1)]
        return [f(one / 1000 ** (k / 256)) for one in percents for f in (math.sin, math.cos) for k in range(256)]

    geometry = torch.tensor([waves(*box) for box in [(0, 0, 1, 1), *boxes.tolist()]])
    regions = torch.cat([geometry, torch.cat([features.mean(0, keepdim=True), features])], dim=1)
    regions = linear(regions, *of("image_feature_extractor.obj_downsample.1")).relu()
    text = table("word", [*ids, MASK, 2]) + norm(regions[0], "visual_ln_text")
    image = weights["object_linguistic_embeddings.weight"] + norm(regions, "visual_ln_object")
    stream = torch.cat([text, image, weights["vlbert.end_embedding.weight"]])
    stream += table("position", [*range(len(text)), *[len(text)] * len(image), len(text) + 1])
    stream += table("token_type", [0] * len(ids) + [1, 1] + [2] * (len(image) + 1))
    encoder = backbones.load_text_encoder("seeded").encoder.eval()
    encoder.load_state_dict({name: weights[f"vlbert.encoder.{name}"] for name in encoder.state_dict()})
    state = encoder(norm(stream, "embedding_LayerNorm")[None])[0][0, len(ids)]
    head = "mlm_head.predictions.transform"
    return norm(gelu(linear(state, *of(f"vlbert.{head}.dense"))), f"{head}.LayerNorm")


@pytest.mark.parametrize("prefix", ["", "module."])
def test_from_its_authors_checkpoint_a_padded_batch_gives_what_the_paper_describes(fresh, tmp_path, prefix):
    weights, settings = published(), [*UNTAUGHT, fresh.with_tsv(), "student.checkpoint=base.model"]
    torch.save({"state_dict": {prefix + name: value for name, value in weights.items()}}, "base.model")
    tokenizer = backbones.load_tokenizer("seeded")
    tokenizer.mask_token = tokenizer.convert_ids_to_tokens(MASK)
    for part in (tokenizer, backbones.load_text_encoder("seeded")):
        part.save_pretrained("bert")
    settings.append("student.text_encoder=./bert")
    fresh("cache", *settings).ok()
    network, questions = fresh.student(*settings).network.eval(), [[1, 7, 8, 9, 10, 2], [1, 5, 2]]
    features, boxes = torch.randn(2, 5, 8), torch.rand(2, 5, 2, 2).sort(dim=2).values.flatten(2)
    outputs = network(network.encode_images(features, boxes), pack_questions(questions), torch.tensor([0, 1]))
    expected = torch.stack([as_in_the_paper(weights, *one) for one in zip(questions, features, boxes, strict=True)])
    torch.testing.assert_close(outputs.logits, network.answer_layer(expected), atol=1e-4, rtol=0)
    assert outputs.attention_scores.shape == (2, 1, 2, 5)


class Program:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


def test_a_checkpoint_that_does_not_fit_is_refused(fresh, tmp_path):
    settings = [*UNTAUGHT, fresh.with_tsv(), "student.checkpoint=base.model"]
    fresh("run", *settings).refused("base.model", "No such file")
    for saved, message in [
        ({"state_dict": published(), "more": Program()}, "more than weights"),
        (published() | {"image_feature_extractor.backbone.conv1.weight": torch.ones(1)}, "end to end"),
        ({"weight": torch.ones(1)}, "no projection"),
        ([1], "not a dictionary"),
    ]:
        torch.save(saved, "base.model")
        fresh("run", *settings).refused(message)
    assert not contents(fresh.cache) and not (tmp_path / "was-run").exists()
    for shape, message in [
        ({"features": 9}, "size 9"),
        ({"words": 300}, "word_embeddings"),
        ({"layers": 3}, "layer.2"),
    ]:
        torch.save({"state_dict": published(**shape)}, "base.model")
        fresh("run", *settings).refused(message)


def test_it_starts_as_its_bert_learns_and_can_be_asked_and_analysed(fresh):
    fresh("run", *UNTAUGHT, "teacher.model=nobody/nothing").ok()
    losses = column(fresh.output, "loss")
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])
    started, bert = fresh.student(*UNTAUGHT).network.model.bert.state_dict(), backbones.load_text_encoder("seeded")
    assert all(torch.equal(started[name][: len(value)], value) for name, value in bert.state_dict().items())
    photograph = next((fresh.data / "images").glob("*.png"))
    assert dkd("answer", fresh.output, photograph, "Wo ist der Kreis?", "--picture=seen.png", "--json").json["answers"]
    dkd("analyze", fresh.output).ok()


def test_it_counts_its_operations(finished):
    task, student = finished.task(*UNTAUGHT), finished.student(*UNTAUGHT)
    columns = check_cache(task)
    (sample,) = JoinedReader(columns, "train", task.student_spec.training_fields(columns.stored("train"))).read([0])
    batch = student.collator()([replace(sample, chosen=(0,))])
    unneeded_gradient = 2 * (batch.features.shape[1] + 1) * student.network.model.projection.weight.numel()
    assert student.flops(batch) - unneeded_gradient == counted_by_pytorch(student, batch)


def test_two_ranks_at_zero_3_learn_the_teachers_answers_as_one_does(cached):
    settings = [*VL_BERT, "train.steps=10"]
    cached("train", *settings).ok()
    divided = cached.arguments(*settings, "train.zero_stage=3", f"output={cached.root / 'divided'}")
    assert launch_cases(2, {"divided": ["train", *divided]}, cached.root) == {"divided": [None, None]}
    assert column(cached.root / "divided", "pred") == pytest.approx(column(cached.output, "pred"), abs=1e-4)
