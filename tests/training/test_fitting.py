"""Compares the estimate of a run's memory with the students that are really built."""

import json

import pytest
import torch
from speed import passes
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dkd.sdk.nn.layers import enable_checkpointing
from dkd.sdk.student import ParameterCount, StudentSpec
from dkd.tasks.lm.memory import layer_bytes_per_token
from dkd.tasks.translation.models.spec import TranslationStudentSpec
from tests.conftest import dkd
from tests.faults.jobs import new_project

CPU = torch.device("cpu")
HUGE = ["student.width=16384", "student.layers=80", "student.feed_forward=65536"]
WIDE = {
    "translation": ["student.width=128", "student.feed_forward=512", "student.layers=3"],
    "vqa": ["teacher.seeded.width=256", "teacher.seeded.feed_forward=1024", "teacher.seeded.cross_layers=3"],
    "blip": ["student.blip.bridge_width=128"],
    "lm": [],
}


@pytest.mark.parametrize("name", ["vqa", "blip", "lm"])
def test_the_count_of_parameters_is_near_the_students(tmp_path, name):
    project = new_project(name, tmp_path)
    project("cache", *WIDE[name]).ok()
    task = project.task(*WIDE[name])
    parameters = list(passes.steps_of(task).student.parameters())
    count = task.student_spec.parameter_count()
    assert sum(count) == pytest.approx(sum(parameter.numel() for parameter in parameters), rel=0.15)
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    assert count.trained == pytest.approx(trained, rel=0.3)


@pytest.mark.parametrize("name", ["translation", "lm"])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(tmp_path, monkeypatch, name):
    for owner in ("dkd.api", "dkd.tasks.translation.models.spec"):
        monkeypatch.setattr(f"{owner}.output_layer_bytes", lambda *_, **__: 0)
    project = new_project(name, tmp_path)
    project("cache", *WIDE[name]).ok()
    steps = passes.steps_of(project.task(*WIDE[name]), has_fixed_shapes=False)
    weights = {parameter.untyped_storage().data_ptr() for parameter in steps.student.parameters()}

    def saved_bytes():
        """Returns the bytes that autograd keeps for one backward pass, apart from the weights."""
        saved_tensors = []

        def record(tensor):
            saved_tensors.append(tensor)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
            steps.student.train()(steps.read(1).micro_batches[0].batch)
        storages = [tensor.untyped_storage() for tensor in saved_tensors]
        size_by_address = {storage.data_ptr(): storage.nbytes() for storage in storages}
        return sum(size for address, size in size_by_address.items() if address not in weights)

    def estimate(*overrides, shares=1):
        return project.task(*WIDE[name], *overrides).student_spec.activation_bytes(shares, torch.float32, CPU)

    assert 0.8 < estimate() / saved_bytes() < 1.6
    assert estimate(shares=2) < 0.7 * estimate()
    enable_checkpointing(steps.student)
    assert saved_bytes() < estimate("train.activation_checkpointing=true") < 0.8 * estimate()


def test_a_student_that_cannot_fit_is_refused_before_the_teacher_runs(fresh):
    fresh("run", *HUGE).refused("cannot fit", "the teacher was not run", "train.zero_stage=3")
    assert not fresh.cache.exists()


def test_activations_that_cannot_fit_are_refused_too(tmp_path, monkeypatch):
    project = new_project("lm", tmp_path)
    project.write_rows("train.jsonl", [{"text": f"{index} " * 400} for index in range(300)])
    monkeypatch.setattr("dkd.training.memory.total_host_memory", lambda: 1_000_000_000)
    project("run", "train.batch_tokens=400000").refused("cannot fit", "for activations", "train.accumulation=2")
    assert not project.cache.exists()


@pytest.mark.parametrize(
    ("name", "key"), [("translation", "batch_tokens"), ("lm", "batch_tokens"), ("vqa", "batch_size")]
)
def test_a_huge_batch_that_the_corpus_does_not_fill_is_not_refused(tmp_path, name, key):
    new_project(name, tmp_path)("run", f"train.{key}=100000000", "train.steps=1").ok()


def test_a_cache_job_alone_warns_and_goes_on_since_other_ranks_may_train(fresh):
    assert "too large to train on these ranks" in fresh("cache", *HUGE).ok().err


def test_the_doctor_counts_activations(fresh):
    summary = json.loads(dkd("doctor", *fresh.arguments(), "--json").out)["memory"]["found"]
    assert "for activations" in summary and "before activations" not in summary


def test_a_cpu_builds_the_cache_of_a_student_that_needs_a_gpu(fresh):
    fresh("cache", "train.precision=fp16").ok()


def test_a_guess_at_the_size_of_an_outside_tasks_student_only_warns(fresh, monkeypatch):
    monkeypatch.setattr(TranslationStudentSpec, "parameter_count", lambda _: ParameterCount(10**12))
    monkeypatch.setattr(TranslationStudentSpec, "activation_bytes", StudentSpec.activation_bytes)
    assert "too large to train" in fresh("run", "train.steps=1").ok().err


def test_every_causal_family_has_an_estimate_of_its_layers():
    estimated = 0
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            config = CONFIG_MAPPING[family]().get_text_config()
        except Exception:  # A few have no defaults.
            continue
        if hasattr(config, "hidden_size"):
            assert layer_bytes_per_token(config, 2) > 16 * config.hidden_size, family
            estimated += 1
    assert estimated > 150
