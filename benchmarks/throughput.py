"""Measures dkd's speed against plain PyTorch, against eole, against TRL and against itself. It needs no data.

The task `replies` times a teacher that generates, against dkd's release, `transformers` and `llama-server`.

python benchmarks/throughput.py [--quick] [--json] [--device cuda] [--no-peer] [--task NAME]... [--gsm8k FILE]
python benchmarks/throughput.py --task replies --requests FOLDER [--teacher MODEL] [--count N]
"""

import json
import math
import os
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import torch
import typer
from speed import lm, ours, peer, synthetic
from speed.ours import Job, Training
from speed.replies import ReplyContests
from speed.setting import LARGE, SMALL, Setting, Shape, hardware
from speed.turns import CORES, Side, pieces_in_log, take_turns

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
    "replies_vs_released": 2.5,
    "prompted_vs_best_rival": 2.0,
}
"""The least value that each of these figures should have."""

Figures = dict[str, list[float]]
"""Each figure's value in every round."""

_SMALL_STUDENT_STEP_FACTOR = 10
"""The small student takes so many times as many steps for a logged line as the large one."""
_SECONDS_A_SLICE = 0.25
_MATRIX_PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_")
_COLLECTIVES = ("gloo:all_reduce", "gloo:all_gather", "gloo:broadcast")


@dataclass
class Benchmark:
    """Runs each task's contests, and collects their figures."""

    setting: Setting
    rounds: int
    cache_rounds: int
    has_peer: bool
    gsm8k: Path | None
    figures: Figures = field(default_factory=dict)

    def translation(self) -> None:
        """Times the cache job, the paper's student, and a small student."""
        setting = self.setting
        job = ours.translation(setting)
        synthetic.write_in_subprocess(synthetic.write_translation, setting)
        self._time_cache_job("translation", ours.with_full_teacher(setting), "bare_clip", training_job=job)

        best_gflops = self._time_large_student(job)
        rivals = {"translation_vs_plain": self._plain_side("translation")}
        self._compare(self._training("translation_again", job), rivals)
        self._compare_with_no_teacher("translation", job, ours.translation(setting, "loss.nst=0"))

        steps_a_line = _SMALL_STUDENT_STEP_FACTOR * setting.steps_a_line
        small_job = ours.translation(setting, f"train.compile={setting.device == 'cuda'}", shape=SMALL)
        small = self._training("small", small_job, steps_a_line)
        self._compare(small, self._peer_sides("small", SMALL, steps_a_line))
        self._describe_run(small)
        self.figures["small_matmul_share"] = [gflops / best_gflops for gflops in small.logged_in_each_turn("gflops")]

    def _time_large_student(self, job: Job) -> float:
        """Times one rank against eole and against two ranks. Returns the machine's best rate of matrix products."""
        setting = self.setting
        one_rank = self._training("translation", job)
        rivals = self._peer_sides("translation", LARGE, setting.steps_a_line)
        num_devices = torch.cuda.device_count() if setting.device == "cuda" else len(CORES)
        two_ranks = self._training("two_ranks", ours.translation(setting, ranks=2)) if num_devices > 1 else None

        gflops_before = _best_matrix_gflops(setting)
        self._compare(one_rank, rivals, bystanders=[two_ranks.side] if two_ranks else [])
        self._describe_run(one_rank)
        best_gflops = max(gflops_before, _best_matrix_gflops(setting))

        self.figures["best_matrix_gflops"] = [best_gflops]
        self.figures["matmul_share"] = [gflops / best_gflops for gflops in one_rank.logged_in_each_turn("gflops")]
        if two_ranks:
            self._add_ratio("two_ranks_vs_one", two_ranks.side, one_rank.side)
            self._add_time_in("collectives", _COLLECTIVES, two_ranks)
        return best_gflops

    def vqa(self) -> None:
        """Times the cache job and the student. That takes two contests: three full-size models need too much memory."""
        setting = self.setting
        job = ours.vqa(setting)
        synthetic.write_in_subprocess(synthetic.write_vqa, setting)
        self._time_cache_job("vqa", job, "bare_lxmert", training_job=job)

        run = self._training("vqa", job)
        self._compare(run, {"vqa_vs_plain": self._plain_side("vqa")})
        self._describe_run(run)
        self._compare_with_no_teacher("vqa", job, ours.vqa(setting, "loss.cls=0", "loss.object=0", "loss.pred=0"))

    def lm(self) -> None:
        """Times the cache job and the student. That takes two contests: each of TRL's trainers grows to about 10 GB."""
        setting = self.setting
        synthetic.write_in_subprocess(
            partial(lm.write_real, gsm8k=self.gsm8k) if self.gsm8k else lm.write_random, setting
        )
        caching = lm.caching(lm.job(setting))
        self._take_turns([caching], self.cache_rounds)

        batch_tokens = lm.share_tokens(lm.job(setting))
        job = lm.job(setting, f"train.batch_tokens={batch_tokens}")
        run = self._training("lm", job)
        self._compare(run, {"lm_vs_trl_sft": lm.trl("sft", setting)} if self.has_peer else {})
        self._describe_run(run)
        if not self.has_peer:
            return

        from_cache = self._training("lm_again", job)
        with_live_teacher = lm.trl("gkd", setting)
        self._compare(from_cache, {"lm_vs_trl_gkd": with_live_teacher})
        seconds_saved_a_token = 1 / median(with_live_teacher.rates) - 1 / median(from_cache.side.rates)
        seconds_to_cache_a_token = 1 / median(caching.rates)
        self.figures["lm_epochs_to_pay_for_the_cache"] = [seconds_to_cache_a_token / seconds_saved_a_token]

    def replies(self, contests: ReplyContests) -> None:
        """Times whole cache jobs in which the teacher generates, once each."""
        contests.prepare()
        self.figures |= contests.short_prompts()
        self.figures |= contests.long_prompt()

    def _time_cache_job(self, name: str, timed_job: Job, bare_workload: str, training_job: Job) -> None:
        """Times a cache job against its bare teacher, and then finishes the cache that training will read."""
        caching = ours.caching(f"{name}_cache", timed_job)
        bare_teacher = self._plain_side(bare_workload)
        self._take_turns([caching, bare_teacher], self.cache_rounds)
        self._add_ratio(f"{name}_cache_vs_bare", caching, bare_teacher)

        training_job.run("cache")
        self.figures[f"{name}_bytes_an_example"] = [training_job.bytes_an_example()]

    def _compare(self, run: Training, rivals: dict[str, Side], bystanders: Sequence[Side] = ()) -> None:
        """Adds the ratio of the run's rate to each rival's, under the rival's key. Bystanders only take turns."""
        self._take_turns([*bystanders, run.side, *rivals.values()], self.rounds)
        for name, rival in rivals.items():
            self._add_ratio(name, run.side, rival)

    def _compare_with_no_teacher(self, name: str, job: Job, job_with_no_teacher: Job) -> None:
        """Adds the ratio of the rates with the distillation terms and without them.

        The two differ by less than a CPU's speed does from one turn to the next, so their turns go in slices. That
        would not work on a GPU, which goes on with its queued work while a side is suspended.
        """
        with_teacher = self._training(f"{name}_taught", job).side
        without_teacher = self._training(f"{name}_untaught", job_with_no_teacher).side
        seconds_a_slice = _SECONDS_A_SLICE if self.setting.device == "cpu" else math.inf
        self._take_turns([with_teacher, without_teacher], self.rounds, seconds_a_slice)
        self._add_ratio(f"{name}_with_vs_without", with_teacher, without_teacher)

    def _training(self, name: str, job: Job, steps_a_line: int | None = None) -> Training:
        return Training(name, job, steps_a_line or self.setting.steps_a_line, is_traced=self.setting.device == "cpu")

    def _peer_sides(self, name: str, shape: Shape, steps_a_line: int) -> dict[str, Side]:
        """Returns eole's side under the name of its ratio, or nothing if the peers are left out."""
        if not self.has_peer:
            return {}
        return {f"{name}_vs_peer": peer.side(f"{name}_peer", self.setting, self.setting.shape(shape), steps_a_line)}

    def _plain_side(self, workload: str) -> Side:
        """Returns the side of one of the workloads in `speed/plain.py`."""
        log = self.setting.folder / f"{workload}-plain.log"
        return Side(
            name=workload if workload.startswith("bare") else f"plain_{workload}",
            command=[sys.executable, "-m", "speed.plain", workload, json.dumps(asdict(self.setting), default=str)],
            log=log,
            finished_pieces=lambda: pieces_in_log(log),
            cores=self.setting.cores(1),
            environment={"PYTHONPATH": str(Path(__file__).resolve().parent)},
        )

    def _take_turns(self, sides: Sequence[Side], rounds: int, seconds_a_slice: float = math.inf) -> None:
        take_turns(sides, rounds, seconds_a_slice)
        for side in sides:
            self.figures[f"{side.name}_a_second"] = side.rates

    def _describe_run(self, run: Training) -> None:
        """Adds the figures that say where a timed run's time and memory went."""
        self.figures[f"{run.name}_data_wait_share"] = run.logged_in_each_turn("data_wait_share")
        self.figures[f"{run.name}_peak_memory_mb"] = [run.rows[-1]["peak_memory_mb"]]
        self.figures[f"{run.name}_seconds_to_step_1"] = [run.side.seconds_to_first_piece]
        self._add_time_in("products", _MATRIX_PRODUCTS, run)

    def _add_time_in(self, kind: str, operations: Sequence[str], run: Training) -> None:
        if run.is_traced:
            self.figures[f"{run.name}_time_in_{kind}"] = [run.time_in(*operations)]

    def _add_ratio(self, name: str, side: Side, rival: Side) -> None:
        self.figures[name] = [rate / rival_rate for rate, rival_rate in zip(side.rates, rival.rates, strict=True)]


def _best_matrix_gflops(setting: Setting) -> float:
    """Returns the best GFLOP/s of a square matrix product, on the core that the sides use."""
    os.sched_setaffinity(0, setting.cores(1))
    torch.set_num_threads(1)
    sizes = [512, 1024, 2048]
    if setting.device == "cuda":
        sizes += [4096, 8192]

    rates = []
    for size in sizes:
        left, right, out = torch.randn(3, size, size, device=setting.device, dtype=precision.DTYPES[setting.precision])
        for _ in range(15):
            start_time = time.perf_counter()
            torch.mm(left, right, out=out).flatten()[0].item()  # Reading a value waits for a GPU.
            rates.append(2 * size**3 / (time.perf_counter() - start_time) / 1e9)
    os.sched_setaffinity(0, CORES)
    return max(rates)


def _with_targets_first(figures: Figures) -> Figures:
    """Adds `with_vs_without_teacher`, which is the worst task's ratio, and puts the figures with targets first."""
    ratios = [values for name, values in figures.items() if name.endswith("_with_vs_without")]
    if ratios:
        figures = figures | {"with_vs_without_teacher": min(ratios, key=median)}
    return {name: figures[name] for name in TARGETS if name in figures} | figures


def _print_json(figures: Figures, conditions: dict[str, str]) -> None:
    medians = {name: median(values) for name, values in figures.items()}
    spread = {name: [min(values), max(values)] for name, values in figures.items()}
    print(json.dumps(medians | {"spread": spread} | conditions))


def _print_table(figures: Figures, conditions: dict[str, str]) -> None:
    for key, value in conditions.items():
        print(f"{key}: {value}")
    for name, values in figures.items():
        line = f"{name:34}{median(values):12,.3f}  ({min(values):,.3f} to {max(values):,.3f})"
        if name in TARGETS:
            verdict = "meets" if median(values) >= TARGETS[name] else "MISSES"
            line += f"  {verdict} {TARGETS[name]}"
        print(line)


def main(
    quick: Annotated[bool, typer.Option("--quick", help="Take a rough look, in two rounds.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
    device: Literal["cpu", "cuda"] = "cpu",
    has_peer: Annotated[bool, typer.Option("--peer/--no-peer", help="eole and TRL need the network once.")] = True,
    tasks: Annotated[list[str] | None, typer.Option("--task", help="translation, vqa, lm or replies.")] = None,
    gsm8k: Annotated[Path | None, typer.Option(help="GSM8K's training file. lm then uses the real SmolLM2.")] = None,
    requests: Annotated[Path | None, typer.Option(help="A folder of requests and a prompt, for replies.")] = None,
    teacher: Annotated[str, typer.Option(help="The model that writes those.")] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    count: Annotated[int, typer.Option(min=2, help="How many requests it answers.")] = 500,
    fp32: Annotated[bool, typer.Option("--fp32", help="Compute in fp32, even where the device has bf16.")] = False,
    tiny: Annotated[bool, typer.Option("--tiny", help="Use toy models, to try the benchmark itself.")] = False,
) -> None:
    start_time = time.monotonic()
    tasks = tasks or ["translation", "vqa", "lm", *(["replies"] if requests else [])]
    if "replies" in tasks and not (requests and device == "cpu" and shutil.which("llama-server")):
        sys.exit("The task replies needs --requests, --device cpu, and llama-server on the PATH.")
    rounds = 2 if quick else 7
    cache_rounds = 1 if quick else 3

    with TemporaryDirectory() as scratch:
        setting = Setting.of(Path(scratch), device, shards=cache_rounds + 2, is_tiny=tiny)
        if fp32:
            setting = replace(setting, precision="fp32")
        if has_peer and "translation" in tasks:
            peer.install()
        if has_peer and "lm" in tasks:
            lm.install_trl()

        benchmark = Benchmark(setting, rounds, cache_rounds, has_peer, gsm8k)
        contests = {"translation": benchmark.translation, "vqa": benchmark.vqa, "lm": benchmark.lm}
        if requests:
            contests["replies"] = partial(benchmark.replies, ReplyContests(setting, requests.resolve(), teacher, count))
        for task in tasks:
            contests[task]()

    conditions = {
        "hardware": hardware(device),
        "precision": setting.precision,
        "batch": f"{setting.batch_tokens} tokens or {setting.batch_examples} examples a rank",
        "took": f"{(time.monotonic() - start_time) / 60:.1f} minutes",
    }
    print_figures = _print_json if as_json else _print_table
    print_figures(_with_targets_first(benchmark.figures), conditions)


if __name__ == "__main__":
    typer.run(main)
