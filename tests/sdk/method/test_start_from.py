"""After an edit, a method's new run starts from the earlier run's weights, with no hook of the method's for that."""

import torch

from tests.conftest import saved_weights
from tests.runs.test_other_data import STAND_STILL, advice


def test_a_new_run_starts_from_a_finished_runs_weights_as_advised(fresh):
    fresh("run", "train.steps=2").ok()
    fresh.write("train.csv", fresh.lines("train.csv")[:-1])
    refusal = fresh("run", "train.steps=2").refused("another corpus or teacher", "train has changed")
    fresh("run", *advice(refusal, "from its weights"), *STAND_STILL).ok()
    torch.testing.assert_close(saved_weights(fresh.root / "run-2"), saved_weights(fresh.output), rtol=0, atol=1e-20)


def test_weights_that_were_trained_on_scored_examples_are_refused(fresh, finished):
    """The smoke recipe allows its splits to repeat each other."""
    start = [f"train.start_from={finished.output}", "data.exclude_overlap=true"]
    fresh("run", *start).refused(f"were trained, in {finished.output}", "examples in val")
