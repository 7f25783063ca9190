"""A server on loopback that stands in for the corpora's publishers."""

import hashlib
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dkd.io.download import RemoteFile


class Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # A client may hang up, and the traceback would land in dkd's stderr.
            super().handle()

    def do_HEAD(self):
        name = self.path.removeprefix("/")
        start, _, end = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        self.server.requests.append((name, int(start)))
        if name not in self.server.files:
            self.send_error(404)
            return b""
        body = self.server.files[name][int(start) : int(end) + 1 if end else None]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.server.sent += self.wfile.write(self.do_HEAD()[: self.server.cut_after])

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cut_after, server.sent = {}, [], None, 0
        server.url = f"http://127.0.0.1:{server.server_port}"

        def serve(remote, content):
            server.files[remote.name] = content
            return RemoteFile(
                f"{server.url}/{remote.name}", f"sha256:{hashlib.sha256(content).hexdigest()}", remote.path
            )

        server.serve = serve
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
