"""A profiler's trace of one step."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch.profiler import profile

from dkd.distributed.ranks import Ranks
from dkd.io.storage import atomic
from dkd.reporting.progress import log


@contextmanager
def traced(path: Path, ranks: Ranks) -> Iterator[None]:
    """Collective. The main rank traces the block, on its host and its device, in Chrome's format."""
    profiler = profile(record_shapes=True)
    if ranks.is_main:
        with profiler:
            yield
    else:
        yield
    with ranks.together():
        if ranks.is_main:
            with atomic(path) as scratch:
                profiler.export_chrome_trace(str(scratch))
            log.info(f"Wrote the trace {path}. Perfetto and chrome://tracing open it.")
