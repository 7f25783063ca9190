"""A prompted teacher answers in a context that the student never sees, and its cache equals stock `transformers`'."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dkd.api import UserError
from dkd.cache.joined import check_cache
from dkd.tasks.lm import sample
from dkd.tasks.lm.generation import ReplyWriter
from tests.launching import accelerate, launch, lengthy
from tests.tasks.lm import asking
from tests.tasks.lm.asking import Asked, watching_the_teacher
from tests.tasks.lm.templates import assistant, user
from tests.tasks.lm.test_reuse import AT_ONCE, STOP_TOKEN_IDS, Corpus, assert_same_targets, numbered_rows

LIMIT = 8
REPLIES = f"teacher.replies.max_tokens={LIMIT}"
CONTEXT = ["teacher.system_file=system.txt", "teacher.examples=examples.csv"]
SAMPLED = [REPLIES, "teacher.replies.temperature=1", "teacher.replies.count=2"]
OPENING = [{"role": "system", "content": "Add.\nBe brief."}, user("1+1"), assistant("2"), user("2+2"), assistant("4")]
GOLD_ROWS = 3
VOCAB_SIZE = 258
CUT = "replies left out, cut off at teacher.replies.max_tokens"


def prompts(start, stop):
    return [{"prompt": row["prompt"]} for row in numbered_rows(start, stop)]


@pytest.fixture
def corpus(tmp_path):
    project = Corpus(tmp_path / "project")
    sample.write(project.data)
    (project.data / "teacher/generation_config.json").write_text(json.dumps({"eos_token_id": STOP_TOKEN_IDS}))
    project.write("system.txt", ["Add.", "Be brief."])
    project.write("examples.csv", ["prompt,completion", "1+1,2", "2+2,4"])
    project.write_rows("train.jsonl", [*numbered_rows(0, GOLD_ROWS), *prompts(GOLD_ROWS, 24)])
    project.write_rows("val.jsonl", numbered_rows(900, 902))
    project.write_rows("test.jsonl", prompts(910, 918))
    return project


class Stock:
    """Runs the teacher on one example at a time, with `transformers` alone."""

    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder)

    def prompt_ids(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def reply_ids(self, prompt_ids, limit=LIMIT):
        padding_ids = list(range(VOCAB_SIZE, self.model.config.vocab_size))
        output = self.model.generate(torch.tensor([prompt_ids]), max_new_tokens=limit, suppress_tokens=padding_ids)
        return output[0, len(prompt_ids) :].tolist()

    @torch.no_grad()
    def logits(self, prompt_ids, reply_ids):
        return self.model(torch.tensor([prompt_ids + reply_ids])).logits[0, len(prompt_ids) - 1 : -1]

    def assert_has_targets(self, stored, prompt_ids, reply_ids, top_k):
        probs = self.logits(prompt_ids, reply_ids)[:, :VOCAB_SIZE].softmax(dim=1)
        stored_ids = torch.from_numpy(stored.arrays["target_ids"][:, :top_k].astype(np.int64))
        stored_probs = stored.arrays["target_probs"][:, :top_k]
        np.testing.assert_allclose(stored_probs, probs.topk(top_k).values, rtol=2e-3, atol=1e-6)
        np.testing.assert_allclose(stored_probs, probs.gather(1, stored_ids), rtol=2e-3, atol=1e-6)


def token_counts(corpus, split, *overrides):
    task = corpus.task(*overrides)
    return check_cache(task).manifests[task.teacher_spec.tokens[split].name].splits[split].counts


def test_replies_and_targets_are_those_of_stock_transformers_in_a_context_that_the_student_lacks(corpus):
    overrides = [*CONTEXT, REPLIES]
    asked = corpus.ask(*overrides)
    samples = corpus.split_samples(*overrides)
    stock = Stock(corpus.data / "teacher")

    gold_sequences = []
    for split, top_k in [("train", 6), ("val", 64), ("test", 64)]:
        stored_samples = iter(samples[split])
        left_out = 0
        for row in corpus.rows(f"{split}.jsonl"):
            teacher_prompt = stock.prompt_ids([*OPENING, user(row["prompt"])])
            if "completion" in row:
                reply_ids = stock.tokenizer.encode(row["completion"] + "<|end|>")
                gold_sequences.append(teacher_prompt + reply_ids)
            else:
                reply_ids = stock.reply_ids(teacher_prompt)
                if reply_ids[-1] not in STOP_TOKEN_IDS or not stock.tokenizer.decode(reply_ids[:-1], True).strip():
                    left_out += 1
                    continue

            stored = next(stored_samples)
            student_prompt = stock.prompt_ids([user(row["prompt"])])
            assert stored.record["ids"] == student_prompt + reply_ids
            assert stored.record["spans"] == [[len(student_prompt), len(stored.record["ids"])]]
            stock.assert_has_targets(stored, teacher_prompt, reply_ids, top_k)

        assert next(stored_samples, None) is None
        counts = token_counts(corpus, split, *overrides)
        assert sum(count for reason, count in counts.items() if reason.startswith("replies left out")) == left_out

    assert token_counts(corpus, "train", *overrides)[CUT] > 0
    assert len(samples["train"]) > GOLD_ROWS
    assert asked.passes == gold_sequences  # No reply of the teacher's is read a second time.


def test_teacher_generate_takes_the_targets_that_a_second_pass_would_give(corpus):
    generate = f"teacher.generate={LIMIT}"
    asked = corpus.ask(generate)
    assert asked.passes == corpus.sequences("val", generate)
    assert not list(Path("caches").glob("*/.targets*.taken"))

    with mock.patch("dkd.tasks.lm.target_format.TargetFormat.while_generating", return_value=None):
        assert len(corpus.ask(generate, *AT_ONCE).passes) == 24 + 2 + 8
    expected_samples = corpus.split_samples(generate, *AT_ONCE)
    for split, samples in corpus.split_samples(generate).items():
        for actual, expected in zip(samples, expected_samples[split], strict=True):
            assert_same_targets(actual.arrays, expected.arrays)


def test_the_teacher_is_scored_in_its_context_and_the_export_answers_without_it(corpus):
    overrides = [*CONTEXT, REPLIES, "cache.teacher_records=100", "train.steps=1", f"score.max_new_tokens={LIMIT}"]
    corpus("run", *overrides).ok()
    stock = Stock(corpus.data / "teacher")

    predictions = json.loads((corpus.output / "predictions/teacher/val.json").read_text())
    for row, prediction in zip(corpus.rows("val.jsonl"), predictions, strict=True):
        prompt_ids = stock.prompt_ids([*OPENING, user(row["prompt"])])
        reply_ids = stock.reply_ids(prompt_ids)
        text_ids = reply_ids[:-1] if reply_ids[-1] in STOP_TOKEN_IDS else reply_ids
        assert prediction["reply"] == stock.tokenizer.decode(text_ids, skip_special_tokens=True).strip()
        assert (prediction["prompt"], prediction["reference"]) == (row["prompt"], row["completion"])

        gold_ids = stock.tokenizer.encode(row["completion"] + "<|end|>")
        nll = torch.nn.functional.cross_entropy(stock.logits(prompt_ids, gold_ids), torch.tensor(gold_ids))
        assert prediction["nll"] / prediction["tokens"] == pytest.approx(nll.item(), rel=1e-4)

    # Where the rows have no replies, the teacher's are the references.
    teacher = json.loads((corpus.output / "predictions/teacher/test.json").read_text())
    student = json.loads((corpus.output / "predictions/test.json").read_text())
    assert [item["reference"] for item in student] == [item["reply"] for item in teacher] != []
    assert {item["prompt"] for item in student} <= {row["prompt"] for row in corpus.rows("test.jsonl")}


def test_only_the_contexts_content_decides_whether_the_teacher_runs_again(corpus):
    base = [REPLIES, "data.test=[]"]
    first = corpus.ask(*CONTEXT, *base)

    Path("shots.jsonl").write_text('{"prompt": "1+1", "completion": "2"}\n{"prompt": "2+2", "completion": "4"}\n')
    assert corpus.ask("teacher.system=Add.\nBe brief.", "teacher.examples=./shots.jsonl", *base) == Asked()
    (corpus.data / "system.txt").write_bytes(b"\xef\xbb\xbfAdd.\r\nBe brief.\r\n\r\n")
    assert corpus.ask(*CONTEXT, *base) == Asked()

    corpus.write("examples.csv", ["prompt,completion", "1+1,2", "2+2,5"])
    edited = corpus.ask(*CONTEXT, *base)
    assert (len(edited.prompts), len(edited.passes)) == (len(first.prompts), len(first.passes)) == (21, 5)
    assert "the teacher's context has changed" in corpus.log


@lengthy
def test_a_cache_trains_without_the_corpus_and_the_context(corpus):
    corpus.ask(*CONTEXT, REPLIES)
    for path in corpus.data.glob("*.*"):
        path.unlink()
    corpus("train", *CONTEXT, REPLIES, "train.steps=1").ok()


def test_another_check_never_runs_the_teacher(corpus):
    base = [*CONTEXT, REPLIES, "data.test=[]"]
    Path("check.py").write_text("def keep(prompt, reply):\n    return int(prompt) % 2 == 0\n")
    even = [*base, "teacher.replies.function=check.py:keep"]
    corpus.ask(*even)
    even_sequences = corpus.sequences("train", *even)

    assert corpus.ask(*base) == Asked()
    all_sequences = corpus.sequences("train", *base)
    refused_count = token_counts(corpus, "train", *even)["replies left out, which teacher.replies.function refused"]
    assert len(all_sequences) - len(even_sequences) == refused_count > 0

    Path("check.py").write_text("def keep(prompt, reply):\n    return int(prompt) % 2 == 1\n")
    assert corpus.ask(*even) == Asked()
    odd_sequences = corpus.sequences("train", *even)
    assert sorted(even_sequences + odd_sequences[GOLD_ROWS:]) == sorted(all_sequences)

    with watching_the_teacher() as asked:
        corpus("cache", *base, "teacher.replies.valid_json=true").refused("None of", "not valid JSON")
    assert asked == Asked()


def test_a_higher_limit_costs_the_cut_replies_and_another_top_k_no_reply(corpus):
    base = [*CONTEXT, "data.test=[]"]
    corpus.ask(*base, REPLIES)
    longer = [*base, "teacher.replies.max_tokens=12"]
    asked = corpus.ask(*longer)
    assert (len(asked.prompts), asked.passes) == (token_counts(corpus, "train", *base, REPLIES)[CUT], [])

    asked = corpus.ask(*longer, "teacher.top_k=3")
    assert (asked.prompts, len(asked.passes)) == ([], len(corpus.sequences("train", *longer)))
    stored = corpus.split_samples(*longer, "teacher.top_k=3")["train"][-1]
    assert stored.arrays["target_ids"].shape[1] == 3 + 6


def test_sampled_replies_depend_on_their_prompt_and_seed_and_not_on_the_rows_around_them(corpus):
    corpus.ask(*SAMPLED)
    sequences = corpus.sequences("train", *SAMPLED)
    assert len({tuple(ids) for ids in sequences}) == len(sequences) > 20

    # The scored split is answered greedily, whatever the training replies are.
    scored_sequences = corpus.sequences("test", *SAMPLED)
    assert len(corpus.ask(*SAMPLED, "teacher.replies.seed=1").prompts) == 42
    assert corpus.sequences("train", *SAMPLED, "teacher.replies.seed=1") != sequences
    assert corpus.sequences("test", *SAMPLED, "teacher.replies.seed=1") == scored_sequences

    corpus.write_rows("train.jsonl", corpus.rows("train.jsonl")[::-1])
    elsewhere = [*SAMPLED, *AT_ONCE, "cache.shard_size=5", "seed=7"]
    corpus.ask(*elsewhere)
    assert sorted(corpus.sequences("train", *elsewhere)) == sorted(sequences)
    assert len(corpus.ask(*SAMPLED, "teacher.replies.count=3").prompts) == 21


@lengthy
def test_two_ranks_sample_the_same_replies_as_one_and_read_none_again(corpus):
    overrides = [*CONTEXT, *SAMPLED, "cache.shard_size=8"]
    launch([*accelerate(2), asking.__file__, "cache", *corpus.arguments(*overrides)]).ok()
    notes = [Asked(**json.loads(Path(f"asked-{rank}.json").read_text())) for rank in range(2)]
    assert all(asked.prompts for asked in notes)
    assert sum(len(asked.passes) for asked in notes) == GOLD_ROWS + 2

    corpus.ask(*overrides, *AT_ONCE)
    assert corpus.sequences("train", *overrides) == corpus.sequences("train", *overrides, *AT_ONCE)


def test_the_models_own_settings_sample_but_teacher_generate_stays_greedy(corpus):
    corpus("cache", REPLIES, "teacher.replies.count=2").refused("writes greedily")
    corpus.ask("teacher.generate=4")
    greedy_sequences = corpus.sequences("train", "teacher.generate=4")

    settings = {"eos_token_id": STOP_TOKEN_IDS, "do_sample": True, "temperature": 0.6, "top_k": 20}
    (corpus.data / "teacher/generation_config.json").write_text(json.dumps(settings))
    corpus.ask("teacher.generate=4")
    assert corpus.sequences("train", "teacher.generate=4") == greedy_sequences

    with mock.patch.object(ReplyWriter, "stream", autospec=True, side_effect=ReplyWriter.stream) as stream:
        corpus("cache", REPLIES, "teacher.replies.top_p=0.9").ok()
    training, scored = (call.args[2] for call in stream.call_args_list)
    assert (training.temperature, training.top_k, training.top_p, scored.temperature) == (0.6, 20, 0.9, 0)


@pytest.mark.parametrize("overrides", [[*CONTEXT, REPLIES], [f"teacher.generate={LIMIT}"]], ids=["replies", "generate"])
def test_a_job_that_fails_in_a_shard_repeats_no_finished_reply(corpus, overrides):
    stream = ReplyWriter.stream
    finished_prompts = []

    def failing_stream(writer, requests, *arguments, **options):
        for reply in stream(writer, requests, *arguments, **options):
            yield reply
            finished_prompts.append(requests[reply.request_index].prompt_ids)
            if len(finished_prompts) == 7:
                raise OSError("The machine is gone.")

    with mock.patch.object(ReplyWriter, "stream", failing_stream), watching_the_teacher() as first:
        assert corpus("cache", *overrides).code != 0

    second = corpus.ask(*overrides)
    assert sorted(second.prompts[:-8] + finished_prompts) == sorted(first.prompts)  # The last 8 are the test split's.
    assert len(second.passes) == (GOLD_ROWS + 2 if REPLIES in overrides else 2)


def test_a_csv_of_inputs_alone_is_enough(corpus):
    for path in corpus.data.glob("*.jsonl"):
        path.unlink()
    corpus.write("train.csv", ["Request", *(f'"{number}, please"' for number in range(60))])
    overrides = ["teacher.system=Add.", "teacher.replies.max_tokens=30", "data.test=[]", "train.steps=1"]
    results = corpus("run", *overrides, "--json").json
    assert "exact_match" in results["scores"]["val"]

    tokenizer = AutoTokenizer.from_pretrained(corpus.data / "teacher")
    texts = [tokenizer.decode(ids) for ids in corpus.sequences("train", *overrides)]
    assert len(texts) > 30
    assert all(text.startswith("<|start|>user\n") and ", please<|end|>" in text for text in texts)


def test_a_first_line_that_may_be_an_input_is_not_taken_for_a_header(corpus):
    for path in corpus.data.glob("*.jsonl"):
        path.unlink()
    corpus.write("train.csv", ["Customer request", *(f"number {number}" for number in range(60))])
    overrides = ["teacher.replies.max_tokens=30", "data.test=[]"]
    corpus("cache", *overrides).refused("train.csv", "If that is an input", "data.columns.prompt=customer_request")

    data = corpus.task(*overrides, "data.columns.prompt=customer_request").data_spec
    assert len([*data.read("train"), *data.read("val")]) == 60


def test_only_the_first_rows_keep_their_labels_and_an_empty_reply_is_none(corpus):
    rows = numbered_rows(0, 8)
    rows[1]["completion"] = " "
    corpus.write_rows("train.jsonl", rows)
    overrides = [REPLIES, "data.max_labels=4", "data.test=[]"]
    assert len(corpus.ask(*overrides).prompts) == 5

    tokenizer = AutoTokenizer.from_pretrained(corpus.data / "teacher")
    text = "".join(tokenizer.decode(ids) for ids in corpus.sequences("train", *overrides))
    assert [number for number in range(8) if f"It is {number}." in text] == [0, 2, 3]

    alone = ["data.max_labels=4", "loss.kl=0", "data.test=[]"]
    assert corpus.ask(*alone).prompts == []
    assert len(corpus.sequences("train", *alone)) == 4


def test_the_export_has_no_default_system_prompt_and_the_teacher_keeps_its_own(corpus):
    template = corpus.data / "teacher/chat_template.jinja"
    default = "{% if messages[0].role != 'system' %}{{ '<|start|>system\nYou are tiny.<|end|>\n' }}{% endif %}"
    template.write_text(default + template.read_text())
    overrides = ["student.default_system=false", "data.max_labels=3", "data.test=[]", "train.steps=1"]
    corpus("run", *overrides).ok()

    teacher = Stock(corpus.data / "teacher")
    student = Stock(corpus.output / "model")
    stored = corpus.split_samples(*overrides)["train"][0]
    student_prompt = student.prompt_ids([user("000")])
    teacher_prompt = teacher.prompt_ids([user("000")])
    assert stored.record["ids"][: stored.record["spans"][0][0]] == student_prompt
    assert "tiny" in teacher.tokenizer.decode(teacher_prompt)
    assert "system" not in student.tokenizer.decode(student_prompt)
    teacher.assert_has_targets(stored, teacher_prompt, stored.record["ids"][len(student_prompt) :], top_k=6)


@pytest.mark.parametrize(
    ("examples", "overrides", "message"),
    [
        (["prompt,completion", "1+1,2", " 901 ,No"], [], "examples.csv, line 3 has the prompt of"),
        (["prompt,completion", "000,Yes"], ["data.holdout=2", "data.holdout_by=first"], "scored in the split val"),
        (["prompt,completion", "1+1,"], [], "needs a prompt and its reply"),
        (["system,prompt,completion", "Hi,1+1,2"], [], "cannot have a system prompt"),
        (["prompt,completion", f"{'1+' * 1100}1,Many"], [], "fills all the 2,048 tokens"),
        (["prompt,completion", f"{'1+' * 985}1,Many"], [], "longer than the 2,048 that the teacher reads"),
        ([], ["teacher.replies.max_tokens=2000"], "leaves no room"),
        ([], ["teacher.system_file=none.txt"], "write ./none.txt"),
        ([], ["teacher.template_options.enable_thinking=false"], "enable_thinking, which the template"),
        ([], ["teacher.replies.function=none.py:keep"], "teacher.replies.function: could not load"),
        ([], ["teacher.generate=4"], "teacher.generate does not go with"),
    ],
)
def test_a_bad_context_or_check_is_refused_before_the_teacher_is_loaded(corpus, examples, overrides, message):
    if examples:
        corpus.write("examples.csv", examples)
    with watching_the_teacher() as asked:
        corpus("cache", *CONTEXT, REPLIES, *overrides).refused(message)
    assert asked == Asked()


@pytest.mark.parametrize("questions", [("901", "1+1"), ("1+1", "901")])
def test_any_turn_of_a_worked_chat_is_refused_if_it_is_scored(corpus, questions):
    messages = [message for question in questions for message in (user(question), assistant("Yes"))]
    corpus.write_rows("shots.jsonl", [{"messages": messages}])
    corpus("cache", "teacher.examples=shots.jsonl", "data.test=[]").refused("The teacher would be shown its answer")


def test_a_mistyped_column_of_replies_is_refused_unless_a_file_has_it_or_no_other(corpus):
    def check(*overrides):
        corpus.task(REPLIES, "data.columns.completion=answer", *overrides).data_spec.check_columns()

    with pytest.raises(UserError, match="completion is answer"):
        check()
    check("teacher.examples=examples.csv")  # That table may be the one that has it, and is checked by itself.

    corpus.write_rows("more.jsonl", [{"prompt": "5", "answer": "Five"}])
    check("data.test=more")
    for name in ("train.jsonl", "val.jsonl"):
        corpus.write_rows(name, prompts(0, 4))
    check()


def test_a_test_set_that_is_added_later_may_not_be_a_worked_example_either(corpus):
    corpus.ask(*CONTEXT, "data.test=[]")
    shutil.copy(corpus.data / "examples.csv", corpus.data / "more.csv")
    corpus("cache", *CONTEXT, "data.test=more").refused("The teacher would be shown its answer")
