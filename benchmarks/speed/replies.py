"""The contests of cache jobs in which the teacher writes its replies. They need real requests and a real model.

A job's start is part of its cost, so each side runs to its end, and is timed by the CPU seconds that it took.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import transformers

from dkd.io.tables import read_table
from dkd.sdk.models import hub
from speed import reply_rivals
from speed.setting import Setting

RELEASED_COMMIT = "80efc37"
MAX_REPLY_TOKENS = 80
_NO_TEACHER_SCORES = "cache.teacher_records=0"
"""No other side scores the teacher on the validation split, or times it."""
_REPOSITORY = Path(__file__).resolve().parents[2]

Figures = dict[str, list[float]]


@dataclass(frozen=True)
class ReplyContests:
    """Times the replies to the first `count` requests of a folder.

    The folder has `system.txt`, and the tables `examples.*` and `train.*` with the columns `request` and `call`.
    """

    setting: Setting
    requests: Path
    teacher: str
    count: int

    @property
    def folder(self) -> Path:
        return self.setting.folder / "replies"

    def prepare(self) -> None:
        """Fetches the teacher, and writes the corpus in a layout that the release reads too."""
        hub.fetch(self.teacher)
        self.folder.mkdir()
        *rows, validation_row = islice(self._rows("train"), self.count + 1)
        tables = {
            "train": [{"prompt": row["prompt"]} for row in rows],
            "val": [validation_row],
            "examples": self._rows("examples"),
        }
        for name, table in tables.items():
            (self.folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in table))
        shutil.copy(self.requests / "system.txt", self.folder)

    def short_prompts(self) -> Figures:
        """Times one command, in which a prompt is only its request, with this code and with the release's."""
        released_code = self.folder / "released"
        released_code.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASED_COMMIT, "dkd", "configs"], cwd=_REPOSITORY)
        subprocess.run(["tar", "-x"], input=archive, cwd=released_code, check=True)

        override = f"teacher.generate={MAX_REPLY_TOKENS}"
        seconds = self._time_cache_job("short", _REPOSITORY, override, _NO_TEACHER_SCORES)
        released_seconds = self._time_cache_job("short_released", released_code, override)
        return {
            "replies_vs_released": [released_seconds / seconds],
            "replies_seconds": [seconds],
            "replies_released_seconds": [released_seconds],
        }

    def long_prompt(self) -> Figures:
        """Times the cache job with a system prompt and worked examples, against the rival that wins a short trial."""
        seconds = self._time_cache_job(
            "long",
            _REPOSITORY,
            f"teacher.replies.max_tokens={MAX_REPLY_TOKENS}",
            "teacher.replies.temperature=0",
            "teacher.system_file=system.txt",
            "teacher.examples=examples.jsonl",
            _NO_TEACHER_SCORES,
            "teacher.batch_tokens=16384",  # The rivals get their best batch size too.
        )

        prompts = self._long_prompts()
        rivals = reply_rivals.all_rivals(Path(hub.locate(self.teacher)), self.setting, MAX_REPLY_TOKENS)
        trial_rates = {name: rival.trial(prompts) for name, rival in rivals.items()}
        best_name = max(trial_rates, key=trial_rates.__getitem__)
        rival_seconds = rivals[best_name].run(prompts).seconds
        return {
            "prompted_vs_best_rival": [rival_seconds / seconds],
            "prompted_seconds": [seconds],
            f"prompted_{best_name}_seconds": [rival_seconds],
            "prompted_mean_prompt_tokens": [sum(map(len, prompts)) / len(prompts)],
            **{f"trial_{name}_tokens_a_second": [rate] for name, rate in trial_rates.items()},
        }

    def _rows(self, name: str) -> list[dict[str, Any]]:
        paths = sorted(self.requests.glob(f"{name}.*"))
        if not paths:
            sys.exit(f"{self.requests} has no table such as {name}.jsonl.")
        return [{"prompt": row["request"], "completion": row["call"]} for row, _ in read_table(paths[0])]

    def _long_prompts(self) -> list[list[int]]:
        """Returns the token ids of each request after the system prompt and the worked examples."""
        context = [{"role": "system", "content": (self.folder / "system.txt").read_text().strip()}]
        for row in self._rows("examples"):
            context.append({"role": "user", "content": row["prompt"]})
            context.append({"role": "assistant", "content": row["completion"]})

        tokenizer = transformers.AutoTokenizer.from_pretrained(hub.locate(self.teacher))
        chats = [[*context, {"role": "user", "content": row["prompt"]}] for row in self._rows("train")[: self.count]]
        return tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def _time_cache_job(self, name: str, code: Path, *overrides: str) -> float:
        """Runs `dkd cache` from a folder of code, and returns the CPU seconds that it took."""
        recipe = {
            "task": "lm",
            "output": str(self.folder / name / "run"),
            "data": {"root": str(self.folder), "test": []},
            "teacher": {"model": str(hub.locate(self.teacher)), "precision": self.setting.precision},
            "cache": {"dir": str(self.folder / name / "cache")},
            "train": {"steps": 1, "lr": 1e-4},
        }
        recipe_file = self.folder / f"{name}.yaml"
        recipe_file.write_text(json.dumps(recipe))

        command = [sys.executable, "-m", "dkd", "cache", str(recipe_file), *overrides, "--ranks=1"]
        environment = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
        seconds_before = _seconds_of_children()
        process = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stderr)

        seconds = _seconds_of_children() - seconds_before
        print(f"{name}: {seconds:.1f} s", file=sys.stderr)
        return seconds


def _seconds_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
