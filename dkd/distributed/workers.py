"""Spreads work on a list over a job's ranks, in pieces that are kept, so that it resumes where it stopped."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from dkd.distributed import stopping
from dkd.distributed.ranks import Ranks
from dkd.io import digests
from dkd.io.locks import locked
from dkd.io.storage import Document, atomic
from dkd.reporting.progress import Progress

Worker = Callable[[Sequence[Any], Counter[str]], list[Any]]
"""Gives a result for each item, and counts what is unusual. Items and results fit in JSON."""


@dataclass(frozen=True)
class Work:
    title: str
    unit: str
    shaped_by: object
    """All that decides a result, besides the items."""
    at_a_time: int
    start: Callable[[torch.device], Worker]
    """Called only on a rank that has a piece to do."""


class _Piece(Document):
    results: list[Any]
    counts: dict[str, int]


@dataclass(frozen=True)
class Workers:
    """Every rank makes the same calls."""

    ranks: Ranks

    def map(self, work: Work, items: Sequence[Any], folder: Path, counts: Counter[str]) -> list[Any]:
        """A piece is named after all that went into it, so one that is in `folder` is never stale."""
        pieces = [items[start : start + work.at_a_time] for start in range(0, len(items), work.at_a_time)]
        paths = [folder / work.title / f"{digests.of_values([work.shaped_by, *piece])[:32]}.json" for piece in pieces]
        with self._holding(folder / work.title):
            missing = self.ranks.on_main(lambda: [number for number, path in enumerate(paths) if not path.exists()])
            self._do(work, [(paths[number], pieces[number]) for number in missing], len(items), folder)
        results = []
        for path in paths:
            self.ranks.wait_for(path)
            piece = _Piece.read(path)
            results += piece.results
            counts.update(piece.counts)
        return results

    def once(self, path: Path, write: Callable[[Path], object]) -> None:
        """Have one rank of one job write a file or folder, whole."""

        def work() -> None:
            with locked(path.parent, wait=True):
                if not path.exists():
                    with atomic(path) as scratch:
                        write(scratch)

        self.ranks.on_main(work)
        self.ranks.wait_for(path)

    @contextmanager
    def _holding(self, folder: Path) -> Iterator[None]:
        with ExitStack() as held:
            with self.ranks.together():
                if self.ranks.is_main:
                    held.enter_context(locked(folder, wait=True))
            yield

    def _do(self, work: Work, missing: list[tuple[Path, Sequence[Any]]], total: int, folder: Path) -> None:
        ranks, worker = self.ranks, cache(work.start)
        with (
            stopping.deferred(ranks, lambda: f"The finished pieces in {folder} are kept.") as stop,
            Progress(work.title, work.unit, total, total - sum(len(items) for _, items in missing)) as progress,
        ):
            for start in range(0, len(missing), ranks.count):
                if stop.is_due():
                    break
                round_ = missing[start : start + ranks.count]
                with ranks.together():
                    for path, items in round_[ranks.index : ranks.index + 1]:
                        counts: Counter[str] = Counter()
                        _Piece(results=worker(ranks.device)(items, counts), counts=counts).write(path)
                progress.advance(sum(len(items) for _, items in round_))
