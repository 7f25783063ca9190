import pytest
import torch

from dkd.sdk.batching.packed import Packing
from dkd.tasks.translation import losses
from tests.tasks.translation.paper import papers_nst


def nst(student, teacher, lengths):
    packing = Packing.of(lengths)
    return losses.nst(*(losses.selectivity(packing.gather(states), packing) for states in (student, teacher)))


def test_nst_and_its_gradient_equal_the_papers_three_terms_whatever_the_padding_holds():
    torch.manual_seed(0)
    lengths = [7, 4, 2]
    student, teacher = torch.randn(3, 7, 6, requires_grad=True), torch.randn(3, 7, 11) + 1
    ours = nst(student, teacher, lengths)
    papers = sum(papers_nst(s[:n], t[:n]) for s, t, n in zip(student, teacher, lengths, strict=True))
    assert ours.item() == pytest.approx(papers.item(), rel=1e-5)
    torch.testing.assert_close(torch.autograd.grad(ours, student), torch.autograd.grad(papers, student))


def test_nst_by_eye():
    # The student's matrix is [[½, 0], [0, ½]] and the teacher's [[½, ½], [½, ½]].
    assert nst(torch.eye(2)[None], torch.ones(1, 2, 3), [2]).item() == pytest.approx(0.5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 3e-3)])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_output_layer_equals_a_linear_layer_and_pytorchs_cross_entropy(dtype, tolerance, smoothing):
    """The reference is in fp64. A sum of 14,000 terms in fp32 is off by about 1e-5 on some processors."""
    torch.manual_seed(0)
    weight, labels = torch.nn.Parameter(torch.randn(14_000, 8).to(dtype) + 0.5), torch.randint(14_000, (1402,))
    states = torch.randn(1402, 8).to(dtype).requires_grad_()  # Three blocks, of unequal size.
    ours, logits = losses.OutputLayer(weight, smoothing)(states, labels)["ce"], states.double() @ weight.double().T
    plain = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=smoothing, reduction="sum")
    torch.testing.assert_close(ours, plain.float(), atol=0, rtol=tolerance / 10)
    for mine, theirs in zip(
        *(torch.autograd.grad(0.3 * loss, (states, weight)) for loss in (ours, plain)), strict=True
    ):
        assert (mine - theirs).norm() < tolerance * theirs.norm()


def test_a_label_too_unlikely_for_fp32_has_a_finite_loss_and_its_exact_gradient():
    states = torch.ones(1, 1, requires_grad=True)
    loss = losses.OutputLayer(torch.nn.Parameter(torch.tensor([[0.0], [500]])), 0)(states, torch.tensor([0]))["ce"]
    assert (loss.item(), torch.autograd.grad(loss, states)[0].item()) == pytest.approx((87.3, 500), abs=0.1)
