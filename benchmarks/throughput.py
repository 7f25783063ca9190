"""dkd's speed against plain PyTorch, against eole, against TRL and against itself. It needs no data.

python benchmarks/throughput.py [--quick] [--json] [--device cuda] [--no-peer] [--task NAME]... [--gsm8k FILE]
"""

import json
import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import torch
import typer
from speed import lm, made_up, ours, peer
from speed.ours import Training
from speed.setting import LARGE, SMALL, Setting, Shape, hardware
from speed.turns import CORES, Side, done_lines, take_turns

from dkd.sdk.nn import precision

TARGETS = {
    "translation_vs_plain": 6.0,
    "translation_vs_peer": 1.3,
    "small_vs_peer": 2.0,
    "vqa_vs_plain": 2.2,
    "with_vs_without_teacher": 0.97,
    "matmul_share": 0.65,
    "two_ranks_vs_one": 1.7,
    "translation_cache_vs_bare": 0.9,
    "vqa_cache_vs_bare": 0.9,
    "lm_vs_trl_sft": 1.0,
    "lm_vs_trl_gkd": 2.5,
}
_SMALL_STEPS_A_LINE = 10
_SECONDS_A_SLICE = 0.25
_PRODUCTS, _COLLECTIVES = (
    ("aten::mm", "aten::addmm", "aten::addmm_"),
    ("gloo:all_reduce", "gloo:all_gather", "gloo:broadcast"),
)


@dataclass
class Benchmark:
    setting: Setting
    rounds: int
    cache_rounds: int
    has_peer: bool
    gsm8k: Path | None
    figures: dict[str, list[float]] = field(default_factory=dict)
    """Each with its value in every round."""

    def translation(self) -> None:
        setting, job = self.setting, ours.translation(self.setting)
        made_up.apart(made_up.write_translation, setting)
        self._cache("translation", ours.with_full_teacher(setting), "bare_clip", job)

        taught = self._training("translation", job)
        others = self._peer("translation", LARGE, setting.steps_a_line)
        has_two = (torch.cuda.device_count() if setting.device == "cuda" else len(CORES)) > 1
        two = [self._training("two_ranks", ours.translation(setting, ranks=2))] if has_two else []
        best = _best_matrix_rate(setting)
        self._contest(taught, others, [one.side for one in two])
        best = max(best, _best_matrix_rate(setting))
        self.figures["best_matrix_gflops"] = [best]
        self.figures["matmul_share"] = [rate / best for rate in taught.unbroken("gflops")]
        for one in two:
            self._ratio("two_ranks_vs_one", one.side, taught.side)
            self._time_in("collectives", _COLLECTIVES, one)
        self._contest(self._training("translation_again", job), {"translation_vs_plain": self._plain("translation")})
        self._with_and_without("translation", job, ours.translation(setting, "loss.nst=0"))

        steps = _SMALL_STEPS_A_LINE * setting.steps_a_line
        compiled = f"train.compile={setting.device == 'cuda'}"
        small = self._training("small", ours.translation(setting, compiled, shape=SMALL), steps)
        self._contest(small, self._peer("small", SMALL, steps))
        self.figures["small_matmul_share"] = [rate / best for rate in small.unbroken("gflops")]

    def vqa(self) -> None:
        """In two contests, since three full-size models do not fit in a small machine."""
        setting, job = self.setting, ours.vqa(self.setting)
        made_up.apart(made_up.write_vqa, setting)
        self._cache("vqa", job, "bare_lxmert", job)
        self._contest(self._training("vqa", job), {"vqa_vs_plain": self._plain("vqa")})
        self._with_and_without("vqa", job, ours.vqa(setting, "loss.cls=0", "loss.object=0", "loss.pred=0"))

    def lm(self) -> None:
        """In two contests, since each of TRL's trainers grows to about 10 GB."""
        setting = self.setting
        made_up.apart(partial(lm.write_real, gsm8k=self.gsm8k) if self.gsm8k else lm.write, setting)
        self._take_turns([caching := lm.caching(lm.job(setting))], self.cache_rounds)
        job = lm.job(setting, f"train.batch_tokens={lm.share_tokens(lm.job(setting))}")
        self._contest(self._training("lm", job), {"lm_vs_trl_sft": lm.trl("sft", setting)} if self.has_peer else {})
        if self.has_peer:
            self._contest(own := self._training("lm_again", job), {"lm_vs_trl_gkd": (live := lm.trl("gkd", setting))})
            saved = 1 / median(live.rates) - 1 / median(own.side.rates)
            self.figures["lm_epochs_to_pay_for_the_cache"] = [1 / median(caching.rates) / saved]

    def _with_and_without(self, name: str, taught: ours.Job, untaught: ours.Job) -> None:
        """The two differ by less than a CPU's speed does from one turn to the next, so their turns go in slices.

        A GPU would go on with its queued work while a side is suspended.
        """
        sides = [self._training(f"{name}_taught", taught).side, self._training(f"{name}_untaught", untaught).side]
        self._take_turns(sides, self.rounds, _SECONDS_A_SLICE if self.setting.device == "cpu" else math.inf)
        self._ratio(f"{name}_with_vs_without", *sides)

    def _cache(self, name: str, timed: ours.Job, bare: str, trained_on: ours.Job) -> None:
        sides = [ours.caching(f"{name}_cache", timed), self._plain(bare)]
        self._take_turns(sides, self.cache_rounds)
        self._ratio(f"{name}_cache_vs_bare", *sides)
        trained_on.run("cache")
        self.figures[f"{name}_bytes_an_example"] = [trained_on.bytes_an_example()]

    def _training(self, name: str, job: ours.Job, steps_a_line: int = 0) -> Training:
        return Training(name, job, steps_a_line or self.setting.steps_a_line, is_traced=self.setting.device == "cpu")

    def _peer(self, name: str, shape: Shape, steps_a_line: int) -> dict[str, Side]:
        if not self.has_peer:
            return {}
        return {f"{name}_vs_peer": peer.side(f"{name}_peer", self.setting, self.setting.shape(shape), steps_a_line)}

    def _plain(self, what: str) -> Side:
        log, here = self.setting.folder / f"{what}-plain.log", str(Path(__file__).resolve().parent)
        command = [sys.executable, "-m", "speed.plain", what, json.dumps(asdict(self.setting), default=str)]
        name = what if what.startswith("bare") else f"plain_{what}"
        return Side(name, command, log, lambda: done_lines(log), 1, self.setting.cores(1), {"PYTHONPATH": here})

    def _contest(self, own: Training, others: dict[str, Side], more: Sequence[Side] = ()) -> None:
        self._take_turns([*more, own.side, *others.values()], self.rounds)
        for name, other in others.items():
            self._ratio(name, own.side, other)
        if not own.name.endswith("again"):
            self.figures[f"{own.name}_data_wait_share"] = own.unbroken("data_wait_share")
            self.figures[f"{own.name}_peak_memory_mb"] = [own.rows[-1]["peak_memory_mb"]]
            self.figures[f"{own.name}_seconds_to_step_1"] = [own.side.seconds_to_first_piece]
            self._time_in("products", _PRODUCTS, own)

    def _time_in(self, what: str, operations: Sequence[str], run: Training) -> None:
        if run.is_traced:
            self.figures[f"{run.name}_time_in_{what}"] = [run.time_in(*operations)]

    def _take_turns(self, sides: Sequence[Side], rounds: int, seconds_a_slice: float = math.inf) -> None:
        take_turns(sides, rounds, seconds_a_slice)
        self.figures |= {f"{side.name}_a_second": side.rates for side in sides}

    def _ratio(self, name: str, one: Side, other: Side) -> None:
        self.figures[name] = [a / b for a, b in zip(one.rates, other.rates, strict=True)]


def _best_matrix_rate(setting: Setting) -> float:
    """In GFLOP/s, on the core that the sides use."""
    os.sched_setaffinity(0, setting.cores(1))
    torch.set_num_threads(1)
    rates = []
    for size in (512, 1024, 2048, *(4096, 8192) * (setting.device == "cuda")):
        left, right, out = torch.randn(3, size, size, device=setting.device, dtype=precision.DTYPES[setting.precision])
        for _ in range(15):
            started = time.perf_counter()
            torch.mm(left, right, out=out).flatten()[0].item()
            rates.append(2 * size**3 / (time.perf_counter() - started) / 1e9)
    os.sched_setaffinity(0, CORES)
    return max(rates)


def main(
    quick: Annotated[bool, typer.Option("--quick", help="A rough look: two rounds.")] = False,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    device: Literal["cpu", "cuda"] = "cpu",
    has_peer: Annotated[bool, typer.Option("--peer/--no-peer", help="eole and TRL need the network once.")] = True,
    tasks: Annotated[list[str] | None, typer.Option("--task", help="Only translation, vqa or lm.")] = None,
    gsm8k: Annotated[Path | None, typer.Option(help="Its training file. lm then has the real SmolLM2 too.")] = None,
    tiny: Annotated[bool, typer.Option("--tiny", help="Toy models, to try the benchmark itself.")] = False,
) -> None:
    started, (rounds, cache_rounds) = time.monotonic(), (2, 1) if quick else (7, 3)
    with TemporaryDirectory() as scratch:
        setting = Setting.of(Path(scratch), device, shards=cache_rounds + 2, is_tiny=tiny)
        benchmark = Benchmark(setting, rounds, cache_rounds, has_peer, gsm8k)
        tasks = tasks or ["translation", "vqa", "lm"]
        for task, install in ("translation", peer.install), ("lm", lm.install_trl):
            if has_peer and task in tasks:
                install()
        for task in tasks:
            {"translation": benchmark.translation, "vqa": benchmark.vqa, "lm": benchmark.lm}[task]()
    figures = benchmark.figures
    if ratios := [values for name, values in figures.items() if name.endswith("_with_vs_without")]:
        figures["with_vs_without_teacher"] = min(ratios, key=median)
    figures = {name: figures[name] for name in [*TARGETS, *figures] if name in figures}
    about = {"hardware": hardware(device), "precision": setting.precision}
    about |= {"batch": f"{setting.batch_tokens} tokens or {setting.batch_examples} examples a rank"}
    about |= {"took": f"{(time.monotonic() - started) / 60:.1f} minutes"}
    if as_json:
        spread = {name: [min(values), max(values)] for name, values in figures.items()}
        print(json.dumps({name: median(values) for name, values in figures.items()} | {"spread": spread} | about))
        return
    print(*(f"{key}: {value}" for key, value in about.items()), sep="\n")
    for name, values in figures.items():
        verdict = (
            f"  {'meets' if median(values) >= TARGETS[name] else 'MISSES'} {TARGETS[name]}" if name in TARGETS else ""
        )
        print(f"{name:34}{median(values):12,.3f}  ({min(values):,.3f} to {max(values):,.3f}){verdict}")


if __name__ == "__main__":
    typer.run(main)
