"""Checks and times dkd on a machine with GPUs, in one command. It needs no network, MLflow or Ray.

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
from speed import synthetic
from speed.checks import OK, REPORT, Attempt, Report
from speed.gpu_checks import TASKS, Checks
from speed.setting import Setting, hardware
from speed.turns import CORES

from dkd.distributed.devices import usable_gpus
from dkd.errors import UserError

# These are one GPU's batches, which `--accumulation` splits.
_BATCH_TOKENS = 32_768
_BATCH_EXAMPLES = 512

_MINUTES = 8
_SECONDS_TO_CLEAN_UP = 10
_CORES_A_CHECK = 2
_PATIENT_TIME_FACTOR = 8
"""Each check gets this many times as long on a CPU, or where checks are asked for by name."""


class Check(NamedTuple):
    """Says how one check is run."""

    work: Callable[..., None]
    seconds: float
    """The check's time limit on a GPU."""
    is_timed: bool = False
    """If true, the check measures speed, so nothing else runs beside it."""
    is_usual: bool = True
    """If false, the check runs only when `--only` names it."""


def _long_benchmark(work: Callable[..., None], task: str) -> Check:
    return Check(partial(work, task=task), 560, is_timed=True, is_usual=False)


CHECKS = {  # The most telling come first. On one GPU those that are not timed all run side by side.
    "lm-packing": Check(Checks.packing, 190),
    "multi30k": Check(Checks.multi30k_job, 190),
    "precisions": Check(Checks.precisions, 190),
    "resuming": Check(Checks.resuming, 190),
    **{f"{task}-compile": Check(partial(Checks.compiling, task=task), 190) for task in TASKS},
    **{f"{task}-step": Check(partial(Checks.step_speed, task=task), 150, is_timed=True) for task in TASKS},
    **{f"{task}-cache": Check(partial(Checks.cache_speed, task=task), 60, is_timed=True) for task in TASKS},
    **{f"{task}-zero": _long_benchmark(Checks.zero_speed, task) for task in TASKS},
    **{f"{task}-compile-speed": _long_benchmark(Checks.compiled_speed, task) for task in TASKS},
}
_WRITERS: dict[str, Callable[[Setting], None]] = {
    "lm": synthetic.write_lm,
    "translation": synthetic.write_translation,
    "vqa": synthetic.write_vqa,
}


def _make_setting(folder: Path, device: str, ranks: int, *, is_tiny: bool) -> Setting:
    """Returns the sizes of the batches, and of corpora that are large enough to fill them on every rank."""
    setting = Setting.of(folder, device, shards=4, is_tiny=is_tiny)
    if is_tiny or device == "cpu":
        return replace(setting, images=384, batch_tokens=400, batch_examples=8)
    return replace(
        setting,
        batch_tokens=_BATCH_TOKENS,
        batch_examples=_BATCH_EXAMPLES,
        pairs=max(40_000, 16_000 * ranks),
        shard_pairs=2000,
        images=max(2048, 384 * ranks),
        chats=512 * ranks,
        chat_tokens=1000,
    )


def _count_ranks(device: str) -> int:
    """Returns one rank for each GPU, or two on a CPU. It exits if GPUs are wanted and none works."""
    if device == "cpu":
        return 2
    try:
        gpu_count = usable_gpus()
    except UserError as error:
        sys.exit(str(error))
    if gpu_count == 0:
        sys.exit("There is no GPU. Use --device cpu --tiny.")
    return gpu_count


def _choose_checks(names: list[str] | None) -> dict[str, Check]:
    """Returns the checks with these names, or the usual ones, in the order of `CHECKS`."""
    if not names:
        return {name: check for name, check in CHECKS.items() if check.is_usual}
    unknown_names = set(names) - CHECKS.keys()
    if unknown_names:
        raise typer.BadParameter(f"There is no check {min(unknown_names)}. Choose from: {', '.join(CHECKS)}.")
    return {name: check for name, check in CHECKS.items() if name in names}


def _prepare_environment(ranks: int) -> None:
    """Lets the programs that the checks start import `speed`, and keeps them offline and within their cores."""
    python_path = [str(Path(__file__).resolve().parent)]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    os.environ["PYTHONPATH"] = os.pathsep.join(python_path)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("OMP_NUM_THREADS", str(min(_CORES_A_CHECK, max(1, len(CORES) // ranks))))


def main(
    data: Annotated[Path, typer.Option(exists=True, file_okay=False, help="Multi30k's folder, or the one above it.")],
    out: Annotated[Path, typer.Option(help=f"The folder for {REPORT}, logs and traces.")] = Path("runs/gpus"),
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run only this check. Repeat it for several: {', '.join(CHECKS)}.")
    ] = None,
    minutes: Annotated[float | None, typer.Option(help=f"The limit for all checks: {_MINUTES} on GPUs.")] = None,
    accumulation: Annotated[int, typer.Option(min=1, help="Micro-batches, for a GPU with little memory.")] = 1,
    device: Literal["cpu", "cuda"] = "cuda",
    tiny: Annotated[bool, typer.Option("--tiny", help="Use toy models, to try the checks themselves.")] = False,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    selected_checks = _choose_checks(only)
    timed_names = [name for name, check in selected_checks.items() if check.is_timed]
    untimed_names = [name for name, check in selected_checks.items() if not check.is_timed]
    is_patient = device == "cpu" or bool(only)
    time_factor = _PATIENT_TIME_FACTOR if is_patient else 1
    if not minutes:
        minutes = math.inf if is_patient else _MINUTES

    start_time = time.monotonic()
    ranks = _count_ranks(device)
    multi30k = data.resolve()
    if (multi30k / "multi30k").is_dir():
        multi30k /= "multi30k"
    out.mkdir(parents=True, exist_ok=True)
    _prepare_environment(ranks)

    with TemporaryDirectory() as scratch, ThreadPoolExecutor(len(TASKS)) as writers:
        setting = _make_setting(Path(scratch, "generated"), device, ranks, is_tiny=tiny)
        about = {"hardware": hardware(device), "torch": torch.__version__, "is_tiny": tiny}
        generated = {}
        for task, write in _WRITERS.items():
            if any(name.startswith(task) for name in timed_names):
                generated[task] = writers.submit(synthetic.write_in_subprocess, write, setting)

        checks = Checks(setting, ranks, multi30k, hardware(device), accumulation, generated)
        deadline = start_time + 60 * minutes - _SECONDS_TO_CLEAN_UP
        report = Report(out.resolve(), Path(scratch), deadline, about)

        def run_check(name: str) -> None:
            check = selected_checks[name]
            work: Callable[[Attempt], None] = partial(check.work, checks)
            row = report.make(name, work, check.seconds * time_factor)
            print(_format_row(name, row), file=sys.stderr if as_json else sys.stdout, flush=True)

        # The untimed checks hardly load a GPU, so they share it where there are cores enough.
        with ThreadPoolExecutor(max(1, len(CORES) // (_CORES_A_CHECK * ranks))) as side_by_side:
            list(side_by_side.map(run_check, untimed_names))
        for name in timed_names:
            run_check(name)

    minutes_taken = round((time.monotonic() - start_time) / 60, 1)
    if as_json:
        print(json.dumps(about | {"minutes": minutes_taken} | report.rows))
    else:
        print(f"{minutes_taken} minutes. See {out / REPORT}.")
    have_all_passed = all(row["status"] == OK for row in report.rows.values())
    sys.exit(0 if have_all_passed else 1)


def _format_row(name: str, row: dict[str, Any]) -> str:
    details = "; ".join(f"{key} {value}" for key, value in row.items() if key != "status")
    return f"{name:26}{row['status']:10}{details}"


if __name__ == "__main__":
    typer.run(main)
