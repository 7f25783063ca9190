"""Without `DKD_VERBOSE`, the cache job logs a line for each piece of work, and whatever it left out."""

import re
from types import SimpleNamespace

import pytest

from dkd.cache import job_log
from dkd.reporting.progress import VERBOSE


@pytest.fixture(autouse=True)
def _usual_log(monkeypatch):
    monkeypatch.delenv(VERBOSE)
    monkeypatch.setattr(job_log, "SECONDS_WORTH_A_LINE", float("inf"))


def test_a_teachers_column_takes_one_line_and_dropped_data_is_told_every_time(fresh):
    for language in ("en", "de"):
        fresh.write(f"train.{language}", [*fresh.lines(f"train.{language}")[:20], "word " * 200])
    dropped = r"^Tokenized training set: 20 pairs; pairs left out for their length: 1"

    log = fresh("cache").ok().err
    assert re.search(dropped, log, re.MULTILINE)
    (line,) = [line for line in log.splitlines() if "source side" in line]
    assert re.match(r"The teacher's states for the source side: 20 sentences in .* \(reused 0, computed 20\)", line)
    assert not re.search(r"shard|[Rr]ecords[. ]|-[0-9a-f]{6}\b", log.replace(str(fresh.root), ""))

    again = fresh("cache").ok()
    assert re.search(dropped, again.err, re.MULTILINE) and "computed" not in again.err
    place, hint = again.out.splitlines()
    assert place.endswith(f"B, is in {fresh.cache}") and "dkd inspect" in hint

    (fresh.teacher_column / "train-000000.tar").unlink()
    assert "is damaged or missing" in fresh("cache").ok().err


@pytest.mark.parametrize(("name", "title"), [("tokens-aeed74.val", "Tokens val"), ("tags", "Tags"), ("", "Cache")])
def test_a_column_with_no_title_is_called_by_its_name_without_the_digest(name, title):
    assert job_log.title_of(SimpleNamespace(title="", name=name)) == title
