"""The checks of `gpus.py`."""

import json
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from dkd.cache.layout import cache_folder
from dkd.config.files import SHIPPED
from dkd.runs.checkpoint import Checkpoints
from dkd.runs.metrics_file import METRICS, read_metrics
from speed import made_up, ours
from speed.checks import Attempt, require
from speed.setting import Setting

TASKS = ("lm", "translation", "vqa")
AIMS = {"lm": 0.45, "translation": 0.25, "vqa": 0.4}
"""Shares of the data sheet's bf16 peak."""
_ROOT = Path(__file__).resolve().parents[2]
_DATA_SHEETS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "H100 PCIe": 756e12, "H100 NVL": 835e12, "A100": 312e12}
_LOWEST_BLEU = 30
_TOLERANCES = {"fp32": 0.02, "bf16": 0.1, "fp16": 0.3}  # fp16 skips a few updates while it finds its loss scale.
_FEWEST_SECONDS = 3
_STEPS, _WARM_UP_STEPS, _STEPS_A_LINE, _TRACED_STEP = 40, 15, 5, 9
_COMPILED = ["train.compile=true"]
_COMPILED_AT_ZERO_3 = [*_COMPILED, "train.zero_stage=3", "train.activation_checkpointing=true"]
_TIMED_COLUMNS = {"lm": "targets", "translation": "source", "vqa": "teacher"}
_ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


@dataclass
class Checks:
    setting: Setting
    ranks: int
    multi30k: Path
    hardware: str
    accumulation: int
    generated: dict[str, Future[None]]
    """Each task's corpus and full-size models, which are written while the first checks run."""

    @property
    def is_on_gpus(self) -> bool:
        return self.setting.device == "cuda"

    def multi30k_job(self, attempt: Attempt) -> None:
        """The demo's recipe on real text, through the launchers. Only its teacher is seeded."""
        recipe = ["translation/demo", f"data.root={self.multi30k}", "output=run", "tracking.uri=none"]
        recipe += ["teacher.model=seeded", "teacher.embedding=null", "teacher.seeded.words=12000"]
        recipe += ["cache.store=matrices", "train.fixed_shapes=true"]
        if self.setting.is_tiny:
            recipe += ["student.width=32", "student.layers=1", "student.feed_forward=32", "decode.beam=1"]
            recipe += ["train.steps=200", "train.warmup_steps=20", "train.lr=1e-2", "train.validate_every=200"]
        for script in ("cache.py", "distill.py"):
            attempt.run([*self._accelerate(), _ROOT / "launch" / script, *recipe])
        results = json.loads((attempt.folder / "run/results.json").read_text())
        bleu, losses = results["scores"]["test_2016_flickr"]["bleu_lc_tok"], _column(attempt.folder / "run", "loss")
        attempt.figures |= {"bleu_lc_tok": round(bleu, 2), "layout": results["layout"]}
        require(self.setting.device.upper() in results["layout"], "It ran on another device.")
        require(losses[-1] < losses[0], f"The loss went from {losses[0]} to {losses[-1]}.")
        require(self.setting.is_tiny or bleu >= _LOWEST_BLEU, f"BLEU should be at least {_LOWEST_BLEU}.")

    def precisions(self, attempt: Attempt) -> None:
        """The smoke recipes in 16 bits, at each kind of ZeRO stage and with offloading, against fp32."""
        layouts = {"fp32": [], "bf16": ["train.precision=bf16"]}
        for stage in (0, 3):
            layouts[f"bf16 ZeRO-{stage}"] = [*layouts["bf16"], f"train.zero_stage={stage}", "train.accumulation=2"]
        layouts["fp32 offloaded"] = ["train.offload_optimizer=true"]
        if self.is_on_gpus:  # Last, since a crash costs the layouts after it.
            layouts["fp16"] = ["train.precision=fp16"]
        self._compare(attempt, TASKS, layouts)

    def compiling(self, attempt: Attempt, task: str) -> None:
        """The smoke recipe with compiled layers, also at ZeRO-3 with checkpointing, and as CUDA graphs."""
        compiled = {"compiled": _COMPILED, "compiled ZeRO-3": _COMPILED_AT_ZERO_3} | self._cuda_graphs(task)
        layouts: dict[str, list[str]] = {"fp32": []}
        layouts |= {f"fp32 {name}": keys for name, keys in compiled.items()}
        if task == "lm":  # FlashAttention takes only 16 bits.
            layouts["bf16 compiled ZeRO-3"] = [*_COMPILED_AT_ZERO_3, "train.precision=bf16"]
        self._compare(attempt, [task], layouts)

    def packing(self, attempt: Attempt) -> None:
        """A packed batch gives the full-size language model the gradient of its sequences one by one."""
        out = attempt.folder / "errors.json"
        tiny = ["--tiny"] if self.setting.is_tiny else []
        attempt.run([sys.executable, "-m", "speed.packing", self.setting.device, out, *tiny])
        cases = json.loads(out.read_text())
        attempt.figures["relative_error"] = {name: float(f"{case['error']:.2g}") for name, case in cases.items()}
        wrong = [name for name, case in cases.items() if not case["error"] <= case["tolerance"]]
        require(not wrong, f"The packed gradient differs in {', '.join(wrong)}.")

    def resuming(self, attempt: Attempt) -> None:
        """A run is killed. It resumes here, and a copy of it on the CPU, as if it had never stopped."""
        smoke, killed = _smoke("translation"), Checkpoints(attempt.folder / "killed/checkpoints")
        endless = [*smoke, "train.validate_every=1000000", "train.checkpoint_every=10", "decode.beam=1"]
        command = self._on_ranks(attempt, [["run", *endless, "output=killed", "train.steps=1000000"]])
        attempt.run(command, kill_when=lambda: bool(killed.steps()))
        attempt.figures["killed_after_step"] = step = killed.steps()[-1]
        shutil.copytree(attempt.folder / "killed", attempt.folder / "moved")

        def train(output: str) -> list[str]:
            return ["train", *endless, f"output={output}", f"train.steps={step + 10}"]

        attempt.run(self._on_ranks(attempt, [train("killed")]))
        attempt.run(self._on_ranks(attempt, [train("moved"), train("unbroken")], ranks=1), _ON_CPU)
        for name in ("killed", "moved"):
            require("Resuming after" in (attempt.folder / name / "train.log").read_text(), f"{name} began again.")
            fault = _difference(attempt, name, "unbroken", _TOLERANCES["fp32"])
            require(not fault, fault)

    def cache_speed(self, attempt: Attempt, task: str) -> None:
        """The full-size teacher on one device, from its first finished shard to its last."""
        job = self._full_size(attempt, task)
        folder, size = cache_folder(job.task), job.task.recipe.cache.shard_size
        names = [column.name for column in job.task.teacher_spec.columns()]
        part = folder / next(name for name in names if name.startswith(_TIMED_COLUMNS[task]))
        seconds = records = 0.0
        while seconds < _FEWEST_SECONDS:
            shutil.rmtree(part, ignore_errors=True)
            attempt.run(self._on_ranks(attempt, [["cache", job.recipe, *job.overrides]], ranks=1))
            ends = sorted(shard.stat().st_mtime for shard in part.glob("train-*.tar"))
            seconds, records = seconds + ends[-1] - ends[0], records + (len(ends) - 1) * size
        if task == "lm":
            unit, each = "tokens", job.reader().lengths()[:, 0].mean()
        elif task == "vqa":
            unit, each = "questions", made_up.QUESTIONS_AN_IMAGE
        else:
            unit, each = "pairs", 1
        attempt.figures |= {f"{unit}_a_second": round(records * each / seconds), "seconds_timed": round(seconds, 1)}

    def step_speed(self, attempt: Attempt, task: str) -> None:
        """The full-size student as it trains by default. A language model is then timed with compiled layers too."""
        self._time(attempt, task, {"eager": []} | ({"compiled": _COMPILED} if task == "lm" else {}))

    def zero_speed(self, attempt: Attempt, task: str) -> None:
        """The full-size student. The default stage comes first, in case time runs out."""
        layouts = {f"ZeRO-{stage}": [f"train.zero_stage={stage}"] for stage in (2, 1, 3)}
        if self.is_on_gpus and self.ranks > 1:
            layouts["ZeRO-2 overlapped"] = ["train.overlap_reduction=true"]
        self._time(attempt, task, layouts)

    def compiled_speed(self, attempt: Attempt, task: str) -> None:
        """Dropout is off, since a compiled pass draws other masks."""
        layouts = {"eager": [], "compiled": _COMPILED, "compiled ZeRO-3": _COMPILED_AT_ZERO_3} | self._cuda_graphs(task)
        no_dropout = [] if task == "lm" else ["student.dropout=0"]
        self._time(attempt, task, {name: [*keys, *no_dropout] for name, keys in layouts.items()})

    def _cuda_graphs(self, task: str) -> dict[str, list[str]]:
        """A language model's kernels are too long for their launches to matter."""
        return {"CUDA graphs": [*_COMPILED, "train.cuda_graphs=true"]} if self.is_on_gpus and task != "lm" else {}

    def _compare(self, attempt: Attempt, tasks: Sequence[str], layouts: dict[str, list[str]]) -> None:
        """A layout's name starts with its precision, and the first is the reference."""
        short = ["train.steps=20", "train.fixed_shapes=true"]
        runs = {(task, name): [*_smoke(task), *short, *keys] for name, keys in layouts.items() for task in tasks}
        commands = [["run", *keys, f"output={task} {name}"] for (task, name), keys in runs.items()]
        try:
            attempt.run(self._on_ranks(attempt, commands))
        finally:  # What has finished is compared even if a later layout crashes.
            faults = [
                _difference(attempt, f"{task} {name}", f"{task} fp32", _TOLERANCES[name.split()[0]])
                for task, name in runs
                if name != "fp32"
            ]
        require(not any(faults), " ".join(faults))

    def _time(self, attempt: Attempt, task: str, layouts: dict[str, list[str]]) -> None:
        """All layouts must give the same losses, and those must fall. The first one's trace is kept."""
        job, first = self._full_size(attempt, task), next(iter(layouts))
        keys = [job.recipe, *job.overrides, "tracking.uri=none", f"train.accumulation={self.accumulation}"]
        keys += [f"train.steps={_STEPS}", f"train.log_every={_STEPS_A_LINE}", "train.warmup_steps=0"]
        keys += ["train.fixed_shapes=true"]
        layouts[first] = [*layouts[first], f"train.profile_steps={_TRACED_STEP}"]
        commands = [["train", *keys, f"output={name}", *layout] for name, layout in layouts.items()]
        try:
            attempt.run(self._on_ranks(attempt, [["cache", *keys], *commands], skips_validation=True))
        finally:  # What has been timed is reported even if a later layout crashes.
            for name in layouts:
                attempt.figures |= self._rates(attempt.folder / name, task)
            for trace in (attempt.folder / first).glob("traces/*.json"):
                shutil.copy(trace, attempt.log.with_suffix(".trace.json"))
        losses = _column(attempt.folder / first, "loss")
        require(losses[-1] < losses[0], f"The loss went from {losses[0]} to {losses[-1]}.")
        faults = [_difference(attempt, name, first, _TOLERANCES["fp32"]) for name in layouts if name != first]
        require(not any(faults), " ".join(faults))

    def _rates(self, run: Path, task: str) -> dict[str, dict[str, Any]]:
        if not (rows := [row for row in _rows(run) if row["step"] > _WARM_UP_STEPS]):
            return {}
        keys = ("tokens_per_second", "examples_per_second", "gflops", "peak_share", "data_wait_share", "peak_memory_mb")
        rates = {key: round(median(row[key] for row in rows), 5) for key in keys if key in rows[0]}
        if peak := next((peak for name, peak in _DATA_SHEETS.items() if name in self.hardware), None):
            share = rates["gflops"] * 1e9 / peak
            rates |= {"data_sheet_share": round(share, 3), "aim": AIMS[task], "meets_aim": share >= AIMS[task]}
        return {run.name: rates}

    def _full_size(self, attempt: Attempt, task: str) -> ours.Job:
        self.generated[task].result(attempt.seconds_left)
        if task == "lm":
            return ours.lm(self.setting, ranks=self.ranks)
        if task == "vqa":
            return ours.vqa(self.setting, ranks=self.ranks)
        return ours.with_full_teacher(self.setting, "cache.store=matrices", ranks=self.ranks)

    def _accelerate(self, ranks: int | None = None) -> list[object]:
        config = SHIPPED / "accelerate" / ("multi-gpu.yaml" if self.is_on_gpus else "cpu.yaml")
        options = [f"--config_file={config}", f"--num_processes={ranks or self.ranks}"]
        return [sys.executable, "-m", "accelerate.commands.launch", *options]

    def _on_ranks(
        self, attempt: Attempt, commands: list[list[str]], *, ranks: int | None = None, skips_validation: bool = False
    ) -> list[object]:
        given = {"commands": [[*command, "--ranks=1"] for command in commands], "skips_validation": skips_validation}
        (file := attempt.folder / "commands.json").write_text(json.dumps(given))
        launcher = [sys.executable] if (ranks or self.ranks) == 1 else self._accelerate(ranks)
        return [*launcher, "-m", "speed.on_ranks", file]


def _smoke(task: str) -> list[str]:
    return [f"{task}/smoke", "tracking.uri=none"]


def _rows(run: Path) -> list[dict[str, Any]]:
    return [row for row, _ in read_metrics(run, 0)] if (run / METRICS).exists() else []


def _column(run: Path, key: str) -> list[float]:
    return [row[key] for row in _rows(run)]


def _difference(attempt: Attempt, name: str, reference: str, tolerance: float) -> str:
    """Reports how far two runs' losses are apart. Returns the fault, if that is too far."""
    found, expected = (np.array(_column(attempt.folder / run, "loss")) for run in (name, reference))
    if not len(found) == len(expected) > 0:
        return f"{name} logged {len(found)} losses, and {reference} {len(expected)}."
    error = float(np.abs(found / expected - 1).max())
    attempt.figures.setdefault("largest_relative_error", {})[name] = float(f"{error:.2g}")
    if error <= tolerance:
        return ""
    return f"{name} has the losses {found.tolist()}, and {reference} {expected.tolist()}."
