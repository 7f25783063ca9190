"""Which trials are drawn, stopped and ranked first. Scores are made up here, and `test_sweeps.py` trains."""

import math
from statistics import median
from types import SimpleNamespace

from dkd.sweeps.ranking import ranked, ranking_table, summary
from dkd.sweeps.record import Record, Setting, Trial
from dkd.sweeps.search import Search
from dkd.sweeps.tuning import _Asha
from tests.sweeps.files import load

WIDE = ["space.loss.nst.low=0.001", "space.loss.nst.high=1000", "space.loss.nst.log=true"]


def empty():
    return Record(id="", metric="bleu", method={})


def play(sweep, score=lambda values: 1.0, record=None, trials=math.inf):
    """A score of None is a trial that ASHA stops."""
    search = Search(sweep, record := record or empty())
    while trials and (found := search.next_trial(set())):
        setting, trial = found
        earned, trials = score(setting.values), trials - 1
        trial.status, trial.scores = ("stopped", [0.0]) if earned is None else ("finished", [earned])
    return record


def tried(record, key="loss.nst"):
    return [setting.values[key] for setting in record.settings]


def test_a_grid_tries_the_recipe_first_and_nothing_twice(fresh):
    record = play(load(fresh, "space.loss.nst=[0,2,2.0,5]", "space.student.layers=[1,2]"))
    pairs = list(zip(tried(record), tried(record, "student.layers"), strict=True))
    assert pairs == [(2, 1), (0, 1), (0, 2), (2, 2), (5, 1), (5, 2)]
    assert tried(play(load(fresh, "space.loss.nst=[7,8,9]", "trials=3"))) == [2, 7, 8]


def test_values_that_do_not_go_together_are_left_out(fresh):
    record = play(load(fresh, "space.loss.nst=[0,2]", "space.loss.ce=[0,1]"))
    assert list(zip(tried(record), tried(record, "loss.ce"), strict=True)) == [(2, 1), (0, 1), (2, 0)]


def test_random_draws_follow_the_scale_and_the_keys_type(fresh):
    layers = ["space.student.layers.low=1", "space.student.layers.high=3"]
    record = play(load(fresh, "search=random", "trials=40", *WIDE, *layers))
    assert len(set(tried(record))) == 40 and all(0.001 <= value <= 1000 for value in tried(record))
    assert 0.1 < median(tried(record)) < 10
    assert set(tried(record, "student.layers")) == {1, 2, 3}


def test_a_search_ends_when_a_small_space_is_used_up(fresh):
    assert sorted(tried(play(load(fresh, "search=optuna", "trials=9", "space.loss.nst=[1,2,3]")))) == [1, 2, 3]


def miss(nst):
    return abs(math.log10(nst / 50))


def test_optuna_closes_in_on_the_best_value_and_draws_the_same_after_a_restart(fresh):
    def score(values):
        return -miss(values["loss.nst"])

    guided, blind = (load(fresh, f"search={search}", "trials=25", *WIDE) for search in ("optuna", "random"))
    whole = tried(play(guided, score))
    assert median(map(miss, whole[10:])) < median(map(miss, tried(play(blind, score))[10:])) / 2
    saved = play(guided, score, trials=9).model_dump_json()
    assert tried(play(guided, score, Record.model_validate_json(saved))) == whole


def test_with_asha_only_a_setting_that_finished_gets_its_other_seeds(fresh):
    def trials(*overrides):
        sweep = load(fresh, "space.loss.nst=[2,3]", "seeds=[5,6]", *overrides)
        record = play(sweep, lambda values: 1.0 if values["loss.nst"] == 2 else None)
        return [(trial.name, trial.seed) for _, trial in record.trials()]

    assert trials() == [("001", 5), ("001-seed6", 6), ("002", 5), ("002-seed6", 6)]
    assert trials("asha.after=1") == trials()[:3]


def setting(number, *outcomes):
    trials = [
        Trial(name=f"{number}-{seed}", seed=seed, status=status, scores=scores)
        for seed, (status, scores) in enumerate(outcomes)
    ]
    return Setting(number=number, values={"loss.nst": number}, trials=trials)


def test_asha_remembers_the_scores_from_before_a_restart(fresh):
    record = empty()
    record.settings = [
        setting(1, ("finished", [5, 6])),
        *(setting(n, ("running", []), ("running", [])) for n in (2, 3)),
    ]
    asha = _Asha(SimpleNamespace(sweep=load(fresh, "asha.after=1"), record=record))

    def verdict(name, score):
        trial = SimpleNamespace(config={"spec": SimpleNamespace(name=name)})
        return asha.on_trial_result(None, trial, {"validation": 1, "score": score})

    assert [verdict("2-0", 4), verdict("3-0", 7), verdict("3-1", 0)] == ["STOP", "CONTINUE", "CONTINUE"]


def test_settings_rank_by_the_mean_of_their_seeds_and_a_stopped_one_never_wins(tmp_path):
    record = empty()
    record.settings = [
        setting(1, ("finished", [1, 9]), ("finished", [1, 1])),
        setting(2, ("stopped", [50])),
        setting(3, ("finished", [1, 6]), ("finished", [1, 6])),
        setting(4, ("failed", [])),
        setting(5, ("finished", [1, 20]), ("failed", [])),
    ]
    assert [one.number for one in ranked(record)] == [3, 1, 5, 2, 4]
    rows = ranking_table(summary(record, tmp_path)).rows
    assert (rows[1][3:], rows[3][-1]) == ([5, math.sqrt(32), "2 finished"], "stopped after validation 1")
