import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModel, AutoTokenizer

from dkd.cache.inspection import read_columns
from dkd.cache.joined import CacheColumns, JoinedReader, check_cache
from dkd.sdk.models import hub
from dkd.tasks.translation.models.vocabulary import Vocabulary, align
from tests.conftest import column, contents
from tests.tasks.translation.paper import papers_nst
from tests.tasks.translation.teachers import save_teacher


@pytest.fixture
def small(fresh):
    """Gives a project with a short corpus, whose first pair has tokens that a teacher drops or does not know."""
    fresh.write("train.en", ["A man\u200b - 3.5 years old - waits\u200d.", *fresh.lines("train.en")[:60]])
    fresh.write("train.de", ["Ein Mann (3,5 Jahre) wartet ...", *fresh.lines("train.de")[:60]])
    return fresh


class LiveTeacher:
    """A tiny text encoder that is saved in a project, and also run directly, to show what a cache should hold."""

    def __init__(self, project, family="bert", name="teacher", seed=0):
        self.project = project
        self.folder = project.root / name
        self.override = f"teacher.model={self.folder}"

        lines = project.lines("train.en") + project.lines("train.de")
        self.token_states = save_teacher(self.folder, family, lines, seed)
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    def aligned_states(self, sample, side):
        """Returns the states of a sentence's tokens that line up with the student's."""
        text = sample.record[side]
        student_tokenizer = Vocabulary.load(self.project.cache / "pairs/assets").tokenizer
        alignment = align(student_tokenizer.encode(text), self.tokenizer.encode(text))
        return self.token_states(text)[list(alignment.values())]


def samples_of(project):
    """Reads every training sample of the project's cache, with all of its columns joined."""
    cache = CacheColumns(project.cache, read_columns(project.cache))
    reader = JoinedReader(cache, "train", cache.stored_fields("train"))
    return reader.read(range(len(reader)))


@pytest.mark.parametrize("family", ["bert", "distilbert", "xlm-roberta", "roberta", "t5", "clip"])
def test_the_cache_holds_what_the_stock_teacher_gives_and_a_student_learns_from_it(small, family):
    teacher = LiveTeacher(small, family)
    small(
        "run",
        teacher.override,
        "cache.dtype=float32",
        "data.max_tokens=70",
        "train.steps=3",
        "teacher.encoder_only=true",
    ).ok()
    assert len(samples_of(small)) == 61
    for sample in samples_of(small):
        for side in ("source", "target"):
            states = teacher.token_states(sample.record[side])
            np.testing.assert_allclose(sample.arrays[f"{side}_embeddings"], states, atol=1e-5)
            positions = sample.record.get(f"{side}_teacher_positions", slice(None))
            assert torch.equal(states[positions], teacher.aligned_states(sample, side))
    aligned_tokens = sum(len(teacher.aligned_states(sample, "source")) for sample in samples_of(small))
    assert aligned_tokens > 0.85 * sum(
        len(teacher.token_states(sample.record["source"])) for sample in samples_of(small)
    )
    assert all(0 < nst < 2 for nst in column(small.output, "nst"))


@pytest.mark.parametrize("store", ["embeddings", "matrices"])
def test_a_float32_cache_gives_the_same_loss_as_the_live_teacher(small, store):
    teacher = LiveTeacher(small, "distilbert")
    overrides = [teacher.override, "cache.dtype=float32", f"cache.store={store}"]
    small("cache", *overrides).ok()
    task = small.task(*overrides)
    samples = samples_of(small)[:6]
    student = task.student_spec.build(small.assets)
    sums = student(student.collator()(samples))
    expected = dict.fromkeys(["ce", "nst", "ce_reverse", "nst_reverse"], 0)

    tokenizer = student.predictor().tokenizer
    assert samples[0].record["source_unaligned"]
    for sample in samples:
        for x, y, language, suffix in [("source", "target", "de", ""), ("target", "source", "en", "_reverse")]:
            ids, labels = (tokenizer(sample.record[side]).input_ids for side in (x, y))
            start = tokenizer.convert_tokens_to_ids(f"<2{language}>")
            output = student.translator(torch.tensor([ids]), decoder_input_ids=torch.tensor([[start, *labels[1:-1]]]))
            expected["ce" + suffix] += torch.nn.functional.cross_entropy(
                output.logits[0], torch.tensor(labels[1:]), label_smoothing=0.1, reduction="sum"
            )
            shared = [position not in sample.record[f"{x}_unaligned"] for position in range(len(ids))]
            expected["nst" + suffix] += papers_nst(
                output.encoder_last_hidden_state[0, shared], teacher.aligned_states(sample, x)
            )
    assert {k: v.item() for k, v in sums.items()} == pytest.approx({k: v.item() for k, v in expected.items()}, rel=1e-5)


@pytest.mark.parametrize("store", ["embeddings", "matrices"])
def test_a_student_with_larger_tokens_than_the_teachers_gets_the_states_that_line_up(small, store):
    teacher = LiveTeacher(small)
    overrides = [teacher.override, "cache.dtype=float32", f"cache.store={store}", "student.vocabulary_size=600"]
    small("cache", *overrides).ok()
    task = small.task(*overrides)
    student = task.student_spec.build(check_cache(task).assets)
    samples = samples_of(small)[:20]

    expected = 0
    merged_count = 0
    for sample in samples:
        text = sample.record["source"]
        encoding = student.vocabulary.tokenizer.encode(text)
        alignment = align(encoding, teacher.tokenizer.encode(text))
        merged_count += len(alignment) < len(teacher.tokenizer.encode(text))
        states = student.translator.model.encoder(torch.tensor([encoding.ids])).last_hidden_state[0]
        expected += papers_nst(states[list(alignment)], teacher.token_states(text)[list(alignment.values())]).item()
    assert merged_count > 10
    assert student(student.collator()(samples))["nst"].item() == pytest.approx(expected, rel=1e-5)


def test_the_embedding_starts_from_the_principal_axes_of_another_models(small):
    teacher = LiveTeacher(small)
    embedding = LiveTeacher(small, name="embedding", seed=1)
    overrides = [teacher.override, f"teacher.embedding={embedding.folder}", "student.width=8"]
    small("cache", *overrides).ok()
    ids = Vocabulary.load(small.cache / "pairs/assets").teacher_ids
    known = ids >= 0  # Not the student's own.
    rows = load_file(small.root / "embedding/model.safetensors")["embeddings.word_embeddings.weight"][ids[known]]
    u, s, _ = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    expected = u[:, :8] * s[:8]
    start = small.task(*overrides).student_spec.build(small.assets).translator.lm_head.weight[known]
    torch.testing.assert_close(start.abs(), (expected / expected.std() / 8**0.5).abs(), atol=1e-3, rtol=1e-3)


def test_the_fingerprint_follows_the_weights_and_not_the_path(small):
    small("cache", LiveTeacher(small).override).ok()
    assert "finished and intact" in small("cache", LiveTeacher(small, name="copy").override).ok().err
    log = small("cache", LiveTeacher(small, seed=1).override).ok().err
    assert "the content of teacher.model has changed" in log
    assert "source_embeddings: reused 0" in log


def test_pickled_weights_load_too(small):
    teacher = LiveTeacher(small)
    weights = small.root / "teacher/model.safetensors"
    torch.save(load_file(weights), weights.with_name("pytorch_model.bin"))
    weights.unlink()
    small("cache", teacher.override).ok()
    sample = samples_of(small)[1]
    expected = teacher.token_states(sample.record["source"])
    np.testing.assert_allclose(sample.arrays["source_embeddings"], expected, atol=2e-3)


def test_a_teacher_with_weights_missing_or_cut_off_is_refused(small):
    teacher = LiveTeacher(small)
    weights = small.root / "teacher/model.safetensors"
    save_file({name: value for name, value in load_file(weights).items() if "query" not in name}, weights)
    small("cache", teacher.override).refused("weights lack", "query")
    weights.write_bytes(weights.read_bytes()[:-9])
    small("cache", teacher.override).refused("Could not load")
    assert contents(small.cache) == {}


def test_an_embedding_with_another_vocabulary_is_refused(small):
    teacher = LiveTeacher(small, "xlm-roberta")
    embedding = LiveTeacher(small, name="embedding")
    small("cache", teacher.override, f"teacher.embedding={embedding.folder}").refused("teacher.embedding=null")


def test_a_limit_beyond_the_teachers_positions_is_refused(small):
    small("cache", LiveTeacher(small, "roberta").override, "data.max_tokens=511").refused("reads 510")


def test_the_real_teacher_with_its_projection(small, real_teacher):
    embedding = "teacher.embedding=google-bert/bert-base-multilingual-cased"
    small("cache", f"teacher.model={real_teacher}", embedding, "cache.dtype=float32").ok()
    folder = hub.locate(real_teacher)
    model = AutoModel.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    projection = load_file(folder / "2_Dense/model.safetensors")["linear.weight"]
    for sample in samples_of(small)[:20]:
        ids = tokenizer(sample.record["target"], return_tensors="pt").input_ids
        expected = (model(ids).last_hidden_state[0] @ projection.T).detach()
        assert expected.shape[1] == 512
        np.testing.assert_allclose(sample.arrays["target_embeddings"], expected, atol=1e-4)
    assert np.load(small.cache / "pairs/assets/embedding.npy").shape[1] == 768


def test_a_translation_model_is_not_silently_used_as_an_encoder(small):
    teacher = LiveTeacher(small, "t5")
    small("cache", teacher.override).refused("has a decoder too", "teacher.translator=", "teacher.encoder_only=true")
