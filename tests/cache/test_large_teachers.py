"""A teacher is loaded once and in its own precision, and one that is read from a disk gives the same cache."""

import pytest
import torch
from transformers import PreTrainedModel

from tests.conftest import contents
from tests.tasks.translation.teachers import save_teacher

ON_DISK = ["cache.device_map=auto", "cache.max_host_memory=0"]


@pytest.fixture
def load_options(monkeypatch):
    """Collects the options of each model that is loaded to run, and not only to be measured."""
    calls = []
    load = PreTrainedModel.from_pretrained.__func__

    def note_options_and_load(model_class, *arguments, **options):
        is_only_measured = torch._C._len_torch_dispatch_stack() > 0
        if not is_only_measured:
            calls.append(options)
        return load(model_class, *arguments, **options)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(note_options_and_load))
    return calls


def assert_same_cache_from_a_disk(project, *overrides):
    """Builds the cache with the teacher in memory and again with it on the disk, and compares the bytes."""
    project("cache", *overrides).ok()
    second_cache = [f"cache.dir={project.root / 'streamed'}", "cache.reuse=false"]
    stderr = project("cache", *overrides, *ON_DISK, *second_cache).ok().err
    assert "The teacher's weights are on: disk." in stderr
    assert contents(project.root / "streamed") == contents(project.cache)


def save_text_encoder(project):
    """Saves a tiny BERT, and returns the overrides that make it the teacher."""
    save_teacher(project.root / "teacher", "bert", project.lines("train.en") + project.lines("train.de"), 0)
    return f"teacher.model={project.root / 'teacher'}", "data.max_pairs=40"


def test_a_text_encoder_is_loaded_once_for_both_sides_and_straight_into_bf16(fresh, load_options):
    overrides = save_text_encoder(fresh)
    load_options.clear()
    fresh("cache", *overrides, "teacher.precision=bf16").ok()
    assert [options["dtype"] for options in load_options] == [torch.bfloat16]


def test_a_text_encoder_on_a_disk(fresh):
    assert_same_cache_from_a_disk(fresh, *save_text_encoder(fresh))


def test_a_translator_on_a_disk(fresh, finished):
    teacher = [f"teacher.translator={finished.output}", "teacher.model=null", "loss.nst=0", "loss.kd=1"]
    assert_same_cache_from_a_disk(fresh, *teacher, "data.generated_weight=0", "data.max_pairs=20")


def test_a_limit_with_no_device_map_is_refused(fresh):
    fresh("cache", "cache.max_host_memory=1GB").refused("need cache.device_map=auto")
