"""Refuses a student or a teacher that does not fit the recipe, from configurations and tokenizers alone."""

from typing import Any

from dkd import api
from dkd.tasks.lm.recipe import LmRecipe

_PROBE = "Zoë's 12 345 naïve\tcafés —\n\n  x=[1.50]; 你好"


def vocabulary_size(recipe: LmRecipe, tokenizer: Any) -> int:
    """The teacher's output layer may be padded beyond its tokenizer, or lack its last added tokens."""
    return min(len(tokenizer), api.load_config(recipe.teacher.model).get_text_config().vocab_size)


def check_models(recipe: LmRecipe) -> None:
    """A student's model that is not on this machine is checked when it trains."""
    teacher, student = recipe.teacher.model, recipe.student.model
    if not (tokenizer := api.load_tokenizer(teacher)).is_fast:
        raise api.UserError(f"The tokenizer of {teacher} gives no offsets. Save it with a tokenizer.json.")
    _refuse_longer(teacher, recipe.data.max_tokens)
    if not student or api.source_of_model(student, required=False, weights=False).digest:
        check_student(recipe, tokenizer, vocabulary_size(recipe, tokenizer))


def check_student(recipe: LmRecipe, tokenizer: Any, words: int) -> None:
    name, layers = recipe.student_start, recipe.student.layers
    if recipe.student.model:
        _refuse_other_tokenizer(name, api.load_tokenizer(name), tokenizer)
    _refuse_longer(name, recipe.data.max_tokens)
    config = api.load_config(name).get_text_config()
    if not set(range(config.vocab_size, words)) <= tokenizer.added_tokens_decoder.keys():  # Those get new rows.
        raise api.UserError(f"{name} has {config.vocab_size:,} outputs for {words:,} tokens. It needs as many.")
    if layers and max(layers) >= (depth := config.num_hidden_layers):
        raise api.UserError(f"student.layers has {max(layers)}, and the layers of {name} are 0 to {depth - 1}.")


def _refuse_longer(name: str, longest: int) -> None:
    if (most := getattr(api.load_config(name).get_text_config(), "max_position_embeddings", longest)) < longest:
        raise api.UserError(f"data.max_tokens is {longest}, and {name} reads {most}. Lower it.")


def _refuse_other_tokenizer(name: str, students: Any, teachers: Any) -> None:
    ours, theirs = ({number: token for token, number in one.get_vocab().items()} for one in (students, teachers))
    differences = (
        f"token {number} is {ours.get(number)!r}, and the teacher's is {theirs.get(number)!r}"
        for number in sorted(ours.keys() | theirs.keys())
        if ours.get(number) != theirs.get(number)
    )
    if not (first := next(differences, None)) and students.tokenize(_PROBE) != teachers.tokenize(_PROBE):
        first = f"it cuts {_PROBE!r} into {students.tokenize(_PROBE)}, and the teacher's {teachers.tokenize(_PROBE)}"
    if first:
        raise api.UserError(f"{name} has another tokenizer than the teacher: {first}. Choose a model of its family.")
