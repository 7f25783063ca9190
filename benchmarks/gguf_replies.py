"""Counts the requests on which a GGUF file in `llama-server` gives its export's greedy reply.

python benchmarks/gguf_replies.py RUN REQUESTS [--column NAME] [--limit N] [--quantize TYPE]...

The export answers as in `dkd generate`. The server gets each chat as a client sends it, so the file's template, its
tokenizer and its end tokens are measured together with its weights. `llama-server` must be on the PATH.
"""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import torch
import typer

from dkd.sdk.models.exports import Export
from dkd.tasks.lm.llama_cpp.export import export_gguf
from dkd.tasks.lm.llama_cpp.server import LlamaServer, MalformedReply
from dkd.tasks.lm.overlap import prompt_of
from dkd.tasks.lm.prompts import open_prompts
from dkd.tasks.lm.records import RowRecord
from dkd.tasks.lm.responder import Responder

SLOTS = 8
DIFFERENCES_SHOWN = 3


def served_replies(file: Path, records: list[RowRecord], max_new_tokens: int, context_length: int) -> list[str]:
    """Returns the server's reply to each record. All that shapes a reply is at the server's and the file's defaults."""
    options = ["--parallel", SLOTS, "--ctx-size", SLOTS * context_length, "--threads", torch.get_num_threads()]
    # Without this, the server would move a `<think>` block out of the reply.
    options += ["--reasoning-format", "none"]

    with LlamaServer(file, options) as server, ThreadPoolExecutor(SLOTS) as pool:

        def reply(record: RowRecord) -> str:
            try:
                answer = server.post("/v1/chat/completions", messages=prompt_of(record), max_tokens=max_new_tokens)
            except MalformedReply as error:
                return str(error)
            return answer["choices"][0]["message"]["content"].strip()

        return list(pool.map(reply, records))


def main(
    run: Annotated[Path, typer.Argument(help="A language model's run, or its export.")],
    requests: Annotated[Path, typer.Argument(help="A file of prompts, as `dkd generate` takes it.")],
    column: Annotated[str | None, typer.Option(help="A table's column of prompts.")] = None,
    limit: Annotated[int | None, typer.Option(help="Use only the first prompts.")] = None,
    quantize: Annotated[list[str] | None, typer.Option(help="A type to measure. Default: f16 and q8_0.")] = None,
    max_new_tokens: int = 128,
) -> None:
    export = Export.find(run)
    with open_prompts(requests, column, system=None) as prompts:
        records = list(islice(filter(None, chain.from_iterable(prompts.chunks)), limit))

    responder = Responder.load(str(export), as_chat=None, max_new_tokens=max_new_tokens)
    expected_replies = responder.reply(records, Counter())
    context_length = max(len(responder.encoder.prompt(record)) for record in records) + max_new_tokens + 1

    for quantization in quantize or ["f16", "q8_0"]:
        with TemporaryDirectory() as scratch:
            file = export_gguf(export, Path(scratch, "student.gguf"), quantization)
            megabytes = round(file.stat().st_size / 1e6)
            replies = served_replies(file, records, max_new_tokens, context_length)

        differences = [pair for pair in zip(expected_replies, replies, strict=True) if pair[0] != pair[1]]
        same_count = len(records) - len(differences)
        row = {"type": quantization, "MB": megabytes, "requests": len(records), "same": same_count}
        row |= {"percent": round(100 * same_count / len(records), 1), "differences": differences[:DIFFERENCES_SHOWN]}
        print(json.dumps(row, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    typer.run(main)
