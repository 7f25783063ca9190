"""A student with another tokenizer or chat template learns from its teacher's text, in its own tokens."""

import json
import shutil

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from dkd.api import warn_once
from dkd.cache.joined import JoinedReader, check_cache
from dkd.tasks.lm import sample
from tests.conftest import dkd
from tests.tasks.lm.asking import watching_the_teacher
from tests.tasks.lm.projects import LmProject

SYSTEM = "Add them up."
LIMIT = 8
STOP_TOKEN_IDS = [1, *range(100, 130)]
"""With so many stop tokens, most of a random teacher's replies end within `LIMIT`."""
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {{ m.content }}<EOT>{% endfor %}"
    "{{ '[assistant] ' if add_generation_prompt }}"
)
QUESTIONS = [f"{number}+{number * 7}?" for number in range(30)]
GOLD = {question: f"It is {number * 8}." for number, question in enumerate(QUESTIONS[:4])}
TEST_CHATS = [
    [("user", "100+1?"), ("assistant", "It is 101.")],
    [("user", "100+2?"), ("assistant", "It is 102."), ("user", "And 3?"), ("assistant", "It is 105.")],
]


class TextProject(LmProject):
    """Has a prompted teacher answer questions for a student of another family."""

    def arguments(self, *overrides):
        teacher = [f"teacher.system={SYSTEM}", f"teacher.replies.max_tokens={LIMIT}"]
        student = [f"student.model={self.root / 'student'}", "student.layers=[]"]
        training = ["train.steps=4", "train.validate_every=2", "train.warmup_steps=1", "train.workers=0"]
        return super().arguments("data.corpus=null", *teacher, *student, *training, *overrides)

    def sequences(self, split, *overrides):
        task = self.task(*overrides)
        reader = JoinedReader(check_cache(task), split, {task.teacher_spec.tokens[split].name: ()})
        return reader.records(range(len(reader)))


def save_student(folder, vocab_size=300, template=TEMPLATE):
    """Saves a tiny model whose tokenizer has merges and end tokens that the teacher's lacks."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=vocab_size, special_tokens=["<EOS>", "<EOT>"], initial_alphabet=alphabet)
    backend.train_from_iterator([*QUESTIONS, *GOLD.values()], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<EOS>", chat_template=template
    )
    tokenizer.save_pretrained(folder)

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return tokenizer


def make_project(folder):
    project = TextProject(folder)
    sample.write(project.data)
    (project.data / "teacher/generation_config.json").write_text(json.dumps({"eos_token_id": STOP_TOKEN_IDS}))
    save_student(project.root / "student")

    project.write_rows("train.jsonl", [{"prompt": text, "completion": GOLD.get(text, "")} for text in QUESTIONS])
    project.write_rows("val.jsonl", [{"prompt": f"{number}+1?"} for number in range(50, 58)])
    chats = [[{"role": role, "content": text} for role, text in chat] for chat in TEST_CHATS]
    project.write_rows("test.jsonl", [{"messages": chat} for chat in chats])
    return project


@pytest.fixture
def project(tmp_path):
    return make_project(tmp_path)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns a project with a finished run, whose log is in `log`."""
    project = make_project(tmp_path_factory.mktemp("text"))
    warn_once.cache_clear()
    project.log = project("run").ok().err
    return project


@pytest.fixture
def copied(trained, tmp_path):
    """Returns the trained project's files and cache in another folder, for a test to change."""
    project = TextProject(tmp_path)
    for name in ("data", "cache"):
        shutil.copytree(trained.root / name, project.root / name)
    return project


@pytest.fixture(scope="module")
def stock_reply(trained):
    """Returns a function that gives stock `transformers`' reply of the prompted teacher, and whether that ended."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.data / "teacher")
    model = transformers.AutoModelForCausalLM.from_pretrained(trained.data / "teacher")

    def reply(*turns):
        chat = [{"role": role, "content": text} for role, text in [("system", SYSTEM), *turns]]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        padding = list(range(len(tokenizer), model.config.vocab_size))
        output = model.generate(**prompt, max_new_tokens=LIMIT, suppress_tokens=padding, pad_token_id=1)
        ids = output[0, prompt["input_ids"].shape[1] :].tolist()
        has_ended = ids[-1] in STOP_TOKEN_IDS
        return tokenizer.decode(ids[:-1] if has_ended else ids, skip_special_tokens=True).strip(), has_ended

    return reply


def prompts_and_labels(sequences, tokenizer):
    pairs = []
    for sequence in sequences:
        ((start, stop),) = sequence["spans"]
        pairs.append((tokenizer.decode(sequence["ids"][:start]), tokenizer.decode(sequence["ids"][start:stop])))
    return pairs


def test_the_student_learns_gold_and_the_teachers_ended_replies_in_its_own_template(trained, stock_reply):
    expected = []
    for question in QUESTIONS:
        text, has_ended = (GOLD[question], True) if question in GOLD else stock_reply(("user", question))
        if text and has_ended:
            expected.append(f"[user] {question}<EOT>[assistant] {text}<EOT>")
    assert len(GOLD) + 5 < len(expected) < len(QUESTIONS)

    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.root / "student")
    sequences = trained.sequences("train")
    assert [sequence["ids"] for sequence in sequences] == tokenizer(expected)["input_ids"]
    assert all(prompt.rstrip().endswith("[assistant]") for prompt, _ in prompts_and_labels(sequences, tokenizer))
    assert "replies left out, cut off" in trained.log


def test_the_export_has_the_students_tokens_and_says_that_it_had_only_text(trained):
    export = trained.output / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    assert tokenizer.chat_template == TEMPLATE
    assert tokenizer.get_vocab() == transformers.AutoTokenizer.from_pretrained(trained.root / "student").get_vocab()
    assert transformers.GenerationConfig.from_pretrained(export).eos_token_id == [0, 1]

    card = (export / "README.md").read_text()
    assert "it has no KL term" in trained.log
    assert "loss weights: ce 0.5." in card
    assert "teacher, by its text alone" in card
    assert "by perplexity" in card


def test_the_table_has_the_teachers_replies_in_its_own_context_with_its_size_and_speed(trained, stock_reply):
    predictions = json.loads((trained.output / "predictions/teacher/test.json").read_text())
    for prediction, chat in zip(predictions, TEST_CHATS, strict=True):
        assert (prediction["reply"], prediction["ended"]) == stock_reply(*chat[:-1])
        assert prediction["reference"] == chat[-1][1]

    results = json.loads((trained.output / "results.json").read_text())
    teacher, _, student = results["verdict"]["rows"]
    assert teacher["parameters"] > student["parameters"]
    assert teacher["examples_per_second"]
    assert set(teacher["scores"]) == {"chrF", "ended"}
    assert results["scored_against_teacher"] == ["val"]


def test_the_finished_run_is_evaluated_compared_and_analyzed(trained):
    results = json.loads((trained.output / "results.json").read_text())
    evaluation = json.loads(dkd("evaluate", trained.output, "--json").ok().out)
    assert evaluation["scores"]["test"] == pytest.approx(results["scores"]["test"])
    assert "chrf" in dkd("compare", trained.output, trained.root / "student").ok().out
    dkd("analyze", trained.output).ok()


def test_another_student_and_other_checks_do_not_ask_the_teacher_again(copied):
    tokenizer = save_student(copied.root / "student", vocab_size=270, template=None)
    overrides = ["data.test=[]", "cache.teacher_records=0", "cache.reuse=false", "teacher.replies.pattern=^[^a-z]"]
    with watching_the_teacher() as asked:
        log = copied("cache", *overrides).ok().err
    assert (asked.loads, asked.prompts) == (0, [])
    assert "no match for teacher.replies.pattern" in log

    # With no template, a prompt keeps the tokens that it has by itself, and a reply ends with the tokenizer's end.
    generated = [sequence for sequence in copied.sequences("train", *overrides) if "reply_row" in sequence]
    assert generated
    for prompt, label in prompts_and_labels(generated, tokenizer):
        assert prompt in QUESTIONS
        assert label.endswith("<EOS>")


def test_a_higher_limit_asks_only_for_the_replies_that_were_cut(copied, stock_reply):
    save_student(copied.root / "student")
    cut = [question for question in QUESTIONS[len(GOLD) :] if not stock_reply(("user", question))[1]]
    with watching_the_teacher() as asked:
        copied("cache", "teacher.replies.max_tokens=16", "cache.teacher_records=0").ok()
    tokenizer = transformers.AutoTokenizer.from_pretrained(copied.data / "teacher")
    asked_texts = tokenizer.batch_decode(asked.prompts)
    assert [question for question in QUESTIONS if any(f"\n{question}<" in text for text in asked_texts)] == cut


def test_a_machine_without_the_teacher_finds_the_students_columns(trained, copied):
    shutil.rmtree(copied.data / "teacher")
    student = f"student.model={trained.root / 'student'}"
    assert copied.sequences("train", student) == trained.sequences("train")


def test_a_reply_that_the_student_would_not_see_end_is_left_out(trained, copied):
    sequences = trained.sequences("train")
    limit = sorted(len(sequence["ids"]) for sequence in sequences)[-4]
    overrides = [f"student.model={trained.root / 'student'}", f"data.max_tokens={limit}", "cache.teacher_records=0"]
    assert "do not fit in data.max_tokens" in copied("cache", *overrides).ok().err
    fitting = [sequence for sequence in sequences if len(sequence["ids"]) <= limit]
    assert copied.sequences("train", *overrides) == fitting


def test_a_reply_that_the_students_template_refuses_is_left_out(trained, copied):
    refusal = "{% if messages[-1].role == 'assistant' and messages[-1].content | length == 2 %}"
    save_student(copied.root / "student", template=refusal + "{{ raise_exception('No') }}{% endif %}" + TEMPLATE)
    assert "the student's chat template refuses" in copied("cache", "cache.teacher_records=0").ok().err
    assert len(GOLD) < len(copied.sequences("train")) < len(trained.sequences("train"))


def test_a_change_of_the_teachers_format_asks_it_again(trained):
    def replies_name(*overrides):
        return trained.task(*overrides).teacher_spec.replies["train"].name

    assert replies_name("data.max_tokens=100") == replies_name() != replies_name("data.as_chat=false")


def test_a_student_with_the_teachers_vocabulary_keeps_its_own_template_only_if_asked(project):
    student = shutil.copytree(project.data / "teacher", project.root / "same")
    (student / "chat_template.jinja").write_text(TEMPLATE.replace("<EOT>", "<|end|>"))
    assert project.task(f"student.model={student}").student_spec.weights() == {"ce": 0.5, "kl": 1}

    overrides = [f"student.model={student}", f"student.tokenizer={student}", "cache.teacher_records=0"]
    assert project.task(*overrides).student_spec.weights() == {"ce": 0.5}
    project("cache", *overrides).ok()
    first_ids = project.sequences("train", *overrides)[0]["ids"]
    assert transformers.AutoTokenizer.from_pretrained(student).decode(first_ids).startswith("[user] 0+0?")


def test_with_no_teacher_the_student_has_only_its_own_tokens(project):
    project.write_rows("val.jsonl", [{"prompt": "9+9?", "completion": "It is 18."}])
    overrides = ["teacher.replies.max_tokens=0", "loss.kl=0", "data.max_examples=4"]
    with watching_the_teacher() as asked:
        project("cache", *overrides).ok()
    assert asked.loads == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.root / "student")
    labels = [label.strip() for _, label in prompts_and_labels(project.sequences("train", *overrides), tokenizer)]
    assert labels == [f"{reply}<EOT>" for reply in GOLD.values()]


def test_with_no_teacher_the_template_options_name_the_tokens_and_no_teacher_takes_those(trained):
    def tokens_name(*overrides):
        plain = ["teacher.replies.max_tokens=0", "teacher.system=null", "student.default_system=false"]
        return trained.task(*plain, *overrides).teacher_spec.tokens["train"].name

    assert tokens_name("loss.kl=0") != tokens_name("loss.kl=0", "teacher.template_options.hurry=true")
    # The same model as a teacher has the same cache, and needs its own prompts in the tokens.
    assert tokens_name("loss.kl=0") != tokens_name(f"teacher.model={trained.root / 'student'}")


def test_the_teacher_is_scored_again_if_its_prompts_lose_their_template(copied):
    save_student(copied.root / "student")
    copied.write_rows("val.jsonl", [{"prompt": "9+9?", "completion": "It is 18."}])
    overrides = ["teacher.system=null", "data.max_examples=4", "data.test=[]"]
    copied("cache", *overrides).ok()
    with watching_the_teacher() as asked:
        copied("cache", *overrides, "data.as_chat=false").ok()
    tokenizer = transformers.AutoTokenizer.from_pretrained(copied.data / "teacher")
    assert tokenizer.encode("9+9?") in asked.prompts


@pytest.mark.parametrize(
    ("overrides", "phrase"),
    [
        (["loss.kl=1"], "loss.kl is 1. The student has another tokenizer than the teacher, so there is no KL term"),
        (["loss.ce=0"], "Set loss.ce=1"),
        (["train.metric=kl"], "Choose a validation score"),
        (["teacher.replies.max_tokens=0", "student.tokenizer=./other"], "only from the teacher's replies"),
        (["teacher.replies.max_tokens=0", "teacher.system=null", "teacher.generate=8"], "with no teacher.generate"),
    ],
)
def test_a_recipe_that_needs_the_teachers_tokens_is_refused_before_the_teacher_runs(trained, overrides, phrase):
    with watching_the_teacher() as asked:
        trained("cache", *overrides).refused(phrase)
    assert asked.loads == 0


def test_a_teacher_with_no_usable_reply_is_refused_with_the_counts(project):
    project("cache", "teacher.replies.valid_json=true").refused("replies left out, which are not valid JSON: ")
