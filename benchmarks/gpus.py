"""The one command for a machine with GPUs. It needs no network, MLflow or Ray.

python benchmarks/gpus.py --data MULTI30K [--out FOLDER] [--only CHECK]... [--json]

It checks packed attention, trains on Multi30k to a BLEU, checks precisions, resuming and compiling, and then times the
full-size students and cache jobs. It exits 1 unless every check passes.
"""

import json
import math
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal, NamedTuple

import torch
import typer
from speed import made_up
from speed.checks import OK, REPORT, Attempt, Report
from speed.gpu_checks import TASKS, Checks
from speed.setting import Setting, hardware
from speed.turns import CORES

from dkd.distributed.devices import usable_gpus
from dkd.errors import UserError

_BATCH_TOKENS, _BATCH_EXAMPLES = 32_768, 512
"""A GPU's. `--accumulation` splits them."""
_MINUTES, _SECONDS_TO_CLEAN_UP = 8, 10
_CORES_A_CHECK = 2
_MORE_TIME = 8  # For each check on a CPU, or where checks are asked for by name.


class Check(NamedTuple):
    work: Callable[..., None]
    seconds: float
    """Its limit on a GPU."""
    is_timed: bool = False
    """Then nothing else runs beside it."""
    is_usual: bool = True


CHECKS = {  # The most telling come first. On one GPU those that are not timed all run side by side.
    "lm-packing": Check(Checks.packing, 190),
    "multi30k": Check(Checks.multi30k_job, 190),
    "precisions": Check(Checks.precisions, 190),
    "resuming": Check(Checks.resuming, 190),
    **{f"{task}-compile": Check(partial(Checks.compiling, task=task), 190) for task in TASKS},
    **{f"{task}-step": Check(partial(Checks.step_speed, task=task), 150, is_timed=True) for task in TASKS},
    **{f"{task}-cache": Check(partial(Checks.cache_speed, task=task), 60, is_timed=True) for task in TASKS},
    **{
        f"{task}-{name}": Check(partial(work, task=task), 560, is_timed=True, is_usual=False)
        for name, work in {"zero": Checks.zero_speed, "compile-speed": Checks.compiled_speed}.items()
        for task in TASKS
    },
}
_WRITERS: dict[str, Callable[[Setting], None]] = {
    "lm": made_up.write_lm,
    "translation": made_up.write_translation,
    "vqa": made_up.write_vqa,
}


def _setting(folder: Path, device: str, ranks: int, *, is_tiny: bool) -> Setting:
    setting = Setting.of(folder, device, shards=4, is_tiny=is_tiny)
    if is_tiny or device == "cpu":
        return replace(setting, images=384, batch_tokens=400, batch_examples=8)
    sizes = {"pairs": max(40_000, 16_000 * ranks), "shard_pairs": 2000, "images": max(2048, 384 * ranks)}
    sizes |= {"chats": 512 * ranks, "chat_tokens": 1000}
    return replace(setting, batch_tokens=_BATCH_TOKENS, batch_examples=_BATCH_EXAMPLES, **sizes)  # type: ignore[arg-type]


def _ranks(device: str) -> int:
    try:
        return 2 if device == "cpu" else usable_gpus() or sys.exit("There is no GPU. Use --device cpu --tiny.")
    except UserError as error:
        sys.exit(str(error))


def main(
    data: Annotated[Path, typer.Option(exists=True, file_okay=False, help="Multi30k's folder, or the one above it.")],
    out: Annotated[Path, typer.Option(help=f"For {REPORT}, the logs and the traces.")] = Path("runs/gpus"),
    only: Annotated[list[str] | None, typer.Option(help=f"May be repeated: {', '.join(CHECKS)}.")] = None,
    minutes: Annotated[float | None, typer.Option(help=f"For all checks. Unset: {_MINUTES} on GPUs.")] = None,
    accumulation: Annotated[int, typer.Option(min=1, help="Micro-batches, for a GPU with little memory.")] = 1,
    device: Literal["cpu", "cuda"] = "cuda",
    tiny: Annotated[bool, typer.Option("--tiny", help="Toy models, to try the checks themselves.")] = False,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    if unknown := set(only or ()) - CHECKS.keys():
        raise typer.BadParameter(f"There is no check {min(unknown)}. Choose from: {', '.join(CHECKS)}.")
    chosen = {name: check for name, check in CHECKS.items() if (name in only if only else check.is_usual)}
    minutes = minutes or (math.inf if device == "cpu" or only else _MINUTES)
    started, ranks, multi30k = time.monotonic(), _ranks(device), data.resolve()
    multi30k = multi30k / "multi30k" if (multi30k / "multi30k").is_dir() else multi30k
    out.mkdir(parents=True, exist_ok=True)
    paths = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    os.environ.setdefault("OMP_NUM_THREADS", str(min(_CORES_A_CHECK, max(1, len(CORES) // ranks))))

    with TemporaryDirectory() as scratch, ThreadPoolExecutor(len(TASKS)) as writers:
        setting = _setting(Path(scratch, "generated"), device, ranks, is_tiny=tiny)
        about = {"hardware": hardware(device), "torch": torch.__version__, "is_tiny": tiny}
        generated = {
            task: writers.submit(made_up.apart, write, setting)
            for task, write in _WRITERS.items()
            if any(check.is_timed and name.startswith(task) for name, check in chosen.items())
        }
        checks = Checks(setting, ranks, multi30k, hardware(device), accumulation, generated)
        report = Report(out.resolve(), Path(scratch), started + 60 * minutes - _SECONDS_TO_CLEAN_UP, about)

        def make(name: str) -> None:
            work: Callable[[Attempt], None] = partial(chosen[name].work, checks)
            row = report.make(name, work, chosen[name].seconds * (_MORE_TIME if device == "cpu" or only else 1))
            print(_line(name, row), file=sys.stderr if as_json else sys.stdout, flush=True)

        # These hardly load a GPU, so they share it where there are cores enough.
        with ThreadPoolExecutor(max(1, len(CORES) // (_CORES_A_CHECK * ranks))) as side_by_side:
            list(side_by_side.map(make, [name for name, check in chosen.items() if not check.is_timed]))
        for name in (name for name, check in chosen.items() if check.is_timed):
            make(name)

    took = round((time.monotonic() - started) / 60, 1)
    print(json.dumps(about | {"minutes": took} | report.rows) if as_json else f"{took} minutes. See {out / REPORT}.")
    sys.exit(any(row["status"] != OK for row in report.rows.values()))


def _line(name: str, row: dict[str, Any]) -> str:
    return f"{name:26}{row['status']:10}" + "; ".join(f"{key} {row[key]}" for key in row if key != "status")


if __name__ == "__main__":
    typer.run(main)
