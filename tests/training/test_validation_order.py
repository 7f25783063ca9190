"""A checkpoint that is due is on disk before its step's validation, and a resume makes up for that validation."""

import pytest

from dkd.runs.checkpoint import Checkpoints
from dkd.runs.folder import RunFolder
from dkd.training.loop import TrainingLoop
from tests.conftest import contents, metrics, untimed_results

TIMINGS = {
    "tokens_per_second",
    "examples_per_second",
    "gflops",
    "peak_share",
    "data_wait_share",
    "peak_memory_mb",
    "time",
}


def outcome(run):
    """Returns all that a run wrote, apart from its timings."""
    rows = []
    for row in metrics(run):
        rows.append({key: value for key, value in row.items() if key not in TIMINGS})
    return {
        "metrics": rows,
        "results": untimed_results(run),
        "checkpoints": contents(run / "checkpoints"),
        "samples": contents(run / "samples"),
    }


@pytest.mark.parametrize("step", [10, 20], ids=["midway", "at the end"])
@pytest.mark.parametrize(("owner", "method"), [(TrainingLoop, "_validate"), (Checkpoints, "record_validation")])
def test_a_crash_in_validation_loses_nothing(cached, monkeypatch, owner, method, step):
    keys = ["train.steps=20", "train.validate_every=10", "train.checkpoint_every=10", "train.keep_checkpoints=1"]
    cached("train", *keys, f"output={cached.root / 'unbroken'}").ok()
    works = getattr(owner, method)

    def crashes(self, train_state, *arguments):
        if train_state.step == step:
            assert RunFolder(cached.output).checkpoints.steps()[-1] == step
            raise MemoryError
        return works(self, train_state, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, crashes)
        assert "Out of memory" in cached("train", *keys).err
    assert f"Resuming after step {step}" in cached("train", *keys).ok().err
    assert outcome(cached.output) == outcome(cached.root / "unbroken")
