"""A run's folder: whose it is, its record of metrics, and its results."""

import gzip
import json
import os
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dkd.errors import UserError
from dkd.exports import MODEL
from dkd.lines import read_text
from dkd.recipe import Recipe
from dkd.recipe_files import load_task, to_yaml
from dkd.storage import Document, atomic, naming, write_text
from dkd.task import Record
from dkd.training.checkpoint import Checkpoints
from dkd.training.metrics_file import METRICS, read_metrics

IDENTITY, RECIPE, RESULTS, SWEEP = "run.json", "recipe.yaml", "results.json", "sweep.json"
CHECKPOINTS, PREDICTIONS, REFERENCES = "checkpoints", "predictions", "references"
SAMPLES, ANALYSIS = "samples", "analysis"


class Identity(Document):
    id: str
    cache_fingerprint: str


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / CHECKPOINTS)

    def refuse_other_run(self, recipe: Recipe, fingerprint: str | None = None) -> None:
        remedy = "Set output to a new folder, or delete this one."
        if not (self.path / IDENTITY).exists():
            for name in (SWEEP, RECIPE, METRICS, RESULTS, CHECKPOINTS, MODEL, PREDICTIONS, REFERENCES, SAMPLES):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} is not a run of dkd's, and has its own {name}. {remedy}")
            return
        if (self.path / RECIPE).exists():
            then, now = self.recipe().flat(), recipe.flat()
            changed = [key for key in now | then if key not in recipe.RESUMABLE and then.get(key) != now.get(key)]
            if changed:
                changes = "; ".join(f"{key} was {then.get(key)} and is now {now.get(key)}" for key in changed[:5])
                raise UserError(f"{self.path} holds another recipe's run: {changes}. {remedy}")
        if fingerprint not in (None, self.identity().cache_fingerprint):
            raise UserError(f"{self.path} holds another recipe's run: its cache had other contents. {remedy}")

    def recipe(self) -> Recipe:
        return load_task(str(self.path / RECIPE)).recipe

    def identity(self) -> Identity:
        return Identity.read(self.path / IDENTITY)

    def begin(self, recipe: Recipe, fingerprint: str, step: int) -> None:
        """Make the folder say what it said at `step`. The steps after it will be taken again."""
        if not (self.path / IDENTITY).exists():
            Identity(id=uuid.uuid4().hex, cache_fingerprint=fingerprint).write(self.path / IDENTITY)
        (self.path / RESULTS).unlink(missing_ok=True)
        self.checkpoints.set_aside_after(step)
        write_text(self.path / RECIPE, to_yaml(recipe))
        (self.path / METRICS).touch()
        kept = max((end for row, end in self.metrics() if row["step"] <= step), default=0)
        os.truncate(self.path / METRICS, kept)

    def append_metrics(self, row: dict[str, Any], *, durable: bool) -> None:
        with naming(self.path / METRICS), (self.path / METRICS).open("a") as file:
            print(json.dumps(row, allow_nan=False), file=file, flush=True)
            if durable:
                os.fsync(file.fileno())

    def metrics(self, start: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
        return read_metrics(self.path, start)

    def trace(self, step: int) -> Path:
        return self.path / "traces" / f"step-{step:08d}.json"

    def write_samples(self, step: int, samples: list[dict[str, str]]) -> None:
        text = "\n".join("".join(f"{key}: {value}\n" for key, value in sample.items()) for sample in samples)
        write_text(self.path / SAMPLES / f"step-{step:08d}.txt", text)

    def write_references(self, split: str, records: Sequence[Record]) -> None:
        """What the predictions were scored against, so that runs can be compared without their corpus."""
        with atomic(self.path / REFERENCES / f"{split}.json.gz") as scratch:
            scratch.write_bytes(gzip.compress(json.dumps(records, sort_keys=True).encode(), mtime=0))

    def references(self, split: str) -> list[Record] | None:
        path = self.path / REFERENCES / f"{split}.json.gz"
        return json.loads(read_text(path)) if path.exists() else None

    def is_finished(self, recipe: Recipe) -> bool:
        """Whether it has trained for just as long as the recipe asks."""
        if not (self.results() and (self.path / MODEL).is_dir()):
            return False
        then, now = self.recipe().train, recipe.train
        return (then.steps, then.epochs, then.patience) == (now.steps, now.epochs, now.patience)

    def results(self) -> dict[str, Any] | None:
        """Written last: only a finished run has them."""
        path = self.path / RESULTS
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_results(self, results: dict[str, Any]) -> None:
        write_text(self.path / RESULTS, json.dumps(results, indent=2, ensure_ascii=False) + "\n")
