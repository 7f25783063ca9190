"""No password or token of a URL reaches a file or a message."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dkd.io.urls import join_url, redact, without_secrets
from tests.conftest import contents, dkd

WITH_SECRETS = {
    "postgresql://db.example/runs?password=s3cret&sslmode=require": "postgresql://db.example/runs?sslmode=require",
    "postgresql://db.example:5432/runs?password=s3cret@s3cret": "postgresql://db.example:5432/runs",
    "postgresql://me:s3cret s3cret@db.example/runs": "postgresql://db.example/runs",
    "postgresql://me:12/s3cret@db.example/runs": "postgresql://db.example/runs",
    "mssql+pyodbc:///?odbc_connect=DRIVER={SQL};PWD=s3cret": "mssql+pyodbc:///",
    "mssql://db.example;PWD=s3cret": "mssql://db.example",
    "https://store.example/cache?sv=1&sig=s3cret%3D": "https://store.example/cache",
    "https://s3cret@store.example/cache#token=s3cret": "https://store.example/cache",
    "http://me:s3cret?s3cret#s3cret@[::1]:5000": "http://[::1]:5000",
    "http://host:5000?x=s3cret@s3cret": "http://host:5000",
    "simplecache::s3://key:s3cret/s3cret@bucket/cache": "simplecache::s3://bucket/cache",
    "me:s3cret@host:5000": "host:5000",
}
PLAIN = ["s3://bucket/a@b", "abfs://box@account/c", "sqlite:////a b/c@d?.db", "http://ml.example:5000/a@b", "none"]


@pytest.mark.parametrize("url", [*WITH_SECRETS, *PLAIN])
def test_only_the_safe_parts_are_written(url):
    assert without_secrets(url) == WITH_SECRETS.get(url, url)


@given(password=st.text("12/:?#@&; %Z", min_size=1), scheme=st.sampled_from(["http", "postgresql", "s3"]))
def test_no_password_is_left(password, scheme):
    assert without_secrets(f"{scheme}://me:{password}@host.example:80/a") == f"{scheme}://host.example:80/a"


def test_pieces_of_a_secret_are_taken_out_of_a_librarys_message():
    url = "http://me:open sesame/77@host.example/a?sig=AbC%2B9"
    output = redact(f"Bad port 'open sesame' in {url}; tried /77@host.example/a?sig=AbC+9", url)
    assert output == "Bad port '*** ***' in http://host.example/a; tried /***@host.example/a?sig=***+***"


def test_a_signed_address_keeps_its_query_at_the_end():
    assert join_url("https://host.example/cache/?sig=1", "a.tar") == "https://host.example/cache/a.tar?sig=1"


@pytest.mark.parametrize("url", WITH_SECRETS)
def test_no_secret_reaches_slurms_folder_or_a_message(cached, url):
    output = dkd("submit", *cached.arguments(f"tracking.uri={url}"), "--dry-run").ok()
    assert "DKD_PRIVATE_OVERRIDES" in (cached.output / "slurm/train.sbatch").read_text()
    assert not any(b"s3cret" in content for content in contents(cached.output).values())
    if "://" in url:
        output.err += cached("train", f"data.root={url}").refused("not a URL").err + cached("train", url).refused().err
    assert "s3cret" not in output.out + output.err
