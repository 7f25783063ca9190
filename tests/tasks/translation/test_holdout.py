"""Without a validation file, pairs are held out by a hash, and reach training in no other way."""

import hashlib
import json

import yaml

from dkd.cache.joined import check_cache
from dkd.training.leakage import overlapping_rows
from dkd.translate.seq2seq import Seq2Seq
from tests.conftest import column
from tests.tasks.translation import test_translators
from tests.tasks.translation.test_layouts import TRAIN, data_of, pairs_of, sides, write


def without_validation(project, pairs):
    """Gives the project these training pairs, and no validation split."""
    for path in project.data.glob("val.*"):
        path.unlink()
    write(sides("train", pairs), project.data)


def trained_pairs(task):
    """Returns the pairs of the task's cache that are in its batches."""
    left_out = set(overlapping_rows(task, check_cache(task)).tolist())
    return [pair for row, pair in enumerate(test_translators.pairs_of(task)) if row not in left_out]


def training_shards(cache):
    """Returns the inodes of the shards in all versions of a cache, but those of the scored splits."""
    return {path.stat().st_ino for path in cache.rglob("*.tar") if not path.parent.name.startswith("records.")}


def test_the_held_out_pairs_are_those_that_released_runs_had():
    def released_digest(pair):
        line = json.dumps({"source": pair[0], "target": pair[1]}) + "\n"
        return hashlib.sha256(line.encode()).hexdigest()

    write(sides("train", TRAIN))
    assert pairs_of(data_of(), "val") == sorted(TRAIN, key=released_digest)[:5]
    assert pairs_of(data_of("data.holdout=2"), "val") == sorted(TRAIN, key=released_digest)[:2]


def test_no_generated_or_reversed_pair_gives_a_held_out_sentence_away(fresh, finished):
    pairs = pairs_of(fresh.task().data_spec, "train")
    # Each pair is a paragraph of two sentences, which a document has one by one.
    paragraphs = [
        (f"{one[0]} {two[0]}", f"{one[1]} {two[1]}") for one, two in zip(pairs[:40], pairs[40:], strict=False)
    ]
    without_validation(fresh, paragraphs)
    write(sides("swapped", [pair[::-1] for pair in paragraphs]), fresh.data)
    fresh.write("book.txt", [source for source, _ in paragraphs])
    fresh.write("buch.txt", [target for _, target in paragraphs])
    texts = ["data.corpora.swapped=1", "data.monolingual=book", "data.back_translate=buch,train", "data.max_tokens=99"]
    overrides = [*test_translators.NO_ENCODER, f"teacher.translator={finished.output}", *texts]
    fresh("cache", *overrides).ok()

    held_out = pairs_of(fresh.task(*overrides).data_spec, "val")
    secrets = {side for pair in held_out for side in pair}
    for index in map(paragraphs.index, held_out):
        secrets.update(pairs[index], pairs[40 + index])
    assert len(secrets) == 12

    def leaks(*more):
        return secrets.intersection(side for pair in trained_pairs(fresh.task(*overrides, *more)) for side in pair)

    assert not leaks()
    assert len(leaks("data.overlap_by=side")) > 8
    assert len(trained_pairs(fresh.task(*overrides))) > 200


def test_another_holdout_runs_no_teacher_and_rewrites_only_the_validation_records(fresh, finished, monkeypatch):
    without_validation(fresh, pairs_of(fresh.task().data_spec, "train")[:60])
    overrides = [f"teacher.translator={finished.output}", "teacher.beam=1", "loss.kd=1", "decode.beam=1"]
    overrides += ["cache.teacher_records=0"]  # The table would need its translation of the newly held-out line.
    fresh("cache", *overrides, "data.holdout=2").ok()
    shards = training_shards(fresh.cache)

    monkeypatch.delattr(Seq2Seq, "search")
    monkeypatch.delattr(Seq2Seq, "load")
    assert fresh("run", *overrides, "data.holdout=3", "train.steps=1", "--json").json["held_out_examples"] > 3
    assert len((fresh.output / "predictions/val.de.txt").read_text().splitlines()) == 3
    assert len(shards) == 5 and training_shards(fresh.cache) == shards


def test_a_released_run_that_held_out_beside_a_dev_file_still_does(fresh):
    for path in list(fresh.data.glob("val.*")):
        path.rename(path.with_stem("dev"))
    fresh("run", "train.steps=2", "decode.beam=1", "data.layout=plain", "data.overlap_by=side").ok()
    recipe = yaml.safe_load((fresh.output / "recipe.yaml").read_text())
    for key in ("layout", "overlap_by", "hub", "revision", "subset", "files"):  # No release had these.
        del recipe["data"][key]
    (fresh.output / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    assert fresh("run", "train.steps=4", "decode.beam=1", "--json").json["held_out_examples"] == 30
    assert column(fresh.output, "step") == [1, 2, 3, 4]
    assert len(pairs_of(fresh.task("output=new").data_spec, "val")) == len(fresh.lines("dev.en")) == 31
