"""Plans the work of a teacher that is paid for, before any of it is done: what it costs, and what would be repeated.

Each shard asks the teacher for its own inputs. An input that is in several shards is therefore asked for beforehand,
once, into a journal in which all of those shards find it.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dkd.cache.format import repeats_journal_path
from dkd.cache.keys import KEY_TYPE, key_set
from dkd.cache.streaming import ShardStream
from dkd.distributed.ranks import Ranks
from dkd.distributed.stopping import Stop
from dkd.reporting.progress import Progress
from dkd.sdk.reuse import ReusingPreprocessor
from dkd.sdk.streaming import StreamingPreprocessor


class NewInputs(NamedTuple):
    """Holds those of a shard's inputs that have no output yet, by their keys."""

    preprocessor: ReusingPreprocessor[Any, Any]
    inputs: dict[bytes, Any]


@dataclass(frozen=True)
class PaidWork:
    """One rank's part of the plan. Every rank calls `plan`."""

    cost: Counter[str]
    """The cost for all the ranks, by unit."""
    repeats: list[NewInputs]
    """The inputs that several shards have, and that this rank asks for."""

    @classmethod
    def plan(cls, read_new_inputs: Callable[[], Iterator[NewInputs]], ranks: Ranks) -> Self:
        """`read_new_inputs` goes through this rank's shards."""
        with ranks.together(), Progress.expected():
            streamed = (shard for shard in read_new_inputs() if isinstance(shard.preprocessor, StreamingPreprocessor))
            rank_keys = b"".join(b"".join(shard.inputs) for shard in streamed)
        keys_by_rank = [np.frombuffer(keys, KEY_TYPE) for keys in ranks.gather(rank_keys)]
        keys, shard_counts = np.unique(np.concatenate(keys_by_rank), return_counts=True)
        repeated_keys = keys[shard_counts > 1]

        # A repeated input belongs to the first shard that has it, on the lowest rank that has it.
        keys_of_lower_ranks = np.concatenate([np.empty(0, KEY_TYPE), *keys_by_rank[: ranks.index]])
        is_repeated = key_set(repeated_keys)
        is_taken = key_set(np.intersect1d(repeated_keys, keys_of_lower_ranks))

        cost: Counter[str] = Counter()
        repeats = []
        with ranks.together(), Progress.expected():
            for preprocessor, inputs in read_new_inputs():
                own_inputs = {key: value for key, value in inputs.items() if key not in is_taken}
                for teacher_input in own_inputs.values():
                    cost.update(preprocessor.cost(teacher_input))

                own_repeats = {key: value for key, value in own_inputs.items() if key in is_repeated}
                is_taken.update(own_repeats)
                if own_repeats:
                    repeats.append(NewInputs(preprocessor, own_repeats))
        return cls(sum(ranks.gather(cost), Counter[str]()), repeats)

    def compute_repeats(self, folder: Path, rank_index: int, stop: Stop) -> int:
        """Has the teacher answer the `repeats`, unless the job is asked to stop. Returns how many it has answered."""
        answered_count = 0
        for preprocessor, inputs in self.repeats:
            assert isinstance(preprocessor, StreamingPreprocessor)
            stream = ShardStream(preprocessor, inputs, repeats_journal_path(folder, rank_index))
            is_finished = stream.compute_rest(Counter(), stop, lambda share: Progress.moved())
            answered_count += len(stream.outputs)
            if not is_finished:
                break
        return answered_count
