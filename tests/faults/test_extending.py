"""Two jobs extend one cache at once, and each ends with the bytes that it would have written alone."""

import shutil
import signal

import pytest

from tests.conftest import contents
from tests.faults.drill import IncrementalDrill, computed_count, version_of


@pytest.fixture(scope="module")
def incremental(tmp_path_factory):
    return IncrementalDrill(tmp_path_factory.mktemp("extending"))


@pytest.fixture(scope="module")
def corpora(incremental):
    return {word: incremental.edited_corpus(word) for word in ("dog", "man")}


@pytest.fixture(scope="module")
def expected(incremental, corpora):
    """Returns the contents of the version that a job alone writes for each edit."""
    versions = {}
    for word, corpus in corpora.items():
        outcome = incremental.extend(corpus, incremental.copy_of_cache(f"alone-{word}"))
        versions[word] = contents(version_of(outcome))
    return versions


def stop_at(job, cache, pattern):
    """Suspends a job as soon as the cache has a file that matches the pattern."""
    job.until(lambda: any(cache.glob(pattern)), pause=0.002)
    job.signal(signal.SIGSTOP)


@pytest.mark.parametrize("kills_first", [False, True], ids=["both live", "the first is killed"])
def test_jobs_with_the_same_edit_share_one_version(incremental, corpora, expected, kills_first):
    cache = incremental.copy_of_cache("same")
    with incremental.job(corpora["dog"], cache) as first:
        stop_at(first, cache, "version-*/source_embeddings/train-000002.tar")
        with incremental.job(corpora["dog"], cache) as second:
            second.until(lambda: "Waiting for another job" in second.err.read_text())
            first.signal(signal.SIGKILL if kills_first else signal.SIGCONT)
            outcome = second.finish().ok()
            if not kills_first:
                assert computed_count(first.finish().ok()) + computed_count(outcome) == 12

    assert list(cache.glob("version-*")) == [version_of(outcome)]
    assert contents(version_of(outcome)) == expected["dog"]
    incremental.assert_first_version_is_unchanged(cache)


def test_jobs_with_different_edits_do_not_wait_for_each_other(incremental, corpora, expected):
    cache = incremental.copy_of_cache("different")
    with incremental.job(corpora["dog"], cache) as first:
        stop_at(first, cache, "version-*/source_embeddings/train-000002.tar")
        second_outcome = incremental.extend(corpora["man"], cache)
        first.signal(signal.SIGCONT)
        first_outcome = first.finish().ok()

    assert computed_count(first_outcome) == computed_count(second_outcome) == 12
    assert contents(version_of(first_outcome)) == expected["dog"]
    assert contents(version_of(second_outcome)) == expected["man"]
    incremental.assert_first_version_is_unchanged(cache)


def test_a_job_that_waited_for_a_folder_moves_on_when_that_gets_other_data(incremental, corpora, expected):
    """Both jobs choose the same empty folder, and take their outputs from the cache beside it."""
    beside = incremental.copy_of_cache("race")
    cache = beside.with_name("empty")
    for _ in range(10):  # The first job must be stopped before it has finished a shard.
        shutil.rmtree(cache, ignore_errors=True)
        with incremental.job(corpora["dog"], cache) as first:
            stop_at(first, cache, "pairs/.lock")
            if any(cache.glob("pairs/**/*.json")):
                continue
            with incremental.job(corpora["man"], cache) as second:
                second.until(lambda second=second: "Waiting for another job" in second.err.read_text())
                first.signal(signal.SIGCONT)
                first_outcome = first.finish().ok()
                second_outcome = second.finish().ok()
            break

    assert version_of(first_outcome) == version_of(second_outcome).parent == cache
    assert contents(version_of(second_outcome)) == expected["man"]
    assert expected["dog"].items() < contents(cache).items()
