"""A server on loopback that stands in for the corpora's publishers."""

import hashlib
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dkd.io.download import RemoteFile


class FileServer(ThreadingHTTPServer):
    """Serves files from memory, whole or by range, and records what it was asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # Each file's content, by its name.
        self.requests = []  # The name and the first byte of each request.
        self.cut_after = None  # If this is set, each response breaks off after so many bytes.
        self.sent = 0  # The bytes of content that have been sent.

    def serve(self, remote, content):
        """Serves `content` under a published file's name, and returns the `RemoteFile` that finds it here."""
        self.files[remote.name] = content
        checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
        return RemoteFile(f"{self.url}/{remote.name}", checksum, remote.path)


class Handler(BaseHTTPRequestHandler):
    """Answers the requests of a `FileServer`."""

    def handle(self):
        with suppress(ConnectionError):  # A client may hang up, and the traceback would land in dkd's stderr.
            super().handle()

    def do_HEAD(self):
        self._send_headers()

    def do_GET(self):
        body = self._send_headers()
        self.server.sent += self.wfile.write(body[: self.server.cut_after])

    def _send_headers(self):
        """Sends the status and the headers, and returns the body that they announce."""
        name = self.path.removeprefix("/")
        first_byte, _, last_byte = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        start = int(first_byte)
        stop = int(last_byte) + 1 if last_byte else None
        self.server.requests.append((name, start))
        if name not in self.server.files:
            self.send_error(404)
            return b""

        body = self.server.files[name][start:stop]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """Yields a running `FileServer` that has no files yet."""
    with FileServer() as file_server:
        threading.Thread(target=file_server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield file_server
        file_server.shutdown()
