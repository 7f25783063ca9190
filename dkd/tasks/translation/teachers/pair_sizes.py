"""The sizes of the training pairs, which the pairs' column measures so that other columns can plan without reading."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from dkd.tasks.translation.data.batch import SIDES

SIZES = "sizes.json"


@dataclass
class PairSizes:
    """The content of `sizes.json` among the pairs' assets. It counts only the pairs that are kept."""

    encoder_width: int
    """The width of the text encoder's outputs, or 0 for a recipe that has no text encoder."""
    length_counts: dict[str, Counter[int]] = field(default_factory=lambda: {side: Counter() for side in SIDES})
    """How many sentences of each side have each length in tokens."""
    corpus_sizes: list[int] = field(default_factory=list)
    """The number of pairs from each corpus, in the column's order. The list is empty for a cache of format 1."""

    @classmethod
    def load(cls, assets: Path) -> Self:
        content = json.loads((assets / SIZES).read_bytes())
        length_counts = {}
        for side, counts in content["lengths"].items():
            length_counts[side] = Counter({int(length): count for length, count in counts.items()})
        return cls(content["width"], length_counts, content.get("groups", []))

    def save(self, assets: Path) -> None:
        content = {"width": self.encoder_width, "lengths": self.length_counts, "groups": self.corpus_sizes}
        (assets / SIZES).write_text(json.dumps(content))

    def pair_count(self) -> int:
        return self.length_counts["source"].total()

    def token_count(self, side: str) -> int:
        """Returns the number of tokens on one side of all the pairs, `<s>` and `</s>` included."""
        return sum(length * count for length, count in self.length_counts[side].items())
