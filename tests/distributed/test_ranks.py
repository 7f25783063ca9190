"""Tests what the ranks do together, in a job of one."""

import pytest

from dkd.distributed import ranks
from dkd.errors import UserError


def test_a_folder_that_a_rank_cannot_see_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "SECONDS_TO_APPEAR", 0)
    ranks.join().wait_for(tmp_path)
    with pytest.raises(UserError, match=r"Rank 0, on .* cannot see .*elsewhere"):
        ranks.join().wait_for(tmp_path / "elsewhere")
