import pytest
import torch

from dkd.sdk.targets.sparse import sparsify

TOKENS = 21
VOCAB_SIZE = 50


def dense(targets):
    """Returns the distributions that sparse targets stand for, as tokens × vocabulary."""
    return torch.zeros(TOKENS, VOCAB_SIZE).scatter_add(1, targets.ids, targets.probs)


@pytest.mark.parametrize("top_k", [0, 4])
def test_the_stored_distribution_is_the_teachers_on_average_and_top_k_alone_is_not(top_k):
    torch.manual_seed(0)
    teacher = (1.5 * torch.randn(TOKENS, VOCAB_SIZE)).log_softmax(1)
    draws = torch.stack([dense(sparsify(teacher, top_k, 4, seed)) for seed in range(1000)])
    torch.testing.assert_close(draws.sum(2), torch.ones(1000, TOKENS))
    assert (draws.mean(0) - teacher.exp()).abs().max() < 0.015
    head = teacher.exp().topk(top_k + 4).values
    assert (head / head.sum(1, keepdim=True) - head).max() > 0.05
