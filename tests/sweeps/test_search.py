"""Checks which trials are drawn, stopped and ranked first. Scores are made up here, and `test_sweeps.py` trains."""

import math
from statistics import median
from types import SimpleNamespace

from dkd.sweeps.ranking import rank_settings, ranking_table, sweep_results
from dkd.sweeps.record import Setting, SweepRecord, Trial
from dkd.sweeps.search import Search
from dkd.sweeps.tuning import _Asha
from tests.sweeps.files import load_sweep

WIDE = ["space.loss.nst.low=0.001", "space.loss.nst.high=1000", "space.loss.nst.log=true"]


def empty_record():
    return SweepRecord(id="", folder=None, metric="bleu", sign=1, method={})


def play(sweep, score=lambda values: 1.0, record=None, trials=math.inf):
    """Runs at most so many `trials` of a search with made-up scores, and returns the record.

    `score` maps a setting's values to its score, or to None for a trial that ASHA stops.
    """
    record = record or empty_record()
    search = Search(sweep, record)
    while trials > 0:
        next_trial = search.next_trial(set())
        if next_trial is None:
            break
        setting, trial = next_trial
        trial_score = score(setting.values)
        if trial_score is None:
            trial.status = "stopped"
            trial.scores = [0.0]
        else:
            trial.status = "finished"
            trial.scores = [trial_score]
        trials -= 1
    return record


def values_tried(record, key="loss.nst"):
    """Returns the value of a key in each setting, in the order of the search."""
    return [setting.values[key] for setting in record.settings]


def test_a_grid_tries_the_recipe_first_and_nothing_twice(fresh):
    record = play(load_sweep(fresh, "space.loss.nst=[0,2,2.0,5]", "space.student.layers=[1,2]"))
    pairs = list(zip(values_tried(record), values_tried(record, "student.layers"), strict=True))
    assert pairs == [(2, 1), (0, 1), (0, 2), (2, 2), (5, 1), (5, 2)]
    assert values_tried(play(load_sweep(fresh, "space.loss.nst=[7,8,9]", "trials=3"))) == [2, 7, 8]


def test_values_that_do_not_go_together_are_left_out(fresh):
    record = play(load_sweep(fresh, "space.loss.nst=[0,2]", "space.loss.ce=[0,1]"))
    assert list(zip(values_tried(record), values_tried(record, "loss.ce"), strict=True)) == [(2, 1), (0, 1), (2, 0)]


def test_random_draws_follow_the_scale_and_the_keys_type(fresh):
    layers = ["space.student.layers.low=1", "space.student.layers.high=3"]
    record = play(load_sweep(fresh, "search=random", "trials=40", *WIDE, *layers))
    assert len(set(values_tried(record))) == 40 and all(0.001 <= value <= 1000 for value in values_tried(record))
    assert 0.1 < median(values_tried(record)) < 10
    assert set(values_tried(record, "student.layers")) == {1, 2, 3}


def test_a_search_ends_when_a_small_space_is_used_up(fresh):
    assert sorted(values_tried(play(load_sweep(fresh, "search=optuna", "trials=9", "space.loss.nst=[1,2,3]")))) == [
        1,
        2,
        3,
    ]


def distance_from_best(nst):
    """Returns how many orders of magnitude a weight is from the best one, 50."""
    return abs(math.log10(nst / 50))


def test_optuna_closes_in_on_the_best_value_and_draws_the_same_after_a_restart(fresh):
    def score(values):
        return -distance_from_best(values["loss.nst"])

    guided, blind = (load_sweep(fresh, f"search={search}", "trials=25", *WIDE) for search in ("optuna", "random"))
    whole = values_tried(play(guided, score))
    assert (
        median(map(distance_from_best, whole[10:]))
        < median(map(distance_from_best, values_tried(play(blind, score))[10:])) / 2
    )
    saved = play(guided, score, trials=9).model_dump_json()
    assert values_tried(play(guided, score, SweepRecord.model_validate_json(saved))) == whole


def test_with_asha_only_a_setting_that_finished_gets_its_other_seeds(fresh):
    def trials(*overrides):
        sweep = load_sweep(fresh, "space.loss.nst=[2,3]", "seeds=[5,6]", *overrides)
        record = play(sweep, lambda values: 1.0 if values["loss.nst"] == 2 else None)
        return [(trial.name, trial.seed) for _, trial in record.trials()]

    assert trials() == [("001", 5), ("001-seed6", 6), ("002", 5), ("002-seed6", 6)]
    assert trials("asha.after=1") == trials()[:3]


def make_setting(setting_number, *outcomes):
    """Returns a setting with a trial for each outcome, which is a status and a list of scores."""
    trials = [
        Trial(name=f"{setting_number}-{seed}", seed=seed, status=status, scores=scores)
        for seed, (status, scores) in enumerate(outcomes)
    ]
    return Setting(number=setting_number, values={"loss.nst": setting_number}, trials=trials)


def test_asha_remembers_the_scores_from_before_a_restart(fresh):
    record = empty_record()
    record.settings = [
        make_setting(1, ("finished", [5, 6])),
        *(make_setting(n, ("running", []), ("running", [])) for n in (2, 3)),
    ]
    asha = _Asha(SimpleNamespace(sweep=load_sweep(fresh, "asha.after=1"), record=record))

    def verdict(name, score):
        trial = SimpleNamespace(config={"spec": SimpleNamespace(name=name)})
        return asha.on_trial_result(None, trial, {"validation": 1, "score": score})

    assert [verdict("2-0", 4), verdict("3-0", 7), verdict("3-1", 0)] == ["STOP", "CONTINUE", "CONTINUE"]


def test_settings_rank_by_the_mean_of_their_seeds_and_a_stopped_one_never_wins(tmp_path):
    record = empty_record()
    record.settings = [
        make_setting(1, ("finished", [1, 9]), ("finished", [1, 1])),
        make_setting(2, ("stopped", [50])),
        make_setting(3, ("finished", [1, 6]), ("finished", [1, 6])),
        make_setting(4, ("failed", [])),
        make_setting(5, ("finished", [1, 20]), ("failed", [])),
    ]
    assert [setting.number for setting in rank_settings(record)] == [3, 1, 5, 2, 4]
    rows = ranking_table(sweep_results(record, tmp_path)).rows
    assert (rows[1][3:], rows[3][-1]) == ([5, math.sqrt(32), "2 finished"], "stopped after validation 1")
