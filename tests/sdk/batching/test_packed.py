import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from dkd.sdk.batching import packed
from dkd.sdk.batching.packed import Packing, attend
from dkd.sdk.nn.dropout import Dropout, dropout, set_dropout

LENGTHS = [2, 4, 1]


def test_a_packing_by_eye():
    packing = Packing.of(LENGTHS)
    assert packing.spread(torch.arange(1, 8)).tolist() == [[1, 2, 0, 0], [3, 4, 5, 6], [7, 0, 0, 0]]
    assert packing.positions.tolist() == [0, 1, 0, 1, 2, 3, 0]
    assert packing.firsts.tolist() == [0, 2, 6]


def test_both_moves_and_their_gradients_equal_plain_padding_and_masking():
    packing = Packing.of(LENGTHS)
    rows, grid = torch.randn(7, 3, requires_grad=True), torch.randn(3, 4, 3, requires_grad=True)
    for given, ours, plain in (
        (rows, packing.spread(rows), pad_sequence(rows.split(LENGTHS), batch_first=True)),
        (grid, packing.gather(grid), grid[packing.mask]),
    ):
        gradient = torch.randn_like(plain)
        assert torch.equal(ours, plain)
        assert torch.equal(*(torch.autograd.grad(result, given, gradient)[0] for result in (ours, plain)))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_attention_equals_its_equation_for_each_sentence_and_head(dtype, tolerance):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 3, 4, 6).to(dtype)
    seen = attend(query, key, value, 2, keys=Packing.of(LENGTHS))
    assert seen.dtype == dtype
    for sentence, length in enumerate(LENGTHS):
        for head in (slice(0, 3), slice(3, 6)):
            q, k, v = (x[sentence, :, head].float() for x in (query, key[:, :length], value[:, :length]))
            plain = (q @ k.T / 3**0.5).softmax(dim=1) @ v
            torch.testing.assert_close(seen[sentence, :, head].float(), plain, atol=tolerance, rtol=0)


@pytest.mark.parametrize("hidden", [{}, {"is_causal": True}, {"keys": Packing.of(LENGTHS)}])
def test_attention_and_its_gradients_equal_pytorchs_fused_kernel(hidden, monkeypatch):
    given, gradient = torch.randn(3, 3, 4, 6, requires_grad=True), torch.randn(3, 4, 6)
    ours = attend(*given, 2, **hidden)
    monkeypatch.setattr(packed, "_attention_by_matmul", torch.nn.functional.scaled_dot_product_attention)
    fused = attend(*given, 2, **hidden)
    torch.testing.assert_close(ours, fused)
    torch.testing.assert_close(*(torch.autograd.grad(seen, given, gradient) for seen in (ours, fused)))


def test_attention_drops_whole_weights():
    torch.manual_seed(0)
    zeros, one_hot = torch.zeros(500, 4, 4), torch.eye(4).expand(500, 4, 4)
    weights = attend(zeros, zeros, one_hot, 1, dropout_rate=0.5)
    assert weights.unique().tolist() == [0, 0.5] and weights.mean().item() == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_scales_the_rest(rate, dtype):
    torch.manual_seed(0)
    x = torch.ones(999, 201, dtype=dtype, requires_grad=True)
    y = dropout(x, rate)
    dropped = (y == 0).flatten().float()
    assert y.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-2)
    assert [dropped[lane::4].mean().item() for lane in range(4)] == pytest.approx([rate] * 4, abs=0.01)
    assert (dropped[1:] * dropped[:-1]).mean().item() == pytest.approx(rate**2, abs=0.01)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    torch.manual_seed(0)
    torch.testing.assert_close(dropout(x, rate, add_to=2 * x), 2 * x + y)


def test_a_stock_models_dropout_is_replaced_and_is_off_in_evaluation():
    model, x = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Dropout(0))), torch.ones(1000)
    set_dropout(model, 0.5)
    assert isinstance(model[0][0], Dropout)
    assert 400 < model(x).count_nonzero() < 600
    assert torch.equal(model.eval()(x), x)
