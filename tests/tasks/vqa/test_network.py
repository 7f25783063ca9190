"""Compares the packed LXMERT network with stock transformers."""

from dataclasses import replace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import LxmertConfig, LxmertForQuestionAnswering

from dkd.tasks.vqa.data.batch import pack_questions
from dkd.tasks.vqa.models.lxmert.network import LxmertNetwork
from tests.operations import counted_by_pytorch
from tests.tasks.vqa.projects import PLAIN
from tests.tasks.vqa.students import training_samples


@pytest.mark.parametrize("cross_layers", [1, 3])
def test_logits_and_every_gradient_equal_stock_lxmerts_with_an_image_for_each_question(cross_layers):
    torch.manual_seed(0)
    shape = {"hidden_size": 12, "num_attention_heads": 3, "intermediate_size": 20, "initializer_range": 0.3}
    layers = {"l_layers": 2, "r_layers": 2, "x_layers": cross_layers}
    lxmert = LxmertForQuestionAnswering(
        LxmertConfig(vocab_size=30, visual_feat_dim=8, num_qa_labels=5, **shape, **layers)
    )
    network = LxmertNetwork(lxmert).eval()
    images = torch.tensor([0, 0, 1, 0, 1])
    features = torch.randn(2, 6, 8)
    boxes = torch.rand(2, 6, 4)
    questions = [torch.randint(1, 30, (length,)) for length in (3, 9, 1, 4, 7)]
    ids = pad_sequence(questions, batch_first=True)
    stock = lxmert(ids, features[images], boxes[images], ids != 0).question_answering_score
    packed = network(
        network.encode_images(features, boxes), pack_questions([question.tolist() for question in questions]), images
    ).logits
    torch.testing.assert_close(packed, stock)
    weights = list(lxmert.parameters())
    gradients = (
        torch.autograd.grad(logits.square().sum(), weights, materialize_grads=True) for logits in (packed, stock)
    )
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("overrides", [[], [*PLAIN, "student.text_encoder=null", "student.text_layers_trained=null"]])
def test_the_operations_are_nearly_those_that_pytorch_counts(finished, overrides):
    """The text encoder's rows have some padding, and the lowest trained layers need no gradient of their input."""
    student = finished.student(*overrides)
    samples = training_samples(finished, range(20), *overrides)
    batch = student.collator()([replace(sample, chosen=(0, 1, 2)) for sample in samples])
    assert student.flops(batch) == pytest.approx(counted_by_pytorch(student, batch), rel=0.04)
