"""A run reads its cache from a real S3 or HTTP server on loopback, or from a copy staged on a local disk."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from socket import create_connection

import fsspec
import pytest

from dkd.cache import remote
from tests.conftest import column, contents, dkd, flip_byte
from tests.faults.jobs import Job, free_port, new_project, steps_logged, wait_until
from tests.launching import launch

FEW_STEPS = "train.steps=6"


class S3Server:
    """Runs moto's S3-compatible server in a process of its own."""

    def __init__(self):
        self.port = free_port()
        self.env = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
        }

    def start(self):
        command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={self.port}"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        wait_until(self.is_listening, lambda: self.process.poll() is None)

    def is_listening(self):
        with suppress(OSError), create_connection(("127.0.0.1", self.port)):
            return True
        return False

    def stop(self):
        self.process.kill()
        self.process.wait()

    def upload(self, folder):
        """Copies a folder into a new bucket, and returns its URL."""
        file_system = fsspec.filesystem("s3")
        bucket = uuid.uuid4().hex
        file_system.mkdir(bucket)
        file_system.pipe({f"{bucket}/my cache/{name}": content for name, content in contents(folder).items()})
        return f"s3://{bucket}/my cache"


@pytest.fixture(scope="module")
def s3():
    server = S3Server()
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server
    server.stop()


def test_a_translator_trains_from_s3_with_no_corpus(cached, finished, s3):
    url = s3.upload(cached.cache)
    shutil.rmtree(cached.data)
    shutil.rmtree(cached.cache)
    assert "Going by the cache's manifest" in cached("run", f"cache.dir={url}", FEW_STEPS).ok().err
    assert column(cached.output, "loss") == column(finished.output, "loss")[:6]
    assert not list(cached.root.parent.rglob("*.tar"))
    scores = json.loads((cached.output / "results.json").read_text())["scores"]
    assert dkd("evaluate", cached.output, "--json").json["scores"] == scores
    cached("cache", f"cache.dir={url}").refused("only read")


def test_a_vqa_student_trains_from_s3_staged_or_not(tmp_path, s3):
    project = new_project("vqa", tmp_path)
    fine_tuning = ["teacher.fine_tune=true", "teacher.train.steps=2", FEW_STEPS]
    project("run", *fine_tuning).ok()
    url = s3.upload(project.cache)
    assert dkd("inspect", url, "--verify", "--json").json["parts"].keys() >= {"regions", "text.de"}
    shutil.rmtree(project.data)
    for name, overrides in {"streamed": [], "staged": ["cache.stage=local"]}.items():
        project("run", *fine_tuning, f"cache.dir={url}", f"output={name}", *overrides).ok()
        assert column(tmp_path / name, "loss") == column(project.output, "loss")
    (staged,) = tmp_path.glob("local/*")
    (project.cache / "regions/manifest.json").unlink()  # That is always read from the cache itself.
    assert contents(staged / "regions") == contents(project.cache / "regions")


HARMS = {
    "missing": lambda path: path.unlink(),
    "cut short": lambda path: os.truncate(path, 5000),
    "damaged": lambda path: flip_byte(path, 100_000),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_shard_on_s3_is_named(cached, s3, harm):
    HARMS[harm](cached.teacher_column / "train-000002.tar")
    url = s3.upload(cached.cache)
    for overrides in ([], ["cache.stage=local"]):
        cached("train", f"cache.dir={url}", *overrides).refused(
            f"{url}/source_embeddings/train-000002.tar is {harm}", "upload"
        )
    dkd("inspect", url, "--verify").refused("train-000002.tar")


def test_an_absent_or_stale_cache_and_an_unknown_protocol(cached, s3):
    url = s3.upload(cached.cache)
    cached("train", f"cache.dir={url}s").refused("no finished cache at")
    cached("train", f"cache.dir={url}", "data.max_tokens=40").refused(url, "stale")
    cached("train", "cache.dir=s33://bucket/cache").refused("s33")


STATIC_FILES_APP = """\
from aiohttp import web

def app(arguments):
    application = web.Application()
    application.router.add_static("/", ".")
    return application
"""


@contextmanager
def serving(folder, port):
    """Serves a folder over HTTP on loopback for the length of the block, and then kills the server."""
    command = [sys.executable, "-m", "aiohttp.web", "--hostname=127.0.0.1", f"--port={port}", "files:app"]
    (folder / "files.py").write_text(STATIC_FILES_APP)
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            yield
        finally:
            server.send_signal(signal.SIGKILL)


def test_reads_are_tried_again_while_the_server_is_away(cached, finished, monkeypatch):
    port = free_port()
    arguments = cached.arguments(f"cache.dir=http://127.0.0.1:{port}", "train.steps=30")
    with Job("train", arguments) as job:
        with serving(cached.cache, port):
            job.until(lambda: steps_logged(cached.output) >= 3)

        job.ranks[0].join(3)
        assert steps_logged(cached.output) < 30

        with serving(cached.cache, port):
            job.finish().ok()
    assert column(cached.output, "loss") == column(finished.output, "loss")[:30]
    monkeypatch.setattr(remote, "SECONDS_BETWEEN_TRIES", (0,))
    dkd("train", *arguments).refused("Could not read", port)


FORKED_READS = """
import gc, os, signal, sys
from dkd.cache.remote import ByteRange, Remote
def read():
    assert Remote(sys.argv[1]).read([ByteRange("files.py", 0, 4)]) == [b"from"]
read()
if not os.fork():
    read()
    gc.collect()
    os._exit(0)
assert os.wait()[1] == 0
signal.alarm(60)
read()
"""


def test_a_forked_reader_leaves_its_parents_connection_alone(tmp_path):
    """If it did not, a validation soon after the loader's start would wait for an answer that it never sees."""
    port = free_port()
    with serving(tmp_path, port):
        launch([sys.executable, "-c", FORKED_READS, f"http://127.0.0.1:{port}"]).ok()


def test_a_staged_copy_is_read_instead_of_the_cache_and_is_repaired(cached, finished, tmp_path):
    cached("train", "cache.stage=local", "train.steps=3").ok()
    (staged,) = tmp_path.glob("local/*")
    flip_byte(staged / "source_embeddings/train-000001.tar", 100_000)
    for path in cached.cache.rglob("val-*.tar"):
        path.write_bytes(bytes(path.stat().st_size))
    cached("train", "cache.stage=local", "train.steps=30").ok()
    assert column(cached.output, "loss") == column(finished.output, "loss")[:30]
    assert f"dir: {cached.cache}" in (cached.output / "recipe.yaml").read_text()
