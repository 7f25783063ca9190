import pytest

from dkd.config.files import to_yaml
from dkd.config.recipe import Train
from dkd.errors import UserError
from dkd.sdk.registry import load_task
from dkd.sweeps.sweep import Sweep
from dkd.training.schedule import Schedule
from tests.conftest import column, metrics


def rates(train):
    schedule = Schedule.fit(train, train.steps, trained_records=1, validation_records=1)
    return [schedule.learning_rate(step) for step in range(1, train.steps + 1)]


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
    assert rates(train) == pytest.approx([0.5, 1, *after_warmup], abs=1e-5)


@pytest.mark.parametrize(("total", "peak"), [(3, 1), (20, 2), (1000, 100)])
def test_a_warmup_ratio_fits_any_run(total, peak):
    train = Train(steps=total, lr=1, warmup_ratio=0.1)
    assert rates(train).index(1) + 1 == peak


def test_either_way_to_give_a_warmup_clears_the_other():
    tasks = load_task("vqa/smoke", ["train.warmup_ratio=0.5"]), load_task("vqa/photos", ["train.warmup_steps=7"])
    sections = [task.recipe.train for task in tasks]
    assert [(train.warmup_steps, train.warmup_ratio) for train in sections] == [(0, 0.5), (7, 0)]


@pytest.mark.parametrize(
    ("total", "peak"), [(1, 1), (420, 84), (1500, 300), (30_000, 300), (10**5, 1000), (10**6, 4000)]
)
def test_an_automatic_warmup_follows_the_length_of_the_run(total, peak):
    schedule = Schedule.fit(Train(steps=total, warmup_steps="auto"), total, trained_records=1, validation_records=1)
    assert schedule.warmup_steps == peak


@pytest.mark.parametrize(
    ("total", "trained_records", "validation_records", "count"),
    [(3, 36, 3, 3), (9, 36, 3, 5), (420, 30_000, 150, 10), (420, 30_000, 50_000, 4), (10**6, 10**9, 1000, 20)],
)
def test_automatic_validations_are_several_and_cheap_beside_training(total, trained_records, validation_records, count):
    schedule = Schedule.fit(Train(steps=total, validate_every="auto"), total, trained_records, validation_records)
    assert len({*range(schedule.validate_every, total, schedule.validate_every), total}) == count


def test_a_run_follows_what_it_chose_and_says_so(fresh):
    overrides = ["train.steps=10", "train.warmup_steps=auto", "train.validate_every=auto", "decode.beam=1"]
    for language in ("en", "de"):
        fresh.write(f"val.{language}", fresh.lines(f"val.{language}")[:20])
    log = fresh("run", *overrides, "teacher.model=null", "loss.nst=0", "data.test=[]").ok().err

    assert "a warm-up of 2 steps, and is validated on 20 pairs every 3 steps" in log
    assert column(fresh.output, "lr")[:3] == pytest.approx([2.5e-3, 5e-3, 5e-3])
    assert [row["step"] for row in metrics(fresh.output) if "val_bleu" in row] == [3, 6, 9, 10]


def test_a_run_that_began_with_numbers_keeps_them_unless_the_user_asks_for_auto(tmp_path):
    def settings(*overrides):
        recipe = load_task("translation/sequence-level", [f"output={tmp_path}", *overrides]).recipe
        return recipe, (recipe.train.warmup_steps, recipe.train.validate_every, recipe.data.holdout)

    assert settings()[1] == ("auto", "auto", "auto")
    earlier_recipe, _ = settings("train.warmup_steps=300", "train.validate_every=null", "data.holdout=1000")
    (tmp_path / "recipe.yaml").write_text(to_yaml(earlier_recipe))
    (tmp_path / "run.json").write_text("{}")

    assert settings()[1] == (300, None, 1000)
    assert settings("train.warmup_steps=auto", "data.holdout=7")[1] == ("auto", None, 7)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("translation/demo", [300, None, 1000]),
        ("translation/t5-3k", [300, 1000, 1000]),
        ("translation/multi30k-3k", [200, 400, 1000]),
        ("translation/multi30k-long-en-de", [500, 2000, 1000]),
        ("sweeps/teachers", [300, 2000, 1000]),
        ("vqa/xgqa-blip", [0, None, 0.125]),
        ("vqa/xgqa-translated", [100, 10000, 0.1]),
        ("lm/gsm8k-600", [0, 10000, 48]),
    ],
)
def test_a_recipe_of_published_results_keeps_its_numbers_although_its_base_has_auto(name, values):
    task = Sweep.load(name, []).base if name.startswith("sweeps/") else load_task(name)
    recipe = task.recipe
    assert [recipe.train.warmup_steps, recipe.train.validate_every, recipe.data.holdout] == values


def test_a_value_that_is_neither_a_number_nor_auto_is_refused_with_both():
    with pytest.raises(UserError, match=r"^the overrides: train.warmup_steps is '-1': .* 0, or should be 'auto'\.$"):
        load_task("translation/smoke", ["train.warmup_steps=-1"])
