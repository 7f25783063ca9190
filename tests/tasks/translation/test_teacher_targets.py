"""Distributions that are stored in the teacher's ids give the loss of the renormalized whole distribution."""

import numpy as np
import pytest
import torch

from dkd.sdk.teacher import Sample
from dkd.tasks.translation.data import teacher_targets
from dkd.tasks.translation.data.teacher_targets import NOT_SHARED

TOKENS = 2000
VOCAB_SIZE = 200


def kl(targets, log_q):
    return (-(targets.probs * targets.select(log_q)).sum(dim=1) - targets.entropy).mean().item()


@pytest.mark.parametrize(("top_k", "tolerance"), [(None, 1e-5), (8, 0.01)])
def test_the_loss_is_that_of_the_distribution_over_the_shared_pieces(top_k, tolerance):
    torch.manual_seed(0)
    logits = 3 * torch.randn(TOKENS, VOCAB_SIZE)
    is_shared = torch.arange(VOCAB_SIZE) % 4 > 0
    logits[:, ~is_shared] -= 1
    student_ids = np.full(VOCAB_SIZE, NOT_SHARED, np.int32)
    student_ids[is_shared] = np.arange(int(is_shared.sum()))[::-1]

    log_p = logits[:, is_shared].log_softmax(dim=1).flip(1)
    log_q = (log_p / 2 + torch.randn_like(log_p)).log_softmax(dim=1)
    expected = (log_p.exp() * (log_p - log_q)).sum(dim=1).mean().item()

    arrays = teacher_targets.encode(logits.log_softmax(dim=1), top_k, samples=8, seed=0)
    targets = teacher_targets.for_student([Sample({}, arrays)], student_ids, TOKENS)
    assert kl(targets, log_q) == pytest.approx(expected, rel=tolerance)


def test_a_skipped_pair_padding_and_a_token_with_no_shared_piece_get_zeros():
    student_ids = np.array([NOT_SHARED, NOT_SHARED, 1, 0, NOT_SHARED], np.int32)
    log_probs = torch.tensor([[0.6, 0.4, 0, 0, 0], [0.75, 0, 0.25, 0, 0]]).log()
    arrays = teacher_targets.encode(log_probs, top_k=1, samples=1, seed=0)
    skipped = Sample({teacher_targets.IS_SKIPPED: True, "target_ids": [0, 5, 6, 2]}, arrays)

    targets = teacher_targets.for_student([skipped, Sample({}, arrays)], student_ids, tokens=6)
    assert targets.probs.tolist() == [[0, 0]] * 4 + [[0, 1], [0, 0]]
    assert targets.ids[4, 1] == 1
    assert targets.entropy.tolist() == pytest.approx([0] * 6, abs=1e-6)
