"""The packed network against stock transformers."""

from dataclasses import replace

import pytest
import torch

from dkd.cache.joined import JoinedReader, check_cache
from dkd.sdk.batching.padding import pad_sequences
from tests.operations import counted_by_pytorch


def student_and_samples(project, *overrides):
    """Returns a seeded student of two layers, and the first nine samples of the project's cache."""
    task = project.task("student.layers=2", *overrides)
    parts = check_cache(task)
    torch.manual_seed(0)
    reader = JoinedReader(parts, "train", task.student_spec.training_fields(parts.stored_fields("train")))
    return task.student_spec.build(parts.assets), reader.read(range(9))


def test_the_loss_and_every_gradient_equal_the_stock_models_on_a_padded_batch(finished):
    student, samples = student_and_samples(finished, "loss.nst=0", "student.bidirectional=false")
    (source, mask), (target, _) = (
        pad_sequences([s.record[f"{side}_ids"] for s in samples]) for side in ("source", "target")
    )
    assert not mask.all()
    target[:, 0] = student.vocabulary.start_token_id("de")
    logits = student.translator(source, mask, decoder_input_ids=target[:, :-1]).logits
    stock = torch.nn.functional.cross_entropy(
        logits.mT, target[:, 1:], ignore_index=0, label_smoothing=0.1, reduction="sum"
    )
    ours = student(student.collator()(samples))["ce"]
    torch.testing.assert_close(ours, stock)
    gradients = (torch.autograd.grad(loss, list(student.parameters())) for loss in (ours, stock))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_filler_rows_change_no_term_and_no_gradient(finished):
    student, samples = student_and_samples(finished)
    plain, filled = (replace(student.collator(), multiple=multiple)(samples) for multiple in (1, 64))
    assert all(
        len(one.ids) % 64 == 0 and not one.packing.is_real[-1] for way in filled for one in (way.source, way.inputs)
    )
    assert student.flops(filled) == student.flops(plain)
    terms = [student.eval()(batch) for batch in (plain, filled)]
    torch.testing.assert_close(*terms)
    gradients = (torch.autograd.grad(sum(one.values()), list(student.parameters())) for one in terms)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_dropout_comes_where_the_stock_model_has_it(finished, monkeypatch):
    student, samples = student_and_samples(finished, "loss.nst=0", "student.bidirectional=false", "student.dropout=0.5")
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, training=True: x * (1 - p))
    monkeypatch.setattr(
        "dkd.tasks.translation.models.network.dropout", lambda x, rate, add_to=0: x * (1 - rate) + add_to
    )
    source, target = (torch.tensor([samples[0].record[f"{side}_ids"]]) for side in ("source", "target"))
    target[:, 0] = student.vocabulary.start_token_id("de")
    logits = student.train().translator(source, decoder_input_ids=target[:, :-1]).logits
    stock = torch.nn.functional.cross_entropy(logits.mT, target[:, 1:], label_smoothing=0.1, reduction="sum")
    torch.testing.assert_close(student(student.collator()(samples[:1]))["ce"], stock)


@pytest.mark.parametrize("overrides", [[], ["student.freeze_embedding=true", "student.nst_head=true"], ["loss.ce=0"]])
def test_the_operations_are_those_that_pytorch_counts(finished, overrides):
    student, samples = student_and_samples(finished, "student.bidirectional=false", *overrides)
    batch = student.collator()(samples)
    assert student.flops(batch) == counted_by_pytorch(student, batch)
