"""Measures the time and memory of the cache job and of training, on as many pairs as Multi30k has and ten times that.

python benchmarks/growth.py
"""

import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from speed import ours, synthetic
from speed.peak_memory import run_cache_job
from speed.setting import MULTI30K_PAIRS, SMALL, Setting
from speed.turns import take_turns


def measure(pairs: int) -> dict[str, float]:
    """Returns the figures for a generated corpus. Its teacher is so shallow that what is timed is dkd's own work."""
    with TemporaryDirectory() as scratch:
        setting = replace(Setting.of(Path(scratch), "cpu", shards=1, is_tiny=False), pairs=pairs)
        synthetic.write_in_subprocess(synthetic.write_translation, setting)
        job = ours.translation(setting, "cache.store=matrices", shape=SMALL)

        start_time = time.perf_counter()
        cache_megabytes = run_cache_job(job.command("cache"), setting.folder)
        cache_seconds = time.perf_counter() - start_time

        run = ours.Training("run", job, steps_a_line=10)
        take_turns([run.side], rounds=2)
        return {
            "cache job, seconds": cache_seconds,
            "cache job, peak MB": cache_megabytes,
            "training, seconds to step 1": run.side.seconds_to_first_piece,
            "training, µs a token": 1e6 / median(run.side.rates),
            "training, peak MB": run.rows[-1]["peak_memory_mb"],
        }


def main() -> None:
    small = measure(MULTI30K_PAIRS)
    large = measure(10 * MULTI30K_PAIRS)
    for name in small:
        print(f"{name:30}{small[name]:10,.1f}{large[name]:10,.1f}  × {large[name] / small[name]:.2f}")


if __name__ == "__main__":
    main()
