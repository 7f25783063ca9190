"""A run follows whichever members of `Curriculum` its task overrides, and is plain if there are none."""

from types import SimpleNamespace

import numpy as np
import pytest

from dkd.config.recipe import Train
from dkd.errors import UserError
from dkd.sdk.student import ByExamples, StudentSpec
from dkd.training.curriculum import TrainingPlan

SAMPLES = 8
FIELDS = {"text": (), "teacher": ("logits",)}


class PlainSpec(StudentSpec):
    """Has two loss terms, and batches of two samples."""

    build = None
    load_export = None

    def batching(self):
        return ByExamples(examples=2, per_sample=1)

    def weights(self):
        return {"ce": 1.0, "kd": 2.0}


class ChangingSpec(PlainSpec):
    """Fades `kd` out by half way, has the first two samples twice an epoch, and ends on the last two alone."""

    final_share = 0.3

    def weights_at(self, done):
        assert 0 <= done <= 1
        return {"ce": 1.0, "kd": 2 - 4 * done} if done < 0.5 else {"ce": 1.0}

    def fields_for(self, terms, fields):
        return fields if "kd" in terms else {"text": ()}

    def repeats(self, assets):
        return np.array([2, 2, 1, 1, 1, 1, 1, 1])

    def final_repeats(self, assets):
        return np.array([0, 0, 0, 0, 0, 0, 1, 1])


class OneShardReader:
    """Stands in for the reader of a cache whose training split has one shard."""

    cache = SimpleNamespace(assets={})
    fields = FIELDS
    shard_samples = (SAMPLES,)

    def __len__(self):
        return SAMPLES

    def lengths(self):
        return np.ones((SAMPLES, 1), np.uint32)


def plan_for(spec, left_out=()):
    """Returns the plan of a run of two epochs."""
    recipe = SimpleNamespace(train=Train(epochs=2), seed=1, flat=dict)
    task = SimpleNamespace(student_spec=spec, recipe=recipe)
    return TrainingPlan(task, OneShardReader(), np.array(left_out, np.int64))


def occurrences(plan, steps):
    """Returns how often each sample comes in these steps."""
    rows = np.concatenate([plan.batch(step).rows for step in steps])
    return np.bincount(rows, minlength=SAMPLES).tolist()


def test_by_default_nothing_changes_during_a_run():
    plan = plan_for(PlainSpec())
    assert plan.total_steps == 8
    assert occurrences(plan, range(1, 9)) == [2] * SAMPLES
    assert plan.loss_weights(1) == plan.loss_weights(8) == {"ce": 1, "kd": 2}
    assert plan.fields(8) == FIELDS


def test_a_term_that_has_faded_out_is_neither_weighed_nor_read():
    plan = plan_for(ChangingSpec())
    assert plan.loss_weights(1) == pytest.approx({"ce": 1, "kd": 1.6})
    assert plan.fields(4) == FIELDS
    assert plan.loss_weights(5) == plan.loss_weights(plan.total_steps + 1) == {"ce": 1}
    assert plan.fields(5) == {"text": ()}


def test_the_final_phase_has_its_own_mix_and_the_first_phases_epochs():
    plan = plan_for(ChangingSpec())
    assert plan.total_steps == 10
    assert occurrences(plan, range(1, 6)) == [2, 2, 1, 1, 1, 1, 1, 1]
    assert occurrences(plan, range(8, 11)) == [0, 0, 0, 0, 0, 0, 3, 3]
    assert [plan.epoch_of(step) for step in (5, 6, 10)] == [0, 1, 1]


def test_rows_that_are_left_out_come_in_neither_phase():
    plan = plan_for(ChangingSpec(), left_out=[7])
    assert occurrences(plan, range(1, plan.total_steps + 1))[7] == 0


@pytest.mark.parametrize("left_out", [range(SAMPLES), [6, 7]], ids=["first phase", "final phase"])
def test_a_phase_with_no_sample_left_is_refused(left_out):
    with pytest.raises(UserError, match="none is left to train on"):
        plan_for(ChangingSpec(), left_out)
