"""Chooses the examples of a large split that get replies for the final scores."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from dkd.api import Assets, Record, load_tokenizer, log
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import Prediction
from dkd.tasks.lm.summary import Summary
from dkd.tasks.lm.tokens import Encoder
from dkd.tasks.lm.turns import last_turn

_SMALLEST_DEFAULT_SIZE = 256
_LARGEST_DEFAULT_SIZE = 2000
_TRAINING_EXAMPLES_PER_REPLY = 4
_MOST_EXAMPLES_TO_COUNT = _TRAINING_EXAMPLES_PER_REPLY * _LARGEST_DEFAULT_SIZE
_REPLY_KEYS = ("prompt", "reply", "ended", "reference", "grade")


@dataclass(frozen=True)
class ReplySampler:
    """Takes the examples whose prompts have the lowest digests.

    So a sample does not depend on the tokenizer, an edit moves few examples in or out, and a larger sample holds every
    smaller one.
    """

    recipe: LmRecipe
    data: LmData
    tokenizer_column: str
    """The name of the column whose assets hold the tokenizer."""

    def size(self, training_examples: int | None) -> int | None:
        """Returns `score.max_replies`. Its default takes few values, so that it seldom changes as a corpus grows."""
        max_replies = self.recipe.score.max_replies
        if max_replies:
            return None if max_replies == "all" else max_replies

        if training_examples is None:
            training_examples = self._count_training_rows()
        size = _SMALLEST_DEFAULT_SIZE
        while size * _TRAINING_EXAMPLES_PER_REPLY < training_examples:
            size *= 2
        return min(size, _LARGEST_DEFAULT_SIZE)

    def _count_training_rows(self) -> int:
        """Counts as far as the size depends on it. A corpus that is not on this machine is taken to be large."""
        split = self.data.splits.train
        if not self.data.has_files(split):
            return _MOST_EXAMPLES_TO_COUNT
        return sum(1 for _ in islice(self.data.read(split), _MOST_EXAMPLES_TO_COUNT))

    def choose(self, records: Iterable[Record], size: int, assets: Assets | None) -> list[int] | None:
        """Returns the sample's positions, or None for plain text, which has no replies to bound."""
        chosen = heapq.nsmallest(size, enumerate(records), key=lambda pair: pair[1]["key"])
        if not self._has_prompt([record for _, record in chosen], assets):
            return None
        return sorted(position for position, _ in chosen)

    def _has_prompt(self, records: Sequence[Record], assets: Assets | None) -> bool:
        """Returns whether any of these rows of the corpus, or sequences of the cache, has a prompt to reply to."""
        if assets is None:
            return any("messages" in record for record in records)
        folder = assets[self.tokenizer_column]
        encoder = Encoder(load_tokenizer(folder), self.recipe.data, Summary.of(folder).stop_token_ids)
        return any(last_turn(record, encoder, self.recipe) for record in records)

    def pair(self, predictions_by_model: Sequence[list[Prediction]], split: str) -> list[list[Prediction]]:
        """Keeps the replies of the smallest sample. A model with no replies at all, as dkd 0.2's have, sets none."""
        samples = [_replied_positions(predictions) for predictions in predictions_by_model]
        smallest = min(filter(None, samples), key=len, default=set())
        lengths = {len(predictions) for predictions in predictions_by_model}
        # Anything else comes from different data, which the comparison must still be able to refuse.
        if not smallest or len(lengths) > 1 or not all(smallest <= sample for sample in samples if sample):
            return list(predictions_by_model)

        (length,) = lengths
        if len(smallest) < length:
            log.info(f"{split}: the replies are compared on the {len(smallest):,} examples for which all have one.")
        return [_with_replies_at(smallest, predictions) for predictions in predictions_by_model]


def _replied_positions(predictions: Sequence[Prediction]) -> set[int]:
    return {position for position, prediction in enumerate(predictions) if "reply" in prediction}


def _with_replies_at(positions: set[int], predictions: Sequence[Prediction]) -> list[Prediction]:
    """Returns the predictions, without the replies of those at any other position."""
    kept = []
    for position, prediction in enumerate(predictions):
        dropped_keys = () if position in positions else _REPLY_KEYS
        kept.append({key: value for key, value in prediction.items() if key not in dropped_keys})
    return kept
