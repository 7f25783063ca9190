import pytest
import torch

from dkd.sdk.batching.packed import Packing
from dkd.sdk.nn import attention
from dkd.sdk.nn.attention import multi_head_attention

LENGTHS = [2, 4, 1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_attention_equals_its_equation_for_each_sentence_and_head(dtype, tolerance):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 3, 4, 6).to(dtype)
    seen = multi_head_attention(query, key, value, 2, keys=Packing.of(LENGTHS))
    assert seen.dtype == dtype
    for sentence, length in enumerate(LENGTHS):
        for head in (slice(0, 3), slice(3, 6)):
            q, k, v = (x[sentence, :, head].float() for x in (query, key[:, :length], value[:, :length]))
            plain = (q @ k.T / 3**0.5).softmax(dim=1) @ v
            torch.testing.assert_close(seen[sentence, :, head].float(), plain, atol=tolerance, rtol=0)


@pytest.mark.parametrize("hidden", [{}, {"is_causal": True}, {"keys": Packing.of(LENGTHS)}])
def test_attention_and_its_gradients_equal_pytorchs_fused_kernel(hidden, monkeypatch):
    given, gradient = torch.randn(3, 3, 4, 6, requires_grad=True), torch.randn(3, 4, 6)
    ours = multi_head_attention(*given, 2, **hidden)
    monkeypatch.setattr(attention, "_attention_by_matmul", torch.nn.functional.scaled_dot_product_attention)
    fused = multi_head_attention(*given, 2, **hidden)
    torch.testing.assert_close(ours, fused)
    torch.testing.assert_close(*(torch.autograd.grad(seen, given, gradient) for seen in (ours, fused)))


@pytest.mark.parametrize("keys", [Packing.of(LENGTHS), torch.tensor([[False, True, True, True]] * 3)])
def test_causal_attention_refuses_a_padding_mask(keys):
    with pytest.raises(ValueError, match="is_causal cannot be combined with keys"):
        multi_head_attention(*torch.randn(3, 3, 4, 6), 2, keys=keys, is_causal=True)


def test_causal_attention_hides_the_padding_after_a_sentence():
    states = torch.randn(3, 3, 4, 6)
    padded = multi_head_attention(*states, 2, is_causal=True)
    for sentence, length in enumerate(LENGTHS):
        alone = multi_head_attention(*states[:, sentence, None, :length], 2, is_causal=True)
        torch.testing.assert_close(padded[sentence, :length], alone[0])


def test_attention_drops_whole_weights():
    torch.manual_seed(0)
    zeros, one_hot = torch.zeros(500, 4, 4), torch.eye(4).expand(500, 4, 4)
    weights = multi_head_attention(zeros, zeros, one_hot, 1, dropout_rate=0.5)
    assert weights.unique().tolist() == [0, 0.5] and weights.mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(("heads", "queries"), [(2, 1), (4, 1), (4, 5)])
@pytest.mark.parametrize("has_mask", [True, False])
@pytest.mark.parametrize("value_size", [8, 4])  # The CPU's fused kernel takes only the first, and a GPU neither.
def test_attention_with_its_logsumexp_equals_the_equation(heads, queries, has_mask, value_size, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_PER_BLOCK", 2 * 3 * 4 * 7)
    torch.manual_seed(0)
    query = torch.randn(3, heads, queries, 8)
    key = torch.randn(3, 2, 7, 8)
    value = torch.randn(3, 2, 7, value_size)
    mask = torch.randn(3, 1, queries, 7) if has_mask else None

    scores = 0.3 * query @ key.repeat_interleave(heads // 2, dim=1).mT + (mask if has_mask else 0)
    expected = (scores.softmax(dim=3) @ value.repeat_interleave(heads // 2, dim=1), scores.logsumexp(dim=3))
    torch.testing.assert_close(attention.attention_with_logsumexp(query, key, value, mask, 0.3), expected)
