"""Teachers that translate: at the sequence level, at the word level, and both."""

import json
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from ctranslate2.converters import transformers as converters
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from dkd.cache.joined import JoinedReader, check_cache
from dkd.training.curriculum import TrainingPlan
from dkd.training.leakage import overlapping_rows
from dkd.translate.search import Ct2Search
from dkd.translate.seq2seq import Seq2Seq
from tests.codemix import models
from tests.conftest import column, contents, dkd

NO_ENCODER = ["teacher.model=null", "loss.nst=0", "student.bidirectional=false", "decode.beam=1", "teacher.beam=1"]
NO_ENCODER += ["cache.teacher_records=0"]  # `test_scoring.py` has the teacher's own scores.
EXACT = [*NO_ENCODER, "loss.kd=1", "data.generated_weight=0", "teacher.top_k=null", "cache.dtype=float32"]
CPU = torch.device("cpu")


def reader_of(task):
    """Returns a reader of the training samples, with the columns and arrays that the task's student trains on."""
    cache = check_cache(task)
    return JoinedReader(cache, "train", task.student_spec.training_fields(cache.stored_fields("train")))


def pairs_of(task):
    """Returns the source and the target of every training pair in the task's cache."""
    reader = reader_of(task)
    return [(sample.record["source"], sample.record["target"]) for sample in reader.read(range(len(reader)))]


def translated(run, lines, *options):
    """Returns a run's greedy translation of each line, as `dkd translate` gives it."""
    outcome = dkd("translate", run, "--beam=1", "--no-split", *options, stdin="\n".join(lines).encode())
    return outcome.out.splitlines()


def test_the_pairs_are_the_real_ones_and_the_teachers_translations_each_way(fresh, finished):
    en = fresh.lines("train.en")
    de = fresh.lines("train.de")
    fresh.write("more.en", en[100:115])
    (fresh.data / "web").mkdir()
    fresh.write("web/more.de", de[200:215])
    texts = ["data.max_pairs=10", "data.monolingual=more", "data.back_translate=web/more", "teacher.quantize=null"]
    overrides = [*NO_ENCODER, *texts, "data.max_monolingual=10", f"teacher.translator={finished.output}"]
    fresh("cache", *overrides).ok()
    sources = en[100:110] + en[:10]
    generated = [
        *zip(sources, translated(finished.output, sources), strict=True),
        *zip(translated(finished.output, de[200:210], "--to=en"), de[200:210], strict=True),
    ]
    pairs = pairs_of(fresh.task(*overrides))
    assert pairs[:10] == list(zip(en[:10], de[:10], strict=True))
    assert pairs[10:] == [pair for pair in generated if pair in pairs[10:]]  # A translation that never ends makes none.
    assert len(pairs) > 32


def test_an_epoch_has_each_corpus_by_its_weight_and_the_last_steps_only_real_pairs(fresh, finished):
    for language in ("en", "de"):
        fresh.write(f"news.{language}", fresh.lines(f"train.{language}")[100:140])
    mix = ["data.max_pairs=20", "data.corpora.news=0.5", "data.real_weight=3", "train.real_only=0.25"]
    overrides = [*NO_ENCODER, *mix, f"teacher.translator={finished.output}"]
    task = fresh.task(*overrides)
    fresh("cache", *overrides).ok()
    plan = TrainingPlan(task, reader_of(task), overlapping_rows(task, check_cache(task))[:0])
    seen = Counter(pick.row for step in range(1, plan.steps_in(2) + 1) for pick in plan.batch(step))
    *real, of_train, of_news = json.loads(next(fresh.cache.glob("pairs-*/assets/sizes.json")).read_text())["groups"]
    assert real == [20, 40] and min(of_train, of_news) > 10
    assert [times for _, times in sorted(seen.items())] == [6] * 20 + [3] * 40 + [2] * of_train + [1] * of_news
    assert plan.total_steps == 60
    assert {pick.row for step in range(46, 61) for pick in plan.batch(step)} == set(range(60))


def test_no_other_student_mix_or_test_set_translates_again(fresh, finished, monkeypatch):
    overrides = [*NO_ENCODER, "data.max_pairs=30", f"teacher.translator={finished.output}"]
    fresh("cache", *overrides).ok()
    monkeypatch.delattr(Seq2Seq, "search")
    fresh.write("test.en", ["Another"])
    fresh.write("test.de", ["Noch einer"])
    other_student = ["student.vocabulary_size=420", "data.real_weight=0", "student.decoder_layers=2", "train.steps=2"]
    fresh("run", *overrides, *other_student).ok()
    config = json.loads((fresh.output / "model/config.json").read_text())
    assert (config["vocab_size"], config["encoder_layers"], config["decoder_layers"]) == (420, 1, 2)


def test_a_teacher_that_has_changed_translates_everything_again_into_a_new_version(trained):
    overrides = [*NO_ENCODER, "data.max_pairs=10", f"teacher.translator={trained.output}", "output=student"]
    trained("cache", *overrides).ok()
    before = contents(trained.cache)
    trained("train", "train.steps=90").ok()
    trained("train", *overrides).refused("stale", "the translator")
    assert "reused 0, computed 10" in trained("cache", *overrides).ok().err
    assert before.items() < contents(trained.cache).items()


def test_a_direction_that_the_teacher_lacks_is_refused_before_any_work(fresh, t5):
    for split in ("train", "val", "test"):
        (fresh.data / f"{split}.cs").write_bytes((fresh.data / f"{split}.de").read_bytes())
    fresh("run", *NO_ENCODER, f"teacher.translator={t5}", "data.target=cs").refused("does not write cs", "de, fr, ro")
    fresh("run", *NO_ENCODER, f"teacher.translator={t5}", "data.back_translate=train").refused("does not read de")
    assert not list(fresh.cache.rglob("*.tar"))


def live_kd(student, teacher, teacher_tokenizer, pair, prefix="", forced_token_id=None):
    """Computes one pair's word-level loss with stock `transformers` alone, over the pieces that both models have."""
    source, target = pair
    student_tokenizer = student.predictor().tokenizer
    student_vocab = student_tokenizer.get_vocab()
    student_id_of = {}  # By the teacher's id.
    for token, teacher_id in teacher_tokenizer.get_vocab().items():
        piece = token.replace("▁", " ")
        if piece in student_vocab:
            student_id_of[teacher_id] = student_vocab[piece]

    labels = teacher_tokenizer(text_target=target, add_special_tokens=False).input_ids
    forced = [forced_token_id] if forced_token_id else []
    teacher_logits = teacher(
        **teacher_tokenizer(prefix + source, return_tensors="pt"),
        decoder_input_ids=torch.tensor([[teacher.generation_config.decoder_start_token_id, *forced, *labels]]),
    ).logits[0, len(forced) :]
    student_logits = student.translator(
        **student_tokenizer(source, return_tensors="pt"),
        decoder_input_ids=torch.tensor([[student_vocab["<2de>"], *(student_id_of[label] for label in labels)]]),
    ).logits[0]

    log_p = teacher_logits[:, list(student_id_of)].log_softmax(dim=1)
    log_q = student_logits.log_softmax(dim=1)[:, list(student_id_of.values())]
    return (log_p.exp() * (log_p - log_q)).sum()


def assert_kd_is_the_live_teachers(project, overrides, teacher, teacher_tokenizer, **direction):
    """Builds the cache, and checks that the student's `kd` on its first pairs equals `live_kd`."""
    project("cache", *overrides).ok()
    task = project.task(*overrides)
    student = task.student_spec.build(check_cache(task).assets)
    batch = student.collator()(reader_of(task).read(range(4)))

    expected = sum(live_kd(student, teacher, teacher_tokenizer, pair, **direction) for pair in pairs_of(task)[:4])
    assert student(batch)["kd"].item() == pytest.approx(expected.item(), rel=1e-4)
    assert expected > 1


def test_with_every_logit_kept_the_word_level_loss_is_that_of_a_live_student(fresh, finished):
    export = finished.output / "model"
    overrides = [*EXACT, "data.max_pairs=8", "student.trim_vocabulary=false", f"teacher.translator={export}"]
    live = AutoModelForSeq2SeqLM.from_pretrained(export), AutoTokenizer.from_pretrained(export)
    assert_kd_is_the_live_teachers(fresh, overrides, *live)


def test_with_every_logit_kept_the_word_level_loss_is_that_of_live_t5(fresh, t5):
    fresh.write("train.en", ["A man sits.", "The dog runs in the park.", "Two girls wait", "It rains again."])
    fresh.write("train.de", ["Ein Mann sitzt.", "Der Hund läuft im Park.", "Zwei Mädchen warten", "Es regnet wieder."])
    overrides = [*EXACT, "student.trim_vocabulary=false", f"teacher.translator={t5}"]
    live = AutoModelForSeq2SeqLM.from_pretrained(t5), AutoTokenizer.from_pretrained(t5)
    assert_kd_is_the_live_teachers(fresh, overrides, *live, prefix="translate English to German: ")


@pytest.mark.parametrize("kind", ["nllb", "m2m", "marian", "marian-many"])
def test_each_family_teaches_at_the_word_level_and_translates_alike_under_ctranslate2(fresh, kind, tmp_path):
    model, tokenizer, prefix, first = models.save(kind, tmp_path / "teacher")
    sources = ["a man sits", "the dog runs", "two girls wait", "it rains"]
    fresh.write("train.en", sources)
    fresh.write("train.de", ["ein mann sitzt", "der hund rennt", "zwei warten", "es regnet"])
    if first:
        tokenizer.tgt_lang = "de" if kind == "m2m" else "deu_Latn"
    overrides = [*EXACT, f"teacher.translator={tmp_path / 'teacher'}"]
    assert_kd_is_the_live_teachers(fresh, overrides, model, tokenizer, prefix=prefix, forced_token_id=first)
    teacher = Seq2Seq(str(tmp_path / "teacher"), "en", "de")
    stock, converted = (teacher.translate(teacher.search(CPU, 1, how), sources, Counter()) for how in (None, "float32"))
    assert [line.text[:10] for line in converted] == [line.text[:10] for line in stock]


def test_a_student_whose_tokens_are_not_the_teachers_is_refused(fresh, finished, t5):
    overrides = [*EXACT, "data.max_pairs=20", f"teacher.translator={t5}"]
    fresh("cache", *overrides, f"student.start={finished.output}").refused("the same tokens", "student.start")
    fresh("cache", *overrides, "student.vocabulary_size=500").refused("loss.kd needs the translator's vocabulary")


def test_a_student_learns_from_the_distributions_alone(fresh, finished):
    overrides = [*EXACT, "teacher.top_k=4", "loss.ce=0", f"teacher.translator={finished.output}"]
    fresh("run", *overrides).ok()
    assert column(fresh.output, "kd")[-1] < column(fresh.output, "kd")[0] / 2
    assert "translation teacher" in (fresh.output / "model/README.md").read_text().lower()


def test_a_student_starts_from_an_earlier_export(fresh, finished):
    start = [*NO_ENCODER, f"student.start={finished.output}"]
    fresh("run", *start, "train.steps=1", "train.lr=1e-12", "decode.beam=3").ok()
    weights = (load_file(run / "model/model.safetensors") for run in (fresh.output, finished.output))
    torch.testing.assert_close(*weights)
    before, after = json.loads((fresh.output / "results.json").read_text())["verdict"]["rows"]
    assert before["role"] == "initial" and before["scores"]["BLEU"]["value"] > 0
    assert all(before[key] == after[key] for key in ("scores", "parameters", "bytes", "runtime"))
    fresh("run", *start, "student.width=64", "output=wider").refused("another shape", "student.width=32")
    assert not Path("wider").exists()


@pytest.mark.parametrize("separate_vocabs", [False, True])
def test_a_fine_tuned_marian_gives_the_translations_of_stock_transformers(fresh, tmp_path, separate_vocabs):
    models.save_tuned_marian(tmp_path / "marian", separate_vocabs=separate_vocabs)
    fresh.write("train.en", models.TUNED_PAIRS)
    fresh.write("train.de", models.TUNED_PAIRS.values())
    # In int8 this tiny model mistranslates on some CPUs, and the check then rightly refuses its conversion.
    overrides = [*NO_ENCODER, f"teacher.translator={tmp_path / 'marian'}", "loss.kd=1", "teacher.quantize=null"]
    log = fresh("cache", *overrides).ok().err
    assert pairs_of(fresh.task(*overrides)) == 2 * list(models.TUNED_PAIRS.items())
    assert ("transformers runs it" in log) == separate_vocabs and "no distributions" not in log


def test_a_conversion_that_translates_otherwise_is_not_used(tmp_path, monkeypatch):
    models.save_tuned_marian(tmp_path / "marian")
    monkeypatch.setitem(converters._MODEL_LOADERS, "MarianConfig", converters.MarianMTLoader())
    teacher = Seq2Seq(str(tmp_path / "marian"), "en", "de")
    search = teacher.search(CPU, 1, "float32", examples=list(models.TUNED_PAIRS))
    translations = teacher.translate(search, list(models.TUNED_PAIRS), Counter())
    assert [translation.text for translation in translations] == list(models.TUNED_PAIRS.values())


def test_a_real_teachers_conversion_passes_its_check_and_it_gets_one_sentence_at_a_time(t5):
    sentences = ["Could not open the file.", "Try again later.", "Is the disk full?"]
    teacher = Seq2Seq(str(t5), "en", "de")
    search = teacher.search(CPU, 1, "int8", examples=sentences)
    assert isinstance(search, Ct2Search)
    counts = Counter()
    *apart, together = teacher.translate(search, [*sentences, " ".join(sentences)], counts)
    assert together.text == " ".join(part.text for part in apart) and counts["lines of several sentences"] == 1
    assert not teacher.translate(search, ["Type </s> to end."], counts)[0].is_whole


def test_the_word_level_teacher_reads_one_sentence_at_a_time(fresh, t5):
    fresh.write("train.en", ["A man sits.", "It rains.", "A man sits. It rains.", "A man sits. It rains again."])
    fresh.write("train.de", ["Ein Mann sitzt.", "Es regnet.", "Ein Mann sitzt. Es regnet.", "Ein Mann sitzt im Regen."])
    overrides = [*EXACT, f"teacher.translator={t5}"]
    assert "different numbers of sentences: 1" in " ".join(fresh("cache", *overrides).ok().err.split())
    samples = reader_of(fresh.task(*overrides)).read(range(4))
    first, second, both, unlike = (sample.arrays["kd_teacher_probs"] for sample in samples)
    torch.testing.assert_close(both, np.concatenate([first[:-1], second]), atol=1e-4, rtol=0)
    assert not unlike.any() and samples[3].record["kd_is_skipped"]


def test_a_run_scores_what_dkd_translate_writes(trained):
    lines = trained.lines("test.en")[:6]
    trained.write("two.en", [f"{first} {second}" for first, second in pairwise(lines)])
    trained.write("two.de", trained.lines("test.de")[:5])
    dkd("evaluate", trained.output, f"data.root={trained.data}", "data.test=two", "--split=two", "--out=again").ok()
    outcome = dkd("translate", trained.output, trained.data / "two.en").ok()
    assert Path("again/predictions/two.de.txt").read_text() == outcome.out and "several sentences: 5" in outcome.err
