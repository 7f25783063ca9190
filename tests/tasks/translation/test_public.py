"""`dkd data get`, against a server on loopback that holds generated files in the published layouts."""

import gzip
import io
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from dkd.sdk.registry import load_task
from dkd.tasks.translation.data import public
from tests.conftest import contents, dkd


def serve_files(name, server, monkeypatch):
    """Points a public corpus at the test's server, which has a line of text under each of its files' names."""
    corpus = public.CORPORA[name]
    remotes = []
    for remote in corpus.remotes:
        content = gzip.compress(f"A line of {remote.name}\n".encode())
        remotes.append(server.serve(remote, content))
    monkeypatch.setitem(public.CORPORA, name, replace(corpus, remotes=remotes))


def archive_content(archive):
    """Returns a tar file with 100 numbered sentences in each member. Every seventh has a CR inside it."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for language, name in archive.members.items():
            lines = [f"{language} {archive.remote.name} {index}" for index in range(100)]
            for index in range(0, 100, 7):
                lines[index] += "\rmore"
            if name.endswith(".sgm"):
                segments = [f'<seg id="{index}">{line} & <b></seg>' for index, line in enumerate(lines)]
                lines = ["<doc>", *segments, "</doc>"]

            content = "\n".join(lines).encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.fixture
def multi30k(server, monkeypatch):
    serve_files("multi30k", server, monkeypatch)


@pytest.fixture
def wmt16(server, monkeypatch):
    """Points wmt16 at generated archives on the test's server, and has it draw 50 pairs."""

    def serve(archive):
        return replace(archive, remote=server.serve(archive.remote, archive_content(archive)))

    corpus = public.CORPORA["wmt16"]
    evaluated = {split: serve(archive) for split, archive in corpus.evaluated.items()}
    train = [serve(archive) for archive in corpus.train]
    monkeypatch.setitem(public.CORPORA, "wmt16", replace(corpus, train=train, evaluated=evaluated, pairs=50))


OFFLINE_MODELS = ["teacher.model=seeded", "teacher.embedding=null"]


def test_multi30k_is_downloaded_once_to_where_recipes_look(server, multi30k):
    assert len(dkd("data", "get", "multi30k", "--json").json["files"]) == 12
    assert contents(Path("data/multi30k")) == server.files
    dkd("data", "get", "multi30k").ok()
    dkd("fetch", "translation/demo", *OFFLINE_MODELS).ok()
    assert len(server.requests) == 12


def test_fetch_downloads_the_recipes_corpus(server, multi30k):
    dkd("fetch", "translation/multi30k-en-fr", *OFFLINE_MODELS).ok()
    assert contents(Path("data/multi30k")) == server.files


def test_the_descriptions_land_where_the_recipe_reads_them(server, monkeypatch):
    serve_files("multi30k-descriptions", server, monkeypatch)
    files = dkd("data", "get", "multi30k-descriptions", "--json").json["files"]
    read = load_task("translation/best-en-de").data_spec.files()
    assert Path("data/multi30k-descriptions/descriptions/train.5.de.gz").resolve() in read
    assert set(read) <= {Path(file).resolve() for file in files}


def test_a_demo_whose_corpus_is_out_of_reach_names_the_ways_on(server, multi30k):
    server.files.clear()
    dkd("run", "translation/demo").refused("Could not download", 'ARGS="data.root=DIR"', "translation/smoke")
    assert contents(Path()) == {}


def test_a_wrong_checksum_is_refused_and_nothing_is_kept(server):
    server.files["test_2016_flickr.de.gz"] = b"something else"
    dkd("data", "get", "multi30k", "here", "--mirror", server.url).refused("checksum sha256:9204244e")
    assert contents(Path("here")) == {}


def test_a_cut_download_resumes_from_where_it_stopped(server, multi30k):
    server.cut_after = 20
    dkd("data", "get", "multi30k", "here").refused("Could not download")
    server.cut_after = None
    dkd("data", "get", "multi30k", "here").ok()
    assert server.requests[1] == ("test_2016_flickr.de.gz", 20)
    assert contents(Path("here")) == server.files


def test_a_users_file_is_not_replaced(multi30k, tmp_path):
    (tmp_path / "val.de.gz").write_text("mine")
    dkd("data", "get", "multi30k", tmp_path).refused("val.de.gz is not the published file")
    assert (tmp_path / "val.de.gz").read_text() == "mine"


def test_wmt16_is_a_seeded_sample_of_whole_pairs_from_every_archive(wmt16):
    dkd("data", "get", "wmt16").ok()
    dkd("data", "get", "wmt16", "again").ok()
    assert contents(Path("again")) == contents(Path("data/wmt16"))
    english, german = (Path(f"again/train.{language}").read_bytes().split(b"\n")[:-1] for language in ("en", "de"))
    assert len(set(english)) == 50
    assert [line[2:] for line in english] == [line[2:] for line in german]
    assert len({line.split()[1] for line in english}) == 3
    assert Path("again/newstest2016.de").read_bytes().split(b"\n")[1] == b"de test.tgz 1 & <b>"
    columns = dkd("cache", "translation/wmt16-en-de", *OFFLINE_MODELS, "--ranks=1", "--json").json["parts"]
    splits = {name: split for column in columns.values() for name, split in column["splits"].items()}
    assert [split["samples"] for split in splits.values()] == [50, 100, 100]


def test_an_unknown_corpus_lists_the_known():
    dkd("data", "get", "wmt14").refused("multi30k-descriptions, wmt16")
