import pytest
import torch

from dkd.sdk.nn.dropout import Dropout, dropout, set_dropout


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
