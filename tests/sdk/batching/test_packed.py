import torch
from torch.nn.utils.rnn import pad_sequence

from dkd.sdk.batching.packed import PackedSize, Packer, Packing

LENGTHS = [2, 4, 1]


def test_a_packing_by_eye():
    packing = Packing.of(LENGTHS)
    assert packing.to_grid(torch.arange(1, 8)).tolist() == [[1, 2, 0, 0], [3, 4, 5, 6], [7, 0, 0, 0]]
    assert packing.position_ids.tolist() == [0, 1, 0, 1, 2, 3, 0]
    assert packing.first_token_indices.tolist() == [0, 2, 6]


def test_both_moves_and_their_gradients_equal_plain_padding_and_masking():
    packing = Packing.of(LENGTHS)
    rows, grid = torch.randn(7, 3, requires_grad=True), torch.randn(3, 4, 3, requires_grad=True)
    for given, ours, plain in (
        (rows, packing.to_grid(rows), pad_sequence(rows.split(LENGTHS), batch_first=True)),
        (grid, packing.from_grid(grid), grid[packing.attention_mask]),
    ):
        gradient = torch.randn_like(plain)
        assert torch.equal(ours, plain)
        assert torch.equal(*(torch.autograd.grad(result, given, gradient)[0] for result in (ours, plain)))


def test_a_packer_by_eye_with_filler():
    packer = Packer(LENGTHS, PackedSize(sequences=4, max_length=4, tokens=12))
    assert packer.pack([[1, 2], [3, 4, 5, 6], [7]]).tolist() == [1, 2, 3, 4, 5, 6, 7, 0, 0, 0, 0, 0]
    assert packer.position_ids().tolist() == [0, 1, 0, 1, 2, 3, 0, 0, 0, 0, 0, 0]
    assert packer.is_real().tolist() == [True] * 7 + [False] * 5
    assert packer.starts().tolist() == [0, 2, 6]
    # Two sequences cover the filler, and two empty ones follow.
    assert packer.offsets().tolist() == [0, 2, 6, 7, 11, 12, 12, 12]


def test_a_packers_grid_agrees_with_its_row():
    packer = Packer(LENGTHS, PackedSize(sequences=4, max_length=5, tokens=12))
    packing = packer.packing()
    assert (packing.token_count, packing.sequence_count) == (7, 3)
    assert torch.equal(packing.position_ids, packer.position_ids())
    assert packing.attention_mask[3].all() and not packing.is_token[3].any()
