"""Defines the checks that `gpus.py` runs."""

import json
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from dkd.cache.layout import cache_folder
from dkd.config.files import SHIPPED_FOLDER
from dkd.runs.checkpoint import Checkpoints
from dkd.runs.metrics_file import METRICS, read_metrics
from speed import ours, synthetic
from speed.checks import Attempt, require
from speed.setting import Setting

TASKS = ("lm", "translation", "vqa")
AIMS = {"lm": 0.45, "translation": 0.25, "vqa": 0.4}
"""Each task's training aims for this share of the data sheet's bf16 peak."""
_ROOT = Path(__file__).resolve().parents[2]
_DATA_SHEETS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "H100 PCIe": 756e12, "H100 NVL": 835e12, "A100": 312e12}
_LOWEST_BLEU = 30
_TOLERANCES = {"fp32": 0.02, "bf16": 0.1, "fp16": 0.3}  # fp16 skips a few updates while it finds its loss scale.
_MIN_TIMED_SECONDS = 3
_STEPS = 40
_WARM_UP_STEPS = 15
_LOG_EVERY = 5
_TRACED_STEP = 9
_COMPILED = ["train.compile=true"]
_COMPILED_AT_ZERO_3 = [*_COMPILED, "train.zero_stage=3", "train.activation_checkpointing=true"]
_TIMED_COLUMNS = {"lm": "targets", "translation": "source", "vqa": "teacher"}
_ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}

Layouts = dict[str, list[str]]


@dataclass
class Checks:
    """Has a method for each check. A *layout* is a named list of overrides that should not change the losses."""

    setting: Setting
    ranks: int
    multi30k: Path
    hardware: str
    accumulation: int
    generated: dict[str, Future[None]]
    """A task's future ends when its corpus and full-size models are written, which happens during other checks."""

    @property
    def is_on_gpus(self) -> bool:
        return self.setting.device == "cuda"

    def multi30k_job(self, attempt: Attempt) -> None:
        """Trains the demo's recipe on real text through the launchers, and checks its BLEU. The teacher is seeded."""
        recipe = ["translation/demo", f"data.root={self.multi30k}", "output=run", "tracking.uri=none"]
        recipe += ["teacher.model=seeded", "teacher.embedding=null", "teacher.seeded.words=12000"]
        recipe += ["cache.store=matrices", "train.fixed_shapes=true"]
        if self.setting.is_tiny:
            recipe += ["student.width=32", "student.layers=1", "student.feed_forward=32", "decode.beam=1"]
            recipe += ["train.steps=200", "train.warmup_steps=20", "train.lr=1e-2", "train.validate_every=200"]
        for script in ("cache.py", "distill.py"):
            attempt.run([*self._accelerate(), _ROOT / "launch" / script, *recipe])

        results = json.loads((attempt.folder / "run/results.json").read_text())
        bleu = results["scores"]["test_2016_flickr"]["bleu_lc_tok"]
        attempt.figures |= {"bleu_lc_tok": round(bleu, 2), "layout": results["layout"]}
        require(self.setting.device.upper() in results["layout"], "It ran on another device.")
        _require_falling_loss(attempt.folder / "run")
        require(self.setting.is_tiny or bleu >= _LOWEST_BLEU, f"BLEU should be at least {_LOWEST_BLEU}.")

    def precisions(self, attempt: Attempt) -> None:
        """Compares the smoke recipes in 16 bits, at each kind of ZeRO stage and with offloading, against fp32."""
        layouts = {"fp32": [], "bf16": ["train.precision=bf16"]}
        for stage in (0, 3):
            layouts[f"bf16 ZeRO-{stage}"] = [*layouts["bf16"], f"train.zero_stage={stage}", "train.accumulation=2"]
        layouts["fp32 offloaded"] = ["train.offload_optimizer=true"]
        if self.is_on_gpus:  # It comes last, since a crash costs the layouts after it.
            layouts["fp16"] = ["train.precision=fp16"]
        self._compare(attempt, TASKS, layouts)

    def compiling(self, attempt: Attempt, task: str) -> None:
        """Compares a smoke recipe with compiled layers, also at ZeRO-3, and as CUDA graphs, against eager mode."""
        compiled = {"compiled": _COMPILED, "compiled ZeRO-3": _COMPILED_AT_ZERO_3} | self._cuda_graphs(task)
        layouts: Layouts = {"fp32": []}
        layouts |= {f"fp32 {name}": keys for name, keys in compiled.items()}
        if task == "lm":  # FlashAttention takes only 16 bits.
            layouts["bf16 compiled ZeRO-3"] = [*_COMPILED_AT_ZERO_3, "train.precision=bf16"]
        self._compare(attempt, [task], layouts)

    def packing(self, attempt: Attempt) -> None:
        """Checks that a packed batch gives the full-size language model the same gradient as separate sequences."""
        out = attempt.folder / "errors.json"
        tiny = ["--tiny"] if self.setting.is_tiny else []
        attempt.run([sys.executable, "-m", "speed.packing", self.setting.device, out, *tiny])
        cases = json.loads(out.read_text())
        attempt.figures["relative_error"] = {name: float(f"{case['error']:.2g}") for name, case in cases.items()}
        failed_cases = [name for name, case in cases.items() if not case["error"] <= case["tolerance"]]
        require(not failed_cases, f"The packed gradient differs in {', '.join(failed_cases)}.")

    def resuming(self, attempt: Attempt) -> None:
        """Kills a run, and checks that it resumes here, and a copy of it on the CPU, as if it had never stopped."""
        recipe = [*_smoke("translation"), "train.validate_every=1000000", "train.checkpoint_every=10", "decode.beam=1"]
        checkpoints = Checkpoints(attempt.folder / "killed/checkpoints")
        endless_run = self._on_ranks(attempt, [["run", *recipe, "output=killed", "train.steps=1000000"]])
        attempt.run(endless_run, kill_when=lambda: bool(checkpoints.steps()))
        last_step = checkpoints.steps()[-1]
        attempt.figures["killed_after_step"] = last_step
        shutil.copytree(attempt.folder / "killed", attempt.folder / "moved")

        def train(output: str) -> list[str]:
            return ["train", *recipe, f"output={output}", f"train.steps={last_step + 10}"]

        attempt.run(self._on_ranks(attempt, [train("killed")]))
        attempt.run(self._on_ranks(attempt, [train("moved"), train("unbroken")], ranks=1), _ON_CPU)
        for name in ("killed", "moved"):
            require("Resuming after" in (attempt.folder / name / "train.log").read_text(), f"{name} began again.")
            fault = _compare_losses(attempt, name, "unbroken", _TOLERANCES["fp32"])
            require(not fault, fault)

    def cache_speed(self, attempt: Attempt, task: str) -> None:
        """Times the full-size teacher on one device, from its first finished shard to its last."""
        job = self._full_size_job(attempt, task)
        column_names = [column.name for column in job.task.teacher_spec.columns()]
        timed_name = next(name for name in column_names if name.startswith(_TIMED_COLUMNS[task]))
        column_folder = cache_folder(job.task) / timed_name

        seconds = 0.0
        records = 0
        while seconds < _MIN_TIMED_SECONDS:
            shutil.rmtree(column_folder, ignore_errors=True)
            attempt.run(self._on_ranks(attempt, [["cache", job.recipe, *job.overrides]], ranks=1))
            finish_times = sorted(shard.stat().st_mtime for shard in column_folder.glob("train-*.tar"))
            seconds += finish_times[-1] - finish_times[0]
            records += (len(finish_times) - 1) * job.task.recipe.cache.shard_size

        records_per_second = records / seconds
        if task == "lm":
            mean_tokens = job.reader().lengths()[:, 0].mean()
            attempt.figures["tokens_a_second"] = round(records_per_second * mean_tokens)
        elif task == "vqa":
            attempt.figures["questions_a_second"] = round(records_per_second * synthetic.QUESTIONS_AN_IMAGE)
        else:
            attempt.figures["pairs_a_second"] = round(records_per_second)
        attempt.figures["seconds_timed"] = round(seconds, 1)

    def step_speed(self, attempt: Attempt, task: str) -> None:
        """Times the full-size student as it trains by default, and a language model with compiled layers too."""
        layouts: Layouts = {"eager": []}
        if task == "lm":
            layouts["compiled"] = _COMPILED
        self._time(attempt, task, layouts)

    def zero_speed(self, attempt: Attempt, task: str) -> None:
        """Times the full-size student at each ZeRO stage. The default stage comes first, in case time runs out."""
        layouts = {f"ZeRO-{stage}": [f"train.zero_stage={stage}"] for stage in (2, 1, 3)}
        if self.is_on_gpus and self.ranks > 1:
            layouts["ZeRO-2 overlapped"] = ["train.overlap_reduction=true"]
        self._time(attempt, task, layouts)

    def compiled_speed(self, attempt: Attempt, task: str) -> None:
        """Times each way of compiling the full-size student. Dropout is off, as a compiled pass draws other masks."""
        layouts = {"eager": [], "compiled": _COMPILED, "compiled ZeRO-3": _COMPILED_AT_ZERO_3} | self._cuda_graphs(task)
        no_dropout = [] if task == "lm" else ["student.dropout=0"]
        self._time(attempt, task, {name: [*keys, *no_dropout] for name, keys in layouts.items()})

    def _cuda_graphs(self, task: str) -> Layouts:
        """Returns the layout with CUDA graphs, where it applies. A language model's kernels are too long to gain."""
        if not self.is_on_gpus or task == "lm":
            return {}
        return {"CUDA graphs": [*_COMPILED, "train.cuda_graphs=true"]}

    def _compare(self, attempt: Attempt, tasks: Sequence[str], layouts: Layouts) -> None:
        """Runs each smoke recipe in each layout, and checks its losses against those of the layout named `fp32`.

        Each layout's name must start with its precision, which sets the tolerance.
        """
        runs = list(product(layouts, tasks))
        commands = []
        for name, task in runs:
            overrides = ["train.steps=20", "train.fixed_shapes=true", *layouts[name], f"output={task} {name}"]
            commands.append(["run", *_smoke(task), *overrides])

        faults = []
        try:
            attempt.run(self._on_ranks(attempt, commands))
        finally:  # What has finished is compared even if a later layout crashes.
            for name, task in runs:
                if name != "fp32":
                    tolerance = _TOLERANCES[name.split()[0]]
                    faults.append(_compare_losses(attempt, f"{task} {name}", f"{task} fp32", tolerance))
        require(not any(faults), " ".join(faults))

    def _time(self, attempt: Attempt, task: str, layouts: Layouts) -> None:
        """Times the full-size student in each layout, and keeps a trace of the first.

        All layouts must give the same losses, and those must fall.
        """
        job = self._full_size_job(attempt, task)
        reference, *other_layouts = layouts
        recipe = [
            job.recipe,
            *job.overrides,
            "tracking.uri=none",
            f"train.accumulation={self.accumulation}",
            f"train.steps={_STEPS}",
            f"train.log_every={_LOG_EVERY}",
            "train.warmup_steps=0",
            "train.fixed_shapes=true",
        ]
        commands = [["cache", *recipe]]
        for name, overrides in layouts.items():
            tracing = [f"train.profile_steps={_TRACED_STEP}"] if name == reference else []
            commands.append(["train", *recipe, f"output={name}", *overrides, *tracing])

        try:
            attempt.run(self._on_ranks(attempt, commands, skips_validation=True))
        finally:  # What has been timed is reported even if a later layout crashes.
            for name in layouts:
                rates = self._median_rates(attempt.folder / name, task)
                if rates:
                    attempt.figures[name] = rates
            for trace in (attempt.folder / reference).glob("traces/*.json"):
                shutil.copy(trace, attempt.log.with_suffix(".trace.json"))

        _require_falling_loss(attempt.folder / reference)
        faults = [_compare_losses(attempt, name, reference, _TOLERANCES["fp32"]) for name in other_layouts]
        require(not any(faults), " ".join(faults))

    def _median_rates(self, run: Path, task: str) -> dict[str, Any]:
        """Returns the medians of a run's speed and memory after its warm-up, or nothing if it never got so far."""
        rows = [row for row in _metrics_rows(run) if row["step"] > _WARM_UP_STEPS]
        if not rows:
            return {}

        keys = ("tokens_per_second", "examples_per_second", "gflops", "peak_share", "data_wait_share", "peak_memory_mb")
        rates = {key: round(median(row[key] for row in rows), 5) for key in keys if key in rows[0]}
        for gpu_name, peak_flops in _DATA_SHEETS.items():
            if gpu_name in self.hardware:
                share = rates["gflops"] * 1e9 / peak_flops
                rates |= {"data_sheet_share": round(share, 3), "aim": AIMS[task], "meets_aim": share >= AIMS[task]}
                break
        return rates

    def _full_size_job(self, attempt: Attempt, task: str) -> ours.Job:
        """Waits for the task's generated corpus and models, and returns a job on them."""
        self.generated[task].result(attempt.seconds_left)
        if task == "lm":
            return ours.lm(self.setting, ranks=self.ranks)
        if task == "vqa":
            return ours.vqa(self.setting, ranks=self.ranks)
        return ours.with_full_teacher(self.setting, "cache.store=matrices", ranks=self.ranks)

    def _accelerate(self, ranks: int | None = None) -> list[object]:
        """Returns the start of an `accelerate launch` command."""
        config = SHIPPED_FOLDER / "accelerate" / ("multi-gpu.yaml" if self.is_on_gpus else "cpu.yaml")
        options = [f"--config_file={config}", f"--num_processes={ranks or self.ranks}"]
        return [sys.executable, "-m", "accelerate.commands.launch", *options]

    def _on_ranks(
        self, attempt: Attempt, commands: list[list[str]], *, ranks: int | None = None, skips_validation: bool = False
    ) -> list[object]:
        """Returns a command that runs these dkd commands in turn, on one set of ranks."""
        request = {"commands": [[*command, "--ranks=1"] for command in commands], "skips_validation": skips_validation}
        request_file = attempt.folder / "commands.json"
        request_file.write_text(json.dumps(request))
        launcher = [sys.executable] if (ranks or self.ranks) == 1 else self._accelerate(ranks)
        return [*launcher, "-m", "speed.on_ranks", request_file]


def _smoke(task: str) -> list[str]:
    return [f"{task}/smoke", "tracking.uri=none"]


def _metrics_rows(run: Path) -> list[dict[str, Any]]:
    if not (run / METRICS).exists():
        return []
    return [row for row, _ in read_metrics(run, 0)]


def _losses(run: Path) -> np.ndarray:
    return np.array([row["loss"] for row in _metrics_rows(run)])


def _require_falling_loss(run: Path) -> None:
    losses = _losses(run)
    require(losses[-1] < losses[0], f"The loss went from {losses[0]} to {losses[-1]}.")


def _compare_losses(attempt: Attempt, name: str, reference: str, tolerance: float) -> str:
    """Records how far two runs' losses are apart. Returns the fault if that is too far, or else an empty string."""
    losses = _losses(attempt.folder / name)
    reference_losses = _losses(attempt.folder / reference)
    if len(losses) == 0 or len(losses) != len(reference_losses):
        return f"{name} logged {len(losses)} losses, and {reference} {len(reference_losses)}."

    error = float(np.abs(losses / reference_losses - 1).max())
    attempt.figures.setdefault("largest_relative_error", {})[name] = float(f"{error:.2g}")
    if error <= tolerance:
        return ""
    return f"{name} has the losses {losses.tolist()}, and {reference} {reference_losses.tolist()}."
