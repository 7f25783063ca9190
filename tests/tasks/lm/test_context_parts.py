"""The parts of a prompted teacher that need no model: its prompts, the student's template, and the checks."""

import json
import random
from collections import Counter

import pytest
import torch
import transformers
from safetensors.torch import save

from dkd.api import UserError
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.reply_checks import ReplyChecks, is_json
from dkd.tasks.lm.student_template import load_student_encoder
from dkd.tasks.lm.teacher_keys import LmTeacherConfig
from dkd.tasks.lm.tokens import predicted_positions
from dkd.tasks.lm.views import TeacherPrompts, teacher_view
from tests.tasks.lm import templates
from tests.tasks.lm.templates import assistant, tokenizer_for, user

DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}{{ '<|start|>system\nYou are tiny.<|end|>\n' }}{% endif %}"


def recipe_with(model="none", *, student=None, **teacher):
    sections = {"teacher": {"model": str(model), **teacher}, "student": student or {}, "train": {"steps": 1}}
    return LmRecipe.model_validate({"task": "lm", "output": "run", "data": {"root": "."}, **sections})


def save_teacher(folder, template):
    """Saves a teacher whose weights are never loaded."""
    tokenizer_for(template).save_pretrained(folder)
    transformers.LlamaConfig(eos_token_id=None).save_pretrained(folder)
    (folder / "model.safetensors").write_bytes(save({"unused": torch.zeros(1)}))
    return folder


def row_of(*messages):
    return {"messages": list(messages), "loss_start": 0, "location": "a row"}


def views_of(recipe, row):
    """Returns the student's encoder, and each of a row's sequences as the student and as the teacher read it."""
    encoder = load_student_encoder(recipe)
    prompts = TeacherPrompts(LmData(recipe).context, encoder)
    sequences = encoder.sequences(row, Counter())
    prompts.add(row, sequences)
    return encoder, [(sequence, teacher_view(sequence, prompts.opening)) for sequence in sequences]


def labels_of(sequence):
    return [sequence["ids"][position] for position in predicted_positions(sequence)]


@pytest.mark.parametrize("name", ["PLAIN", "CHANNELS", "NO_END", "MOVING_SYSTEM", "NUMBERED", "EMPTY_THOUGHT"])
def test_the_teacher_reads_its_templates_own_prompt_and_then_the_students_labels(tmp_path, name):
    (tmp_path / "examples.csv").write_text("prompt,completion\nUp,Down\n")
    teacher = save_teacher(tmp_path / "teacher", templates.BY_NAME[name])
    recipe = recipe_with(teacher, system="Negate.", examples=str(tmp_path / "examples.csv"))
    own_system = {"role": "system", "content": "Be kind."}
    chat = [user("Hot"), assistant("Cold"), user("Wet"), assistant("Dry")]
    encoder, views = views_of(recipe, row_of(own_system, *chat))

    opening = [{"role": "system", "content": "Negate.\n\nBe kind."}, user("Up"), assistant("Down")]
    replies_before = 0
    for student_view, view in views:
        messages = [*opening, *chat[: 2 * replies_before + 1]]
        expected = encoder.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert encoder.tokenizer.decode(view["ids"][: view["spans"][0][0]]).startswith(expected)
        assert labels_of(view) == labels_of(student_view)
        assert "Negate" not in encoder.tokenizer.decode(student_view["ids"])
        replies_before += len(view["spans"])
    assert replies_before == 2


def test_template_options_reach_the_teacher_and_are_fixed_in_the_students_template(tmp_path):
    teacher = save_teacher(tmp_path, templates.PLAIN + "{{ 'Quick: ' if add_generation_prompt and hurry is false }}")
    recipe = recipe_with(teacher, template_options={"hurry": "False"})
    row = row_of(user("Hot"), assistant("Cold")) | {"reply_ids": [70]}
    encoder, [(student_view, view)] = views_of(recipe, row)

    served = encoder.tokenizer.apply_chat_template([user("Hot")], add_generation_prompt=True, hurry=True)["input_ids"]
    assert view["ids"] == student_view["ids"] == [*served, 70]
    assert encoder.tokenizer.decode(served) == "<|start|>user\nHot<|end|>\n<|start|>assistant\nQuick: "
    with pytest.raises(UserError, match="sets hurry to True"):
        views_of(recipe, row | {"options": {"hurry": True}})


@pytest.mark.parametrize("default", [DEFAULT_SYSTEM, DEFAULT_SYSTEM.replace("\n", "\\n"), ""])
def test_a_default_system_prompt_is_removed_and_a_chats_own_is_kept(tmp_path, default):
    teacher = save_teacher(tmp_path, default + templates.PLAIN)
    tokenizer = load_student_encoder(recipe_with(teacher, student={"default_system": False})).tokenizer
    for chat in ([user("Hi")], [{"role": "system", "content": "You are tiny."}, user("Hi")]):
        expected = tokenizer.apply_chat_template(chat, chat_template=templates.PLAIN, tokenize=False)
        assert tokenizer.apply_chat_template(chat, tokenize=False) == expected


def test_a_default_system_prompt_that_cannot_be_removed_is_refused(tmp_path):
    teacher = save_teacher(tmp_path, DEFAULT_SYSTEM.replace("You are ", "You are ' + '") + templates.PLAIN)
    with pytest.raises(UserError, match="cannot take this out"):
        load_student_encoder(recipe_with(teacher, student={"default_system": False}))


@pytest.mark.parametrize(
    ("keys", "text", "fault"),
    [
        ({}, "Anything", None),
        ({}, "<think>Hm.</think>\n", "are empty"),
        ({"valid_json": True}, '<think>{</think> {"a": [1]}', None),
        ({"valid_json": True}, '```json\n{"a": 1}\n```', "not valid JSON"),
        ({"valid_json": True}, '{"a": NaN}', "not valid JSON"),
        ({"valid_json": True}, "4", "not valid JSON"),
        ({"pattern": "^[0-9]+$"}, "42", None),
        ({"pattern": "^[0-9]+$"}, "It is 42", "no match"),
    ],
)
def test_a_reply_is_kept_only_if_it_ended_and_passes_the_checks(keys, text, fault):
    checks = ReplyChecks(recipe_with(replies={"max_tokens": 9, **keys}))
    found = checks.fault(row_of(user("?")), text, has_ended=True)
    assert fault in found if fault else found is None
    assert "cut off" in checks.fault(row_of(user("?")), text, has_ended=False)


@pytest.mark.parametrize(("body", "message"), [("1 / 0", "ZeroDivisionError"), ("None", "must give True or False")])
def test_a_function_that_fails_or_gives_no_verdict_is_refused(tmp_path, body, message):
    (tmp_path / "check.py").write_text(f"def keep(prompt, reply):\n    return {body}\n")
    checks = ReplyChecks(recipe_with(replies={"max_tokens": 9, "function": f"{tmp_path / 'check.py'}:keep"}))
    with pytest.raises(UserError, match=message):
        checks.fault(row_of(user("?")), "Yes", has_ended=True)


def random_value(rng, depth=0):
    if depth and rng.random() < 0.3 * depth:
        return rng.choice([None, True, -7, 1.5e-9, "", 'é "}\n'])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {f"key {index}": item for index, item in enumerate(items)}


def test_any_json_object_or_list_is_valid_and_no_part_of_one():
    rng = random.Random(0)
    for _ in range(300):
        text = json.dumps(random_value(rng), indent=rng.choice([None, 2]), ensure_ascii=False)
        assert is_json(text)
        assert not is_json(text[: rng.randrange(len(text))])
        assert not is_json(text + text)
    assert not is_json("[" * 100_000)


def test_an_option_comes_back_from_a_recipes_text_with_its_type():
    rng = random.Random(0)
    values = [True, False, "low", "007", "1.2.3", "nan"]
    values += [rng.randint(-999, 999) for _ in range(50)]
    values += [round(rng.uniform(1, 9), 3) for _ in range(50)]
    for value in values:
        parsed = LmTeacherConfig(model="none", template_options={"name": str(value)}).template_options["name"]
        assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        ({"replies": {"valid_json": True}}, "needs teacher.replies.max_tokens"),
        ({"replies": {"max_tokens": 9, "count": 2, "temperature": 0}}, "needs a temperature above 0"),
        ({"replies": {"max_tokens": 9, "pattern": "("}}, "regular expression"),
        ({"system": "Add.", "system_file": "system.txt"}, "both set"),
        ({"system": "Add.", "generate": 9}, "teacher.replies.max_tokens=9"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(teacher, message):
    with pytest.raises(ValueError, match=message):
        recipe_with(**teacher)
