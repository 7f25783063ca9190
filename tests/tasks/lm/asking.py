"""Notes what a language teacher is given. As a script, it runs dkd and writes each rank's notes to asked-RANK.json."""

import json
import os
import sys
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from unittest import mock

from dkd.cli.app import app
from dkd.tasks.lm import loading
from dkd.tasks.lm.generation import ReplyWriter
from dkd.tasks.lm.network import CausalModel
from dkd.tasks.lm.target_format import TargetEncoder


@dataclass
class Asked:
    prompts: list = field(default_factory=list)
    """The token ids of each prompt that the teacher replied to."""
    sequences: list = field(default_factory=list)
    """The token ids of each sequence that it gave its distributions for, as it wrote it or as it read it."""
    passes: list = field(default_factory=list)
    """The token ids of each sequence that it read in a pass of its own."""
    loads: int = 0


@contextmanager
def watching_the_teacher():
    """Yields an `Asked`, which fills as the real teacher runs."""
    asked = Asked()
    stream = ReplyWriter.stream
    logits = CausalModel.logits
    start_targets = TargetEncoder.__init__
    load = loading.load_causal_model

    def noting_stream(writer, requests, *arguments, **options):
        asked.prompts += [request.prompt_ids for request in requests if request.limit > 0]
        return stream(writer, requests, *arguments, **options)

    def noting_logits(model, records, *arguments):
        asked.passes += [record["ids"] for record in records]
        return logits(model, records, *arguments)

    def noting_targets(encoder, *arguments, **options):
        start_targets(encoder, *arguments, **options)
        asked.sequences.append(encoder.ids)

    def noting_load(*arguments, **options):
        asked.loads += 1
        return load(*arguments, **options)

    with (
        mock.patch.object(ReplyWriter, "stream", noting_stream),
        mock.patch.object(CausalModel, "logits", noting_logits),
        mock.patch.object(TargetEncoder, "__init__", noting_targets),
        mock.patch.object(loading, "load_causal_model", noting_load),
    ):
        yield asked


if __name__ == "__main__":
    with watching_the_teacher() as asked:
        app(sys.argv[1:], standalone_mode=False)
    Path(f"asked-{os.environ['RANK']}.json").write_text(json.dumps(asdict(asked)))
