"""Records what the translation task's teachers are given, where their weights run.

As a script, it runs a command of dkd's on each rank: recording.py FOLDER ARGUMENT...
"""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from dkd.tasks.translation.teachers.encoders import Encoder
from dkd.tasks.translation.teachers.forced_translator import ForcedTranslator
from dkd.translate.search import Ct2Search, TransformersSearch


@contextmanager
def recording():
    """Yields the token ids of every input, by teacher. "checked" has those that a conversion was checked on."""
    given = {"encoded": [], "translated": [], "checked": [], "forced": []}

    def spy(owner, name, record):
        original = getattr(owner, name)

        def method(self, *arguments, **options):
            record(*arguments, **options)
            return original(self, *arguments, **options)

        return mock.patch.object(owner, name, method)

    def encoded(input_ids, attention_mask):
        given["encoded"] += [tuple(ids[mask].tolist()) for ids, mask in zip(input_ids, attention_mask, strict=True)]

    def searched(sources, max_length=None):
        given["checked" if max_length else "translated"] += map(tuple, sources)

    def forced(sentences):
        given["forced"] += [(*sentence.source_ids, *sentence.target_ids) for sentence in sentences]

    with (
        spy(Encoder, "forward", encoded),
        spy(Ct2Search, "__call__", searched),
        spy(TransformersSearch, "__call__", searched),
        spy(ForcedTranslator, "_logits", forced),
    ):
        yield given


if __name__ == "__main__":
    from dkd.cli.app import main

    with recording() as given:
        try:
            main(sys.argv[2:])
        finally:
            Path(sys.argv[1], f"given-{os.environ['RANK']}.json").write_text(json.dumps(given))
