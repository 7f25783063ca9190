"""Tests the training job in one process, with no launcher."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from dkd.cache.joined import JoinedReader, check_cache
from dkd.cache.reader import SplitReader
from dkd.runs.checkpoint import TrainState
from dkd.sdk.nn import precision
from dkd.sdk.student import ByTokens
from dkd.training.plan import BatchPlan
from tests.conftest import column, contents, metrics
from tests.launching import DKD, ON_CPU, launch


def saved_steps(run):
    """Returns the step of everything in the run's folder of checkpoints, so that any leftover fails a test."""
    names = [path.name for path in (run / "checkpoints").iterdir()]
    return sorted(int(name.removeprefix("step-")) for name in names)


def test_the_run_folder(finished):
    rows = metrics(finished.output)
    assert [row["step"] for row in rows] == list(range(1, 61))
    for row in rows:
        assert row["loss"] == pytest.approx(row["ce"] + 2 * row["nst"] + row["ce_reverse"] + 2 * row["nst_reverse"])
        assert min(row[key] for key in ("grad_norm", "lr", "tokens_per_second", "peak_memory_mb")) > 0
    assert [row["step"] for row in rows if "val_bleu" in row] == [30, 60]
    results = json.loads((finished.output / "results.json").read_text())
    assert (results["steps"], results["world_size"], results["zero_stage"]) == (60, 1, 2)
    assert results["scores"]["test"]["bleu"] > 10
    assert len((finished.output / "predictions/test.de.txt").read_text().splitlines()) == 37
    assert "1 rank on " in (finished.output / "train.log").read_text()
    suffixes = {path.suffix for path in finished.output.rglob("*") if path.is_file()}
    assert suffixes <= {".json", ".jsonl", ".yaml", ".txt", ".log", ".md", ".safetensors", ".gz", ""}


def test_the_trainer_equals_a_plain_pytorch_loop(cached):
    overrides = ["train.steps=15", "train.clip_norm=0.5", "train.weight_decay=0.1", "train.accumulation=2"]
    cached("train", *overrides).ok()

    task = cached.task(*overrides)
    cache = check_cache(task)
    reader = JoinedReader(cache, "train", cache.stored_fields("train"))
    plan = BatchPlan(reader.lengths(), reader.shard_samples, ByTokens(384), window=64, seed=1)
    torch.manual_seed(1)
    student = task.student_spec.build(cached.assets)
    adam = torch.optim.AdamW(student.parameters(), betas=(0.9, 0.98), weight_decay=0.1)
    for row in metrics(cached.output):
        batch = student.collator()(reader.read([pick.row for pick in plan.batch(row["step"])]))
        sums = student(batch)
        sentences = len(plan.batch(row["step"]))
        loss = sums["ce"] / len(batch[0].labels) + 2 * sums["nst"] / sentences
        loss += sums["ce_reverse"] / len(batch[1].labels) + 2 * sums["nst_reverse"] / sentences
        adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(student.parameters(), 0.5)
        adam.param_groups[0]["lr"] = 5e-3 * min(1, row["step"] / 10)
        adam.step()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), abs=1e-4)
        assert norm > 0.5


@pytest.mark.parametrize("workers", [0, 3])
def test_more_loader_workers_give_the_same_steps(cached, finished, workers):
    cached("train", f"train.workers={workers}", "train.steps=35").ok()
    assert column(cached.output, "loss") == column(finished.output, "loss")[:35]


def test_a_loader_works_with_a_temporary_folder_that_is_too_long_for_a_socket(cached):
    scratch = cached.root / ("long" * 25)
    scratch.mkdir()
    launch(
        [*DKD, "train", *cached.arguments("train.steps=2", "timeouts.stall=120")], ON_CPU | {"TMPDIR": str(scratch)}
    ).ok()


def test_a_resume_late_in_an_epoch_reads_no_earlier_batch(cached, monkeypatch):
    cached("train", "train.steps=20").ok()
    reads = []
    read = SplitReader.read

    def recording_read(reader, rows, *arguments):
        reads.append(list(rows))
        return read(reader, rows, *arguments)

    monkeypatch.setattr(SplitReader, "read", recording_read)
    cached("train", "train.steps=22", "train.workers=0").ok()
    assert set(column(cached.output, "epoch")) == {1}
    assert len({tuple(rows) for rows in reads}) == 5  # The two scored splits, the timed batch, and steps 21 and 22.


def test_a_finished_run_does_nothing(trained):
    before = contents(trained.output)
    outcome = trained("train", "--json")
    assert "nothing to do" in outcome.err
    assert outcome.json == json.loads(before["results.json"])
    assert contents(trained.output) == before


def test_given_more_steps_a_finished_run_follows_the_new_schedule(cached):
    cached("train", "train.schedule=linear", "train.steps=20").ok()
    outcome = cached("train", "train.schedule=linear", "train.steps=30", "--json")
    assert "follows the new schedule" in outcome.err
    assert outcome.json["steps"] == 30
    assert column(cached.output, "step") == list(range(1, 31))
    assert column(cached.output, "lr")[19:21] == pytest.approx([5e-3 * 0.1, 5e-3 * 0.5])


def test_a_resume_drops_the_lines_after_its_checkpoint_and_a_torn_one(trained, finished):
    (trained.output / "results.json").unlink()
    (trained.output / "checkpoints/step-00000060").rename(trained.output / "checkpoints/.step-00000060.partial")
    with (trained.output / "metrics.jsonl").open("a") as file:
        file.write('{"step": 61, "lo')
    assert "Resuming after step 40" in trained("train").ok().err
    assert column(trained.output, "loss") == column(finished.output, "loss")
    assert contents(trained.output / "checkpoints") == contents(finished.output / "checkpoints")


def test_a_finished_run_without_its_checkpoints_is_not_trained_over(trained):
    shutil.rmtree(trained.output / "checkpoints")
    before = contents(trained.output)
    assert "nothing to do" in trained("train").ok().err
    trained("train", "train.steps=70").refused("checkpoint to resume from is gone")
    assert contents(trained.output) == before


def test_a_resume_whose_best_checkpoint_is_gone_chooses_afresh(trained):
    (trained.output / "results.json").unlink()
    shutil.rmtree(trained.output / "model")
    for step in (30, 60):
        shutil.rmtree(trained.output / f"checkpoints/step-{step:08d}")
    outcome = trained("train", "train.steps=41", "--json")
    assert "step-00000030, is gone" in outcome.err
    assert outcome.json["best_step"] == 41


@pytest.mark.parametrize("has_results", [False, True])
def test_a_missing_export_is_made_again_without_training(trained, finished, has_results):
    if not has_results:
        (trained.output / "results.json").unlink()
    shutil.rmtree(trained.output / "model")
    trained("train").ok()
    assert metrics(trained.output) == metrics(finished.output)
    assert contents(trained.output / "model") == contents(finished.output / "model")


def test_it_stops_early_and_exports_the_best_checkpoint(cached, monkeypatch):
    scores = iter([1.0, 5.0, 4.0, 3.0, 2.0])
    monkeypatch.setattr(type(cached.task().metrics_spec), "score", lambda *_: {"bleu": next(scores, 0.0)})
    overrides = ["train.validate_every=3", "train.patience=3", "train.checkpoint_every=2", "train.keep_checkpoints=2"]
    results = cached("train", *overrides, "--json").json
    assert (results["steps"], results["best_step"], results["stopped_early"]) == (15, 6, True)
    assert saved_steps(cached.output) == [6, 14, 15]
    best = load_file(cached.output / "checkpoints/step-00000006/weights.safetensors")
    for name, tensor in load_file(cached.output / "model/model.safetensors").items():
        assert torch.equal(tensor, best[f"translator.{name}"])
    assert "nothing to do" in cached("train", *overrides).err


def test_a_tie_is_no_improvement_but_the_later_weights_are_kept():
    standing = TrainState()
    for standing.step, score in enumerate([2.0, 2.0, 1.0], 1):
        standing.record(score)
    assert (standing.best_step, standing.validations_since_best) == (2, 2)


def test_epochs_and_the_logging_interval(cached):
    cached("train", "train.epochs=2", "train.validate_every=null", "train.log_every=20").ok()
    first, second = (row["step"] for row in metrics(cached.output) if "val_bleu" in row)
    assert second == 2 * first
    assert column(cached.output, "step") == sorted({1, first, second, *range(20, second, 20)})


@pytest.mark.parametrize(
    "change", ["loss.nst=3", "seed=2", "student.layers=2", "train.lr=0.001", "train.batch_tokens=99"]
)
def test_another_recipes_run_is_refused_and_left_alone(trained, change):
    before = contents(trained.output)
    trained("train", change).refused("another recipe's run", change.partition("=")[0], "Set output")
    assert contents(trained.output) == before


def test_a_run_is_bound_to_its_caches_content(trained):
    trained.write("train.de", ["Anders.", *trained.lines("train.de")[1:]])
    trained("run", f"cache.dir={trained.root / 'other'}").refused("another corpus", "train.de has changed")


def test_a_folder_with_a_users_own_files_is_refused(cached):
    (cached.output / "model").mkdir(parents=True)
    cached("train").refused("has its own model")


def test_a_term_whose_field_the_cache_lacks_is_refused_before_step_1(fresh):
    fresh("cache", "cache.store=text").ok()
    fresh("train", "cache.store=text").refused("loss.nst=2.0 needs the teacher's outputs", "loss.nst=0")
    assert not fresh.output.exists()
    fresh("train", "cache.store=text", "loss.nst=0", "train.steps=2").ok()


@pytest.mark.parametrize(
    ("overrides", "terms"),
    [
        (["loss.nst=0", "student.bidirectional=false", "student.nst_head=true"], {"ce"}),
        (["student.bidirectional=false"], {"ce", "nst"}),
        (["loss.ce=0", "student.nst_head=true"], {"nst", "nst_reverse"}),
    ],
)
def test_a_weight_of_0_turns_its_term_off(cached, overrides, terms):
    cached("train", "train.steps=3", "train.zero_stage=3", *overrides).ok()
    assert metrics(cached.output)[0].keys() & {"ce", "nst", "ce_reverse", "nst_reverse"} == terms


@pytest.fixture
def fp16_anywhere(monkeypatch):
    """Allows fp16 on a CPU, which emulates it too slowly for use but well enough to run DeepSpeed's loss scaling."""
    from deepspeed.accelerator import get_accelerator

    monkeypatch.setattr(type(get_accelerator()), "is_fp16_supported", lambda _: True)
    monkeypatch.setattr("dkd.training.job.choose_precision", lambda requested, _: requested)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("half", ["bf16", "fp16"])
def test_half_precision_stays_close_to_fp32_across_a_resume(cached, finished, fp16_anywhere, half, stage):
    for steps in (4, 10):
        cached("train", f"train.precision={half}", f"train.zero_stage={stage}", f"train.steps={steps}").ok()
    assert column(cached.output, "loss") != column(finished.output, "loss")[:10]
    rounding = 2 * torch.finfo(precision.DTYPES[half]).eps
    assert column(cached.output, "loss") == pytest.approx(column(finished.output, "loss")[:10], rel=rounding)
    assert column(cached.output, "grad_norm") == pytest.approx(column(finished.output, "grad_norm")[:10], rel=0.05)
    assert (
        json.loads((cached.output / "checkpoints/step-00000010/state.json").read_text())["optimizer"]["updates"] == 10
    )


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_fp16_skips_updates_that_overflow_until_its_scale_can_fall_no_more(cached, fp16_anywhere, stage):
    overrides = ["train.precision=fp16", f"train.zero_stage={stage}"]
    for steps in (1, 14):
        cached("train", *overrides, "loss.ce=30", f"train.steps={steps}").ok()
    norms = column(cached.output, "grad_norm")
    assert norms[0] is None and norms[-1] > 0
    counters = json.loads((cached.output / "checkpoints/step-00000014/state.json").read_text())["optimizer"]
    assert counters["updates"] == 14 - norms.count(None)
    assert counters["loss_scale"] < 2**16
    hopeless = cached("train", *overrides, "loss.ce=1e12", "output=hopeless")
    assert (hopeless.code, "gradient norm inf" in hopeless.err) == (1, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_fp16_needs_a_gpu(cached):
    cached("train", "train.precision=fp16").refused("needs a GPU")


def test_a_zero_3_run_leaves_torch_as_it_was_for_the_next(cached):
    cached("train", "train.steps=1", "train.zero_stage=3").ok()
    assert torch.nn.functional.linear is torch._C._nn.linear
