"""Edits the student's copy of a chat template as the recipe asks.

The cache's tokenizer has the edited template, and so does the export. Whatever serves the student thus gives it the
prompts that it was trained on, without being told.
"""

from collections.abc import Callable, Mapping
from typing import Any

from dkd.api import UserError, load_generation_config, load_tokenizer
from dkd.tasks.lm.loading import make_encoder
from dkd.tasks.lm.messages import SYSTEM, USER
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.template import MARK, Chat, ChatTemplate, TemplateRefusal, jinja_assignment
from dkd.tasks.lm.tokens import Encoder

_QUESTION = {"role": USER, "content": "Hello"}


def load_student_encoder(recipe: LmRecipe) -> Encoder:
    """Returns the encoder of the student's sequences. It has the tokenizer and the stop tokens of `teacher.model`."""
    name = recipe.teacher.model
    tokenizer = load_tokenizer(name)
    if tokenizer.chat_template:
        _edit_template(tokenizer, lambda source: _with_options(source, recipe.teacher.template_options))
        if not recipe.student.default_system:
            _remove_default_system(tokenizer, name)
    return make_encoder(tokenizer, load_generation_config(name), recipe.data)


def _edit_template(tokenizer: Any, edit: Callable[[str], str]) -> None:
    """Replaces the source of the tokenizer's template, or of each if it has several."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        tokenizer.chat_template = {name: edit(source) for name, source in template.items()}
    else:
        tokenizer.chat_template = edit(template)


def _with_options(source: str, options: Mapping[str, Any]) -> str:
    """Returns a template that sets those of the options that it reads. A server's own defaults then cannot apply."""
    assignments = ""
    for name, value in options.items():
        if name in source:
            assignments += jinja_assignment(name, value)
    return assignments + source


def _remove_default_system(tokenizer: Any, name: str) -> None:
    """Takes out of the template the system turn that it adds to a chat without one, if it adds any."""
    template = ChatTemplate(tokenizer)
    try:
        with_own_system = _render_probe(template, has_system=True)
    except TemplateRefusal:
        return  # A template that takes no system prompt adds none.

    without_system = _render_probe(template, has_system=False)
    before, _, after = with_own_system.partition(MARK)
    has_default = without_system.startswith(before) and without_system.endswith(after)
    if not has_default or len(without_system) < len(before + after):
        return

    # The turn begins with the last added token before its text. The first after it closes it, and the next opens the
    # user's turn.
    starts_before = template.added_token_starts(before) or [0]
    starts_after = template.added_token_starts(after)
    stop = len(without_system) - len(after) + (starts_after[1] if len(starts_after) > 1 else 0)
    turn = without_system[starts_before[-1] : stop]

    # In the source, a line break may be written as it is or as an escape.
    _edit_template(tokenizer, lambda source: source.replace(turn, "").replace(turn.replace("\n", "\\n"), ""))
    edited = ChatTemplate(tokenizer)
    is_removed = _render_probe(edited, has_system=False) == without_system.replace(turn, "", 1)
    if not is_removed or _render_probe(edited, has_system=True) != with_own_system:
        raise UserError(
            f"student.default_system is false, and dkd cannot take this out of the chat template of {name}: {turn!r}. "
            "Set it to true, or edit the template in a copy of the model."
        )


def _render_probe(template: ChatTemplate, *, has_system: bool) -> str:
    system = [{"role": SYSTEM, "content": MARK}] if has_system else []
    return template.render(Chat([*system, _QUESTION]), as_prompt=True)
