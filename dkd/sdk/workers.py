"""The handle through which `DataSpec.generate` keeps a job's processes in step."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from dkd.distributed.ranks import Ranks
from dkd.io.locks import locked
from dkd.io.storage import atomic_write

T = TypeVar("T")


@dataclass(frozen=True)
class Workers:
    """The processes of a cache job. Each of them must make the same calls, in the same order.

    These methods are for the quick steps around costly work. The costly work itself belongs in a `Column`, which
    `build_cache` divides among the same processes and resumes after a stop.
    """

    ranks: Ranks

    def run_on_main(self, work: Callable[[], T]) -> T:
        """Runs `work` in one process, and returns its result or raises its error in all of them."""
        return self.ranks.on_main(work)

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Runs `work` in every process, and returns this process's result. If it fails in one, it fails in all."""
        with self.ranks.together():
            result = work()
        return result

    def write_once(self, path: Path, write: Callable[[Path], object]) -> None:
        """Creates a file or folder unless it exists, and returns once every process can see it.

        One process calls `write` with a scratch path, which is then renamed, so `path` appears whole or not at all.
        If two jobs try at once, the first one's result stands.
        """

        def write_unless_present() -> None:
            with locked(path.parent, wait=True):
                if not path.exists():
                    with atomic_write(path) as scratch:
                        write(scratch)

        self.ranks.on_main(write_unless_present)
        self.ranks.wait_for(path)
