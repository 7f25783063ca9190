"""Refuses a student or a teacher that does not fit the recipe, from configurations and tokenizers alone."""

from typing import Any

from dkd.api import UserError, load_config, load_tokenizer, source_of_model
from dkd.tasks.lm.recipe import LmRecipe

_PROBE = "Zoë's 12 345 naïve\tcafés —\n\n  x=[1.50]; 你好"
"""A text that tells apart two tokenizers which have the same vocabulary but normalize or split differently."""


def vocabulary_size(recipe: LmRecipe, tokenizer: Any) -> int:
    """Returns the number of tokens that both the tokenizer and the teacher know.

    The teacher's output layer may be padded beyond its tokenizer, or lack the tokenizer's last added tokens.
    """
    config = load_config(recipe.teacher.model).get_text_config()
    return min(len(tokenizer), config.vocab_size)


def is_on_this_machine(model_name: str) -> bool:
    """Returns whether a model can be loaded here, from a folder or from the hub's cache."""
    return source_of_model(model_name, required=False, weights=False).digest is not None


def check_models(recipe: LmRecipe) -> None:
    """Refuses a teacher or a student that does not fit the recipe.

    A `student.model` that is not on this machine is skipped here, and is checked when training builds it.
    """
    tokenizer = load_tokenizer(recipe.teacher.model)
    check_can_read(recipe.teacher.model, tokenizer, recipe.data.max_tokens)

    student_name = recipe.student.model
    if not student_name or is_on_this_machine(student_name):
        check_student(recipe, tokenizer, vocabulary_size(recipe, tokenizer))


def check_can_read(name: str, tokenizer: Any, max_tokens: int) -> None:
    """Refuses a model whose tokenizer cannot encode the corpus, or that cannot read `max_tokens` tokens."""
    if not tokenizer.is_fast:
        raise UserError(f"The tokenizer of {name} gives no offsets. Save it with a tokenizer.json.")
    _refuse_short_context(name, max_tokens)


def check_student(recipe: LmRecipe, tokenizer: Any, vocab_size: int) -> None:
    """Refuses a student that does not fit the teacher's `tokenizer`, `data.max_tokens` or `student.layers`."""
    name = recipe.student_start
    if recipe.student.model:
        difference = first_difference(load_tokenizer(name), tokenizer)
        if difference and recipe.student.tokenizer:
            raise UserError(f"{name} has another vocabulary than student.tokenizer. Name a model of its own family.")
        if difference:
            raise UserError(
                f"{name} has another tokenizer than the teacher: {difference}. Choose a model of its family, or have "
                "it learn from the teacher's text: set teacher.replies.max_tokens, with no teacher.generate, and run "
                "`dkd cache RECIPE` where both models are."
            )
    _refuse_short_context(name, recipe.data.max_tokens)

    config = load_config(name).get_text_config()
    missing_token_ids = set(range(config.vocab_size, vocab_size))
    if not missing_token_ids <= tokenizer.added_tokens_decoder.keys():  # The student gets new rows for added tokens.
        raise UserError(f"{name} has {config.vocab_size:,} outputs for {vocab_size:,} tokens. It needs as many.")

    layers = recipe.student.layers
    if layers and max(layers) >= config.num_hidden_layers:
        last_layer = config.num_hidden_layers - 1
        raise UserError(f"student.layers has {max(layers)}, and the layers of {name} are 0 to {last_layer}.")


def _refuse_short_context(name: str, max_tokens: int) -> None:
    config = load_config(name).get_text_config()
    context_length = getattr(config, "max_position_embeddings", max_tokens)
    if context_length < max_tokens:
        raise UserError(f"data.max_tokens is {max_tokens}, and {name} reads {context_length}. Lower it.")


def first_difference(student_tokenizer: Any, teacher_tokenizer: Any) -> str | None:
    """Returns a clause that says how the student's tokenizer differs from the teacher's, or None if it does not."""
    student_vocab = {token_id: token for token, token_id in student_tokenizer.get_vocab().items()}
    teacher_vocab = {token_id: token for token, token_id in teacher_tokenizer.get_vocab().items()}
    for token_id in sorted(student_vocab.keys() | teacher_vocab.keys()):
        student_token = student_vocab.get(token_id)
        teacher_token = teacher_vocab.get(token_id)
        if student_token != teacher_token:
            return f"token {token_id} is {student_token!r}, and the teacher's is {teacher_token!r}"

    student_tokens = student_tokenizer.tokenize(_PROBE)
    teacher_tokens = teacher_tokenizer.tokenize(_PROBE)
    if student_tokens != teacher_tokens:
        return f"it cuts {_PROBE!r} into {student_tokens}, and the teacher's {teacher_tokens}"
    return None
