"""A teacher is loaded once and in its own precision, and one that is read from a disk gives the same cache."""

import pytest
import torch
from transformers import PreTrainedModel

from tests.conftest import contents
from tests.tasks.translation.teachers import save_teacher

ON_DISK = ["cache.device_map=auto", "cache.max_host_memory=0"]


@pytest.fixture
def loaded(monkeypatch):
    """The options of each model that is loaded to run, and not only to be measured."""
    calls, load = [], PreTrainedModel.from_pretrained.__func__

    def note(kind, *arguments, **options):
        if not torch._C._len_torch_dispatch_stack():
            calls.append(options)
        return load(kind, *arguments, **options)

    monkeypatch.setattr(PreTrainedModel, "from_pretrained", classmethod(note))
    return calls


def assert_same_cache_from_a_disk(project, *overrides):
    project("cache", *overrides).ok()
    said = project("cache", *overrides, *ON_DISK, f"cache.dir={project.root / 'streamed'}").ok().err
    assert "The teacher's weights are on: disk." in said
    assert contents(project.root / "streamed") == contents(project.cache)


def text_encoder(project):
    save_teacher(project.root / "teacher", "bert", project.lines("train.en") + project.lines("train.de"), 0)
    return f"teacher.model={project.root / 'teacher'}", "data.max_pairs=40"


def test_a_text_encoder_is_loaded_once_for_both_sides_and_straight_into_bf16(fresh, loaded):
    overrides = text_encoder(fresh)
    loaded.clear()
    fresh("cache", *overrides, "teacher.precision=bf16").ok()
    assert [options["dtype"] for options in loaded] == [torch.bfloat16]


def test_a_text_encoder_on_a_disk(fresh):
    assert_same_cache_from_a_disk(fresh, *text_encoder(fresh))


def test_a_translator_on_a_disk(fresh, finished):
    teacher = [f"teacher.translator={finished.output}", "teacher.model=null", "loss.nst=0", "loss.kd=1"]
    assert_same_cache_from_a_disk(fresh, *teacher, "data.generated_weight=0", "data.max_pairs=20")


def test_a_limit_with_no_device_map_is_refused(fresh):
    fresh("cache", "cache.max_host_memory=1GB").refused("need cache.device_map=auto")
