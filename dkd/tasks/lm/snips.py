"""Downloads the SNIPS requests, and writes each with its intent and slots as one JSON object.

The data is that of Coucke et al. (2018), which its publisher has dedicated to the public domain.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dkd.api import PublicCorpus, RemoteFile, UserError, encode_lines, encode_table, write_new

_URL = "https://raw.githubusercontent.com/sonos/nlu-benchmark/master/2017-06-custom-intent-engines"
INTENTS = (
    "AddToPlaylist",
    "BookRestaurant",
    "GetWeather",
    "PlayMusic",
    "RateBook",
    "SearchCreativeWork",
    "SearchScreeningEvent",
)
VALIDATION_ROWS = 500
_EXAMPLES_PER_INTENT = 3
_INSTRUCTION = "Write the request as one JSON object: its intent, and then each slot that it fills, in its own words."


class _Request(NamedTuple):
    text: str
    intent: str
    slots: dict[str, str]

    def row(self) -> dict[str, str]:
        call = json.dumps({"intent": self.intent, **self.slots}, ensure_ascii=False)
        return {"request": self.text, "call": call}


class Snips(PublicCorpus):
    """The publisher's validation files are the test split. Its training files give all the rest, with no repeats."""

    size = "about 10 MB to download"

    def download(self, folder: Path, mirror: str | None) -> list[Path]:
        test = list(_download_requests("validate_{intent}.json", folder, mirror))
        test_texts = {request.text.casefold() for request in test}

        request_by_text: dict[str, _Request] = {}
        for request in _download_requests("train_{intent}_full.json", folder, mirror):
            if request.text.casefold() not in test_texts:
                request_by_text.setdefault(request.text.casefold(), request)
        requests = _shuffled(list(request_by_text.values()))

        examples = []
        for intent in INTENTS:
            examples += [request for request in requests if request.intent == intent][:_EXAMPLES_PER_INTENT]
        others = [request for request in requests if request not in examples]

        # The training file is written last, because it is taken to show that all the files are there.
        requests_by_name = {
            "examples": _shuffled(examples),
            "test": _shuffled(test),
            "val": others[:VALIDATION_ROWS],
            "train": others[VALIDATION_ROWS:],
        }
        files = {folder / "system.txt": encode_lines(folder / "system.txt", _system_prompt(requests))}
        for name, split_requests in requests_by_name.items():
            path = folder / f"{name}.jsonl.gz"
            files[path] = encode_table(path, [request.row() for request in split_requests], ["request", "call"])
        return write_new(files, "SNIPS as dkd writes it")


def _download_requests(file_name: str, folder: Path, mirror: str | None) -> Iterator[_Request]:
    """Yields the requests of each intent's file, whose name has `{intent}` in it."""
    for intent in INTENTS:
        name = f"{intent}/{file_name.format(intent=intent)}"
        path = RemoteFile(f"{_URL}/{name}", path=name).download(folder / "downloads", mirror)
        try:
            # One of the published files has a few bytes that are not UTF-8.
            entries = json.loads(path.read_bytes().decode(errors="ignore"))[intent]
            yield from [_read_request(entry["data"], intent) for entry in entries]
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{path} is not a file of SNIPS requests. Delete it, and run the command again.") from None


def _read_request(parts: list[dict[str, Any]], intent: str) -> _Request:
    """Joins a request's parts of text. A part with an `entity` fills that slot, unless an earlier part has."""
    slots: dict[str, str] = {}
    for part in parts:
        if "entity" in part:
            slots.setdefault(part["entity"], " ".join(part["text"].split()))
    text = "".join(part["text"] for part in parts)
    return _Request(" ".join(text.split()), intent, slots)


def _shuffled(requests: list[_Request]) -> list[_Request]:
    """Returns the requests in an order that mixes the intents, and that no version of Python changes."""
    return sorted(requests, key=lambda request: hashlib.sha256(request.text.encode(errors="replace")).digest())


def _system_prompt(requests: list[_Request]) -> list[str]:
    """Returns the lines of a prompt that gives the task, and each intent's slots."""
    lines = [_INSTRUCTION]
    for intent in INTENTS:
        slots = {slot for request in requests if request.intent == intent for slot in request.slots}
        lines.append(f"{intent}: {', '.join(sorted(slots))}")
    return lines
