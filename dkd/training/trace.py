"""Records a profiler's trace of one step."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from torch.profiler import profile

from dkd.distributed.ranks import Ranks
from dkd.io.storage import atomic_write
from dkd.reporting.progress import log


@contextmanager
def record_trace(path: Path, ranks: Ranks) -> Iterator[None]:
    """Profiles the block on the main rank's host and device, and writes a Chrome trace. Every rank must enter it."""
    profiler = profile(record_shapes=True)
    with profiler if ranks.is_main else nullcontext():
        yield

    with ranks.together():
        if ranks.is_main:
            with atomic_write(path) as scratch:
                profiler.export_chrome_trace(str(scratch))
            log.info(f"Wrote the trace {path}. Perfetto and chrome://tracing open it.")
