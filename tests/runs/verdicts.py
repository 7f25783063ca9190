"""Makes verdicts to show, without running a teacher."""

import json

from dkd.runs.verdict import Row, Score, Verdict


def row(role, name, value, speed, **changes):
    """Returns a model's row, with a BLEU on 1,000 examples."""
    fields = {
        "scores": {"BLEU": Score(value=value, low=value - 1.5, high=value + 1.5)},
        "examples": 1000,
        "parameters": 60_506_624,
        "bytes": 242_000_000,
        "examples_per_second": speed,
        "runtime": "PyTorch fp32",
    }
    return Row(role=role, name=name, **fields | changes)


def verdict(**changes):
    """Returns the verdict of a student that is a little worse than its teacher, and much faster."""
    fields = {
        "split": "test",
        "metric": "BLEU",
        "device": "a CPU, batches of 32",
        "rows": [row("teacher", "google-t5/t5-small", 36.4, 10), row("student", "run", 33.9, 470)],
        "summary": "93% of the teacher's BLEU, 47 times as fast",
        "cautions": ["The student is no smaller than its teacher on disk."],
    }
    return Verdict(**fields | changes)


def verdict_of_three_examples():
    """Returns the verdict of a student that has two of three answers right on both of its splits."""
    scores = {"accuracy": Score(value=200 / 3, low=20.8, high=93.9, correct=2)}
    student = row("student", "run", 0, 5, scores=scores, examples=3)
    small_splits = {"val": student, "test": student}
    return verdict(metric="accuracy", rows=[student], summary="accuracy 2 of 3", small_splits=small_splits)


def replace_verdict(run, new_verdict, **other_results):
    """Edits a finished run's results. With None, the run is as one of a release that had no verdicts."""
    path = run / "results.json"
    results = json.loads(path.read_text())
    results["verdict"] = new_verdict.model_dump() if new_verdict else None
    path.write_text(json.dumps(results | other_results))
