import pytest
import torch

from dkd.sdk.targets.sparse import sparsify
from dkd.sdk.targets.store import TargetStore

COMPACT = TargetStore("ids", "probs")
EXPLICIT = TargetStore("ids", "probs", "entropy")
VOCAB_SIZE = 20


@pytest.fixture
def log_probs():
    torch.manual_seed(0)
    return torch.randn(5, VOCAB_SIZE).log_softmax(dim=1)


@pytest.mark.parametrize("store", [COMPACT, EXPLICIT])
def test_both_layouts_give_back_what_was_sparsified_and_pad_it_with_zeros(store, log_probs):
    arrays = store.encode(log_probs, 3, 2, seed=0)
    targets, tail_mass = store.read([arrays, arrays], 12)
    assert tail_mass is None
    for field, expected in zip(targets, sparsify(log_probs, 3, 2, seed=0), strict=True):
        torch.testing.assert_close(field[:10], torch.cat([expected, expected]))
        assert len(field) == 12 and not field[10:].any()


@pytest.mark.parametrize(("top_k", "tail"), [(None, "sampled"), (3, "bucket"), (3, "dropped")])
def test_padding_stays_zero_however_the_compact_layout_is_read(log_probs, top_k, tail):
    targets, tail_mass = COMPACT.read([COMPACT.encode(log_probs, top_k, 0, seed=0)], 7, tail=tail)
    total_mass = targets.probs.sum(dim=1) + (tail_mass if tail == "bucket" else 0)
    assert total_mass.tolist() == pytest.approx([1] * 5 + [0] * 2)
    assert not targets.entropy[5:].any()


@pytest.mark.parametrize("store", [COMPACT, EXPLICIT])
@pytest.mark.parametrize("top_k", [3, 19, None])
def test_zeros_have_the_shapes_of_encoded_arrays(store, log_probs, top_k):
    encoded = store.encode(log_probs, top_k, 2, seed=0)
    zeros = store.zeros(5, VOCAB_SIZE, top_k, 2)
    assert {name: array.shape for name, array in zeros.items()} == {name: encoded[name].shape for name in encoded}


@pytest.mark.parametrize("store", [COMPACT, EXPLICIT])
@pytest.mark.parametrize("top_k", [3, None])
def test_the_estimate_of_bytes_is_right_where_every_number_takes_four(store, log_probs, top_k):
    numbers = sum(array.size for array in store.encode(log_probs, top_k, 2, seed=0).values())
    assert 5 * store.bytes_per_token(VOCAB_SIZE, top_k, 2, "float32") == 4 * numbers


def test_the_explicit_layout_refuses_another_tail(log_probs):
    with pytest.raises(ValueError, match="compact layout"):
        EXPLICIT.read([EXPLICIT.encode(log_probs, 3, 2, seed=0)], tail="bucket")
