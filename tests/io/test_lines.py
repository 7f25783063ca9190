"""Text files are read as UTF-8, a line at a time."""

import gzip
import os
from pathlib import Path

import pytest

from dkd.errors import UserError
from dkd.io.lines import read_lines, read_text


def test_lines_end_at_lf_alone(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffa\rb\r\nc\x85d\u2028e\x0cf\n\nlast".encode())
    assert list(read_lines(tmp_path / "text")) == ["a\rb", "c\x85d\u2028e\x0cf", "", "last"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("text", "one\nMädchen\n".encode("cp1252"), "text, line 2: not UTF-8"),
        ("text", "one\n".encode("utf-16"), "line 1: not UTF-8"),
        ("text", "one\n".encode("utf-16-le"), "line 1: not UTF-8"),
        ("text", gzip.compress(b"one\n", mtime=0), "end its name with .gz"),
        ("text.gz", b"one\n", "not a whole gzip file"),
        ("text.gz", gzip.compress(b"one\n" * 99, mtime=0)[:-12], "not a whole gzip file"),
    ],
)
def test_what_is_not_utf8_text_is_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        list(read_lines(tmp_path / name))


def test_a_pipe_of_short_lines_is_held_to_the_limit_of_a_whole_text():
    def read_from_a_pipe(content):
        read_end, write_end = os.pipe()
        os.write(write_end, content)
        os.close(write_end)
        with os.fdopen(read_end):
            return read_text(Path(f"/dev/fd/{read_end}"), max_bytes=7)

    assert read_from_a_pipe(b"a\nb\nc\nd") == "a\nb\nc\nd"
    with pytest.raises(UserError, match="holds more than 7 bytes"):
        read_from_a_pipe(b"a\nb\nc\nd\ne")
