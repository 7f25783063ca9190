import pytest

from dkd.config.recipe import Train
from dkd.sdk.registry import load_task
from dkd.training.schedule import learning_rate


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 0.85355, 0.5, 0.14645]),
        ("inverse_sqrt", [0.81650, 0.70711, 0.63246, 0.57735]),
    ],
)
def test_rates(schedule, after_warmup):
    train = Train(steps=6, lr=1, warmup_steps=2, schedule=schedule)
    assert [learning_rate(train, step, 6) for step in range(1, 7)] == pytest.approx([0.5, 1, *after_warmup], abs=1e-5)


@pytest.mark.parametrize(("total", "peak"), [(3, 1), (20, 2), (1000, 100)])
def test_a_warmup_ratio_fits_any_run(total, peak):
    train = Train(steps=total, lr=1, warmup_ratio=0.1)
    assert [learning_rate(train, step, total) for step in range(1, total + 1)].index(1) + 1 == peak


def test_either_way_to_give_a_warmup_clears_the_other():
    tasks = load_task("vqa/smoke", ["train.warmup_ratio=0.5"]), load_task("vqa/photos", ["train.warmup_steps=7"])
    sections = [task.recipe.train for task in tasks]
    assert [(train.warmup_steps, train.warmup_ratio) for train in sections] == [(0, 0.5), (7, 0)]
