"""A job that ends in the middle of a shard loses no finished output of a streaming teacher, and repeats none."""

import os
import signal
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dkd import api
from dkd.cache import journal
from dkd.errors import Stopped
from dkd.reporting import progress
from tests.cache.test_reuse import Words, build, numbered_lines, words_of
from tests.conftest import contents


@dataclass
class StreamedWords(Words, api.StreamingPreprocessor):
    """Yields its outputs backwards, and calls `interrupt` before the one whose index is `interrupted_at`."""

    announces_cost = True

    interrupted_at: int | None = None
    interrupt: object = None
    rejected: set[str] = field(default_factory=set)

    def stream(self, inputs, counts):
        for index in reversed(range(len(inputs))):
            if len(self.asked) == self.interrupted_at:
                self.interrupt()
            yield index, self.compute([inputs[index]], counts)[0]

    def to_journal(self, output):
        return api.Sample({}, {"value": np.array(output)})

    def from_journal(self, entry):
        return float(entry.arrays["value"])

    def cost(self, teacher_input):
        return {"words": 1}

    def samples(self, records, outputs, counts):
        samples = super().samples(records, outputs, counts)
        return [None if sample.record["line"] in self.rejected else sample for sample in samples]


def fail():
    raise api.UserError("The teacher failed.")


def fail_after(count, lines, folder):
    """Builds a column whose teacher fails after so many outputs, and returns their inputs."""
    column = StreamedWords(lines, interrupted_at=count, interrupt=fail)
    with pytest.raises(api.UserError, match="The teacher failed"):
        build(column, folder)
    return column.asked


@pytest.mark.parametrize("count", [7, 33])
def test_a_resumed_job_computes_only_the_rest_and_says_so(tmp_path, caplog, count):
    caplog.set_level("INFO", "dkd")
    lines = numbered_lines(30)
    finished = fail_after(count, lines, tmp_path / "cache")

    assert sorted(finished + build(StreamedWords(lines), tmp_path / "cache", reuse=False)) == words_of(lines)
    assert f"will take {60 - count} words" in caplog.text
    build(StreamedWords(lines), tmp_path / "at once", reuse=False)
    assert contents(tmp_path / "cache") == contents(tmp_path / "at once")


@pytest.mark.parametrize("folder", ["cache", "another"])
def test_the_journal_serves_a_corpus_whose_lines_have_moved_to_other_shards(tmp_path, folder):
    lines = numbered_lines(30)
    finished = fail_after(7, lines, tmp_path / "cache")
    assert sorted(finished + build(StreamedWords(lines[::-1]), tmp_path / folder)) == words_of(lines)


@pytest.mark.parametrize("count", [3, 14, 36])
def test_an_input_of_several_shards_is_paid_for_once_wherever_the_job_is_killed(tmp_path, caplog, count):
    caplog.set_level("INFO", "dkd")
    distinct_lines = numbered_lines(22)
    lines = [*distinct_lines[:15], *distinct_lines[:5], *distinct_lines[15:], *distinct_lines[2:5]]
    finished = fail_after(count, lines, tmp_path / "cache")
    assert "will take 44 words" in caplog.text

    assert sorted(finished + build(StreamedWords(lines), tmp_path / "cache", reuse=False)) == words_of(distinct_lines)
    assert build(StreamedWords(lines), tmp_path / "at once", reuse=False) == words_of(distinct_lines)
    assert "(reused 16, computed 44)" in caplog.text
    assert contents(tmp_path / "cache") == contents(tmp_path / "at once")
    assert not list(tmp_path.rglob("*.journal"))


def test_another_teacher_takes_nothing_from_the_journal(tmp_path):
    lines = numbered_lines(30)
    fail_after(7, lines, tmp_path / "cache")
    assert build(StreamedWords(lines, teacher="second"), tmp_path / "cache") == words_of(lines)


def test_a_torn_line_costs_only_its_own_output(tmp_path):
    lines = numbered_lines(10)
    first = fail_after(7, lines, tmp_path / "cache")
    (path,) = (tmp_path / "cache/words/build").glob("*.journal")
    os.truncate(path, path.stat().st_size - 5)

    second = fail_after(3, lines, tmp_path / "cache")
    assert sorted(first[:-1] + second + build(StreamedWords(lines), tmp_path / "cache")) == words_of(lines)


def test_a_job_that_ends_between_a_receipt_and_the_trimming_of_its_journal_leaves_no_journal(tmp_path, monkeypatch):
    lines = numbered_lines(10)
    with monkeypatch.context() as patch, pytest.raises(api.UserError):
        patch.setattr(journal, "drop_keys", lambda *_: fail())
        build(StreamedWords(lines), tmp_path / "cache")
    assert build(StreamedWords(lines), tmp_path / "cache") == []
    assert not list(tmp_path.rglob("*.journal"))


def test_a_request_to_stop_does_not_wait_for_the_end_of_the_shard(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "dkd")
    monkeypatch.setattr(progress, "_MAX_SECONDS_BETWEEN_LINES", 0)
    lines = numbered_lines(10)
    column = StreamedWords(lines, interrupted_at=4, interrupt=lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped):
        build(column, tmp_path / "cache")
    assert len(column.asked) == 5
    assert "Words: 2/10 records" in caplog.text
    assert "10/10" not in caplog.text
    assert sorted(column.asked + build(StreamedWords(lines), tmp_path / "cache")) == words_of(lines)


def test_the_outputs_of_records_that_were_left_out_are_kept_through_a_repair_and_reused(tmp_path):
    lines = numbered_lines(30)
    rejected = {lines[3], lines[25]}
    build(StreamedWords(lines, rejected=rejected), tmp_path / "first")
    before = contents(tmp_path / "first")
    assert len(list(journal.read_lines(tmp_path / "first/words/left-out.journal"))) == 4

    (tmp_path / "first/words/train-000000.tar").unlink()
    assert build(StreamedWords(lines, rejected=rejected), tmp_path / "first") == words_of(lines[:3] + lines[4:10])
    assert contents(tmp_path / "first") == before
    assert build(StreamedWords([*lines, "added"]), tmp_path / "second") == ["added"]


@settings(max_examples=50)
@given(st.lists(st.text("a \n\ré"), min_size=1, max_size=4), st.data())
def test_damage_to_a_journal_never_gives_a_wrong_entry(tmp_path_factory, texts, data):
    entries = {bytes([index]) * 16: text for index, text in enumerate(texts)}
    lines = [journal.encode_line(key, api.Sample({"text": text})) for key, text in entries.items()]
    content = bytearray(b"".join(lines))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "damaged.journal"
    path.write_bytes(content)

    found = {key: journal.decode_line(line).record["text"] for key, line in journal.read_lines(path)}
    assert found.items() <= entries.items()
    assert len(found) >= len(entries) - 2  # A damaged line break joins two lines.
