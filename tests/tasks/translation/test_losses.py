import pytest
import torch

from dkd.sdk.batching.packed import Packing
from dkd.tasks.translation import losses
from tests.tasks.translation.paper import papers_nst


def nst(student, teacher, lengths):
    """Returns the loss for hidden states that are padded to sentences × length × width."""
    packing = Packing.of(lengths)
    student_matrices = losses.selectivity(packing.from_grid(student), packing)
    teacher_matrices = losses.selectivity(packing.from_grid(teacher), packing)
    return losses.nst(student_matrices, teacher_matrices)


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
