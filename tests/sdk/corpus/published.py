"""Writes data sets in the layouts that they are published in, and serves one as the Hugging Face Hub does."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from dkd.io.tables import encode_table

SAVED = Path(__file__).parent / "saved/questions"
"""A `DatasetDict` that `write_saved.py` had the `datasets` library write."""
SAVED_PAIRS = SAVED.with_name("pairs")
NAME = "owner/corpus"
CARD = """---
license: mit
configs:
- config_name: main
  data_files:
  - split: train
    path: main/learn-*
  - split: validation
    path: [main/check.jsonl]
- config_name: other
  data_files: other/*.jsonl
---
# A data set
"""


def write_files(root, contents):
    """Writes files from their names and contents: text, bytes, or a table's rows."""
    for name, content in contents.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = encode_table(path, content, list(content[0]) if content else [])
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(root).resolve()


def layouts(train, validation):
    """Returns the files and the overrides of each layout, by its name, for these rows."""
    first = train[: len(train) // 2]
    second = train[len(train) // 2 :]
    shards = {
        "train-00000-of-00002.parquet": first,
        "train-00001-of-00002.parquet": second,
        "validation-00000-of-00001.parquet": validation,
    }
    card_files = {"README.md": CARD, "main/learn-a.jsonl": first, "main/learn-b.jsonl": second}
    return {
        "one file": ({"train.jsonl": train, "dev.jsonl": validation}, []),
        "numbered": ({"train_0.csv": first, "train_1.csv": second, "valid.csv": validation}, []),
        "folders": ({"train/9.jsonl.gz": first, "train/10.jsonl": second, "val/a.jsonl": validation}, []),
        "globs": (
            {"parts/9.jsonl": first, "parts/10.jsonl": second, "parts/11.jsonl": validation},
            ["data.files.train=parts/*.jsonl", "data.files.val=parts/11.jsonl"],
        ),
        "repository": ({f"data/{name}": rows for name, rows in shards.items()}, []),
        "subset": (
            {f"main/{name}": rows for name, rows in shards.items()} | {"other/train.jsonl": validation},
            ["data.subset=main"],
        ),
        "card": (card_files | {"main/check.jsonl": validation, "other/a.jsonl": validation}, ["data.subset=main"]),
    }


class Hub(ThreadingHTTPServer):
    """Answers the three requests that a download of the data set `NAME` makes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.folders = {}
        self.requests = []
        self.downloads = []
        self.withheld = set()
        """Files that are listed, and that the server refuses to send."""

    def publish(self, folder, branch="main"):
        """Makes a folder the newest commit of a branch, and returns that commit."""
        commit = hashlib.sha1(str(folder).encode()).hexdigest()
        self.folders[commit] = Path(folder)
        self.revisions |= {branch: commit, commit: commit}
        return commit


class _HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        hub.requests.append(path)
        prefix, found, request = path.partition(f"/datasets/{NAME}")
        if not found:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})

        action, _, rest = request.strip("/").partition("/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = hub.revisions.get(revision or "main")
        if commit is None:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})

        folder = hub.folders[commit]
        if action == "tree":
            files = [file for file in folder.rglob("*") if file.is_file()]
            entries = [{"type": "file", "path": str(file.relative_to(folder)), "size": 1, "oid": "0"} for file in files]
            return self.reply(200, {}, json.dumps(entries).encode())
        if prefix == "/api":
            return self.reply(200, {}, json.dumps({"id": NAME, "sha": commit}).encode())

        if name in hub.withheld:
            return self.reply(403, {})
        content = (folder / name).read_bytes()
        if self.command == "GET":
            hub.downloads.append(name)
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}, content)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub():
    """Gives a `Hub` on the loopback interface, with huggingface_hub pointed at it and at an empty cache."""
    with Hub() as hub, pytest.MonkeyPatch.context() as patch:
        cache = str(Path("hub-cache").resolve())
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        # The library reads its environment variables once, so this process needs its constants set too.
        for name, value in {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}.items():
            patch.setenv(name, value)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "HF_HUB_CACHE", cache)
        patch.setattr(constants, "HF_HUB_OFFLINE", False)

        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
