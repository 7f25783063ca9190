"""A run that starts from another's weights is not scored on what those were trained on."""

import json
import shutil

from tests.faults.jobs import new_project

ONE_STEP = "train.steps=1"


def repeat_training_pairs(project, split, count):
    """Adds the first training pairs to a scored split."""
    for language in ("en", "de"):
        name = f"{split}.{language}"
        project.write(name, project.lines(name) + project.lines(f"train.{language}")[:count])


def test_a_test_set_that_was_trained_on_is_refused_unless_overlap_is_allowed(trained):
    start = [ONE_STEP, f"train.start_from={trained.output}"]
    repeat_training_pairs(trained, "test", 1)
    trained("run", *start, "output=new").refused("on 1 of the", "examples in test", trained.output)

    trained("run", *start, "output=allowed", "data.exclude_overlap=false").ok()
    trained("run", ONE_STEP, "train.start_from=allowed", "output=new").refused("examples in test", "allowed")


def test_the_run_that_the_earlier_one_started_from_counts_too(trained):
    # The second run's corpus lacks the pair that the third is tested on.
    corpus = {language: trained.lines(f"train.{language}") for language in ("en", "de")}
    pairs = list(zip(corpus["en"], corpus["de"], strict=True))
    other_pairs = [pair for pair in pairs if pair[0] != pairs[0][0] and pair[1] != pairs[0][1]]
    for side, language in enumerate(corpus):
        trained.write(f"train.{language}", [pair[side] for pair in other_pairs])
    trained("run", ONE_STEP, f"train.start_from={trained.output}", "output=second").ok()

    for language, lines in corpus.items():
        trained.write(f"test.{language}", lines[:1])
    third = [ONE_STEP, "train.start_from=second", "output=third"]
    trained("run", *third).refused("on 1 of the 1 examples in test", trained.output)

    shutil.rmtree(trained.output)
    assert f"{trained.output} or its cache is gone" in trained("run", *third).ok().err


def test_a_few_validation_examples_are_counted_and_more_are_refused(trained):
    start = [ONE_STEP, f"train.start_from={trained.output}"]
    repeat_training_pairs(trained, "val", 1)
    assert "on 1 of the" in trained("run", *start, "output=new").ok().err

    repeat_training_pairs(trained, "val", 20)
    trained("run", *start, "output=other").refused("on 21 of the", "examples in val")


def test_a_language_run_is_refused_another_rule_for_its_holdout(tmp_path):
    project = new_project("lm", tmp_path / "project")
    small = [ONE_STEP, "data.max_examples=16", "data.max_scored=2", "loss.kl=0"]
    project("run", *small, "data.holdout=2").ok()
    start = [*small, f"train.start_from={project.output}", "output=new"]
    project("run", *start, "data.holdout=2", "data.holdout_by=first").refused("examples in val", "by the same rule")


def test_a_vqa_run_knows_the_images_that_the_run_before_was_trained_on(tmp_path):
    project = new_project("vqa", tmp_path / "project")
    english = [ONE_STEP, "data.languages=en", "data.zero_shot=[]"]
    project("run", *english).ok()
    start = [*english, f"train.start_from={project.output}", "output=new"]
    project("run", *start, "data.holdout=0.5").refused("examples in val")

    earlier_images = json.loads((project.output / "model/trained_images.json").read_text())
    rows = [row for row in project.rows("train.en.jsonl") if str(row["image"]) != earlier_images[0]]
    assert len(rows) < len(project.rows("train.en.jsonl"))
    project.write_rows("train.en.jsonl", rows)
    project("run", *start).ok()
    assert json.loads((tmp_path / "new/model/trained_images.json").read_text()) == earlier_images
