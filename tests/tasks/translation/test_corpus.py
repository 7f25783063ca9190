import pytest

from dkd.errors import UserError
from dkd.io.lines import read_parallel


def test_files_whose_lines_end_in_cr_alone_are_not_read_as_one_sentence(tmp_path):
    (tmp_path / "val.en").write_bytes(b"A dog.\rA cat.\r")
    (tmp_path / "val.de").write_bytes(b"Ein Hund.\rEine Katze.\r")
    with pytest.raises(UserError, match="end in CR alone"):
        list(read_parallel(tmp_path / "val.en", tmp_path / "val.de"))
