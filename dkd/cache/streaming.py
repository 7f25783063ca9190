"""Gets one shard's new outputs from a `StreamingPreprocessor`, and writes each to the shard's journal as it arrives."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dkd.cache import journal
from dkd.distributed.stopping import Stop
from dkd.sdk.streaming import StreamingPreprocessor


@dataclass
class ShardStream:
    """Collects the `outputs` for those of a shard's inputs that no finished shard has. Call `recover` first."""

    preprocessor: StreamingPreprocessor[Any, Any]
    inputs: dict[bytes, Any]
    """The inputs, by their keys."""
    path: Path
    """The shard's journal."""
    outputs: dict[bytes, Any] = field(default_factory=dict)

    def recover(self, journals: journal.JournalIndex) -> None:
        """Takes the outputs that the shard's journal has, and copies into it those that other journals have."""
        for key, line in journal.read_lines(self.path):
            if key in self.inputs:
                self._take(key, line)

        with journal.appending_to(self.path) as writer:
            for key, line in journals.lines(self._missing_keys()):
                writer.append(line)
                self._take(key, line)

    def compute_rest(self, counts: Counter[str], stop: Stop, show_share: Callable[[float], None]) -> bool:
        """Has the teacher compute the missing outputs, and returns False if a request to stop came first.

        `show_share` is called after each output, with the share of the inputs that have one.
        """
        keys = self._missing_keys()
        if not keys:
            return True

        stream = self.preprocessor.stream([self.inputs[key] for key in keys], counts)
        with journal.appending_to(self.path) as writer, closing(stream):
            for index, output in stream:
                writer.append(journal.encode_line(keys[index], self.preprocessor.to_journal(output)))
                self.outputs[keys[index]] = output
                show_share(len(self.outputs) / len(self.inputs))
                if stop.request():
                    return not self._missing_keys()

        if self._missing_keys():
            raise ValueError(f"{type(self.preprocessor).__name__}.stream ended without an output for every input.")
        return True

    def _missing_keys(self) -> list[bytes]:
        return [key for key in self.inputs if key not in self.outputs]

    def _take(self, key: bytes, line: bytes) -> None:
        self.outputs[key] = self.preprocessor.from_journal(journal.decode_line(line))
