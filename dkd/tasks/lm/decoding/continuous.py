"""Writes replies in a batch that stays full: a waiting request joins it as soon as a reply's end has made room."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from dkd.tasks.lm.decoding.attention import Chunk
from dkd.tasks.lm.decoding.cached_decoder import MAX_CHUNK_TOKENS, CachedDecoder
from dkd.tasks.lm.decoding.drafts import Drafts, FinishedReply

_HEADROOM_TOKENS = 16
"""A request joins the batch only if every reply in it can still grow by so many tokens."""
_EXPECTED_REPLY_TOKENS = 64
"""Each must also have room to reach this length. Replies that join together would otherwise soon evict each other."""


@dataclass
class _Row:
    """Stands for a request that is in the batch."""

    index: int
    slots: list[int] = field(default_factory=list)
    """The slot of each token after the prefix that the decoder has read."""


@dataclass
class ContinuousBatch:
    """Finishes drafts that start with the decoder's prefix.

    The batch holds the keys and values of at most `batch_tokens` tokens beside the prefix, or those of one sequence.
    Most replies end long before their limit, so no room is set aside for that. If the room runs out, the newest row
    waits again, and later reads its prompt and its draft anew.
    """

    decoder: CachedDecoder
    logits_of: Callable[[torch.Tensor], Iterator[torch.Tensor]]
    """This yields the logits of some hidden states, in blocks of rows."""
    drafts: Drafts
    batch_tokens: int

    def __post_init__(self) -> None:
        self.prefix_length = len(self.decoder.prefix.token_ids)
        self.waiting: deque[int] = deque()
        self.rows: list[_Row] = []
        self.free_slots: list[int] = []
        self.slot_count = 0

    def write(self, indices: Sequence[int]) -> Iterator[FinishedReply]:
        """Finishes the drafts that have these indices, and reports each at once."""
        # Long prompts tend to get long replies, which should not be the last ones left.
        self.waiting.extend(sorted(indices, key=self._length, reverse=True))
        while self.waiting or self.rows:
            self._evict()
            self._admit()
            self._step()

            finished = [row for row in self.rows if self.drafts.is_finished(row.index)]
            for row in finished:
                self._remove(row)
                yield self._report(row)

    def _evict(self) -> None:
        """Sends the newest rows back to wait, until the others have room for their next token."""
        tokens = sum(self._length(row.index) for row in self.rows)
        while tokens > self.batch_tokens and len(self.rows) > 1:
            row = self.rows[-1]
            tokens -= self._length(row.index)
            self._remove(row)
            self.waiting.appendleft(row.index)

    def _admit(self) -> None:
        tokens = sum(self._length_with_headroom(row.index) for row in self.rows)
        while self.waiting:
            tokens += self._length_with_headroom(self.waiting[0])
            if self.rows and tokens > self.batch_tokens:
                break
            self.rows.append(_Row(self.waiting.popleft()))

    def _step(self) -> None:
        """Reads the next tokens of every row in one pass, and extends the drafts that have been read to their end."""
        self.decoder.read([self._next_chunk(row) for row in self.rows])

        rows = [row for row in self.rows if len(row.slots) == self._length(row.index)]
        if not rows:
            return
        indices = [row.index for row in rows]
        last_states = self.decoder.hidden_states([row.slots[-1] for row in rows])
        start = 0
        for logits in self.logits_of(last_states):
            self.drafts.extend(indices[start : start + len(logits)], logits)
            start += len(logits)

    def _next_chunk(self, row: _Row) -> Chunk:
        """Returns the row's next unread tokens, and gives them slots."""
        start = self.prefix_length + len(row.slots)
        token_ids = self.drafts.sequences[row.index][start : start + MAX_CHUNK_TOKENS]
        for _ in token_ids:
            if not self.free_slots:
                self.free_slots.append(self.slot_count)
                self.slot_count += 1
            row.slots.append(self.free_slots.pop())
        return Chunk(token_ids, row.slots)

    def _report(self, row: _Row) -> FinishedReply:
        if not self.drafts.keeps_states:
            return self.drafts.report(row.index)
        # The reply's last token was never read, so these are the slots of the token before each of its tokens.
        slots = row.slots[-self.drafts.reply_length(row.index) :]
        return self.drafts.report(row.index, self.decoder.hidden_states(slots))

    def _remove(self, row: _Row) -> None:
        self.rows.remove(row)
        self.free_slots += row.slots

    def _length(self, index: int) -> int:
        """Returns how many tokens a draft has after the prefix, with its prompt's."""
        return len(self.drafts.sequences[index]) - self.prefix_length

    def _length_with_headroom(self, index: int) -> int:
        headroom = max(_HEADROOM_TOKENS, _EXPECTED_REPLY_TOKENS - self.drafts.reply_length(index))
        return min(self._length(index) + headroom, self.drafts.final_length(index) - self.prefix_length)
