"""The handle that `DataSpec.generate` is given."""

import pytest

from dkd.distributed.ranks import join
from dkd.errors import UserError
from dkd.sdk.workers import Workers


def test_the_first_writer_wins_and_a_failed_one_leaves_nothing(tmp_path):
    workers = Workers(join())
    path = tmp_path / "made" / "file"

    def fail_halfway(scratch):
        scratch.write_text("half")
        raise UserError("It failed.")

    with pytest.raises(UserError, match="It failed"):
        workers.write_once(path, fail_halfway)
    assert not path.exists()

    workers.write_once(path, lambda scratch: scratch.write_text("first"))
    workers.write_once(path, lambda scratch: scratch.write_text("second"))
    assert workers.run_on_all(path.read_text) == workers.run_on_main(path.read_text) == "first"
