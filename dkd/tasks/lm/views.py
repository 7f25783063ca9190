"""Keeps what the teacher reads of a sequence, where its prompt is not the student's.

The two read the same tokens from the sequence's first label on, so their distributions always line up. What the teacher
reads before that is stored in the sequence, under `teacher_prompt`:

    shared           How many tokens it takes from the start of the opening.
    ids              The tokens after those.

The opening holds the teacher's system prompt and worked examples. It is stored once, in the column's assets.
"""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from dkd.api import UserError, load_config, load_generation_config, load_tokenizer
from dkd.tasks.lm.context import TeacherContext
from dkd.tasks.lm.decoding.prefixes import common_prefix
from dkd.tasks.lm.generation import context_length
from dkd.tasks.lm.loading import make_encoder
from dkd.tasks.lm.messages import USER
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import TEACHER_PROMPT, RowRecord, SequenceRecord
from dkd.tasks.lm.tokens import Encoder

_OPENING = "opening.json"
_UNBOUNDED_POSITIONS = 1 << 20
"""This stands for the length that a model can read, if its configuration does not say."""


def load_teacher_reader(recipe: LmRecipe) -> Encoder:
    """Returns the encoder of what the teacher reads. Its limit is the teacher's own, and not `data.max_tokens`."""
    name = recipe.teacher.model
    positions = context_length(load_config(name))
    settings = recipe.data.model_copy(update={"max_tokens": positions or _UNBOUNDED_POSITIONS})
    return make_encoder(load_tokenizer(name), load_generation_config(name), settings)


def encode_opening(context: TeacherContext, reader: Encoder) -> list[int]:
    """Returns the teacher's prompt for a made-up question. Every prompt begins with nearly all of these tokens.

    It refuses a context that the teacher cannot be given.
    """
    name = context.recipe.teacher.model
    if reader.template is None:
        if not context.is_empty:
            raise UserError(f"{name} has no chat template for the teacher's context. Use its instruct version.")
        return []
    for option in context.recipe.teacher.template_options:
        if not reader.template.mentions(option):
            raise UserError(f"teacher.template_options has {option}, which the template of {name} lacks. Check it.")

    question = {"messages": [{"role": USER, "content": "?"}], "loss_start": 1, "location": "The teacher's context"}
    opening = reader.prompt(context.apply(question))
    if len(opening) >= reader.settings.max_tokens:
        raise UserError(
            f"The teacher's context fills all the {reader.settings.max_tokens:,} tokens that {name} reads. Shorten its "
            "system prompt, or give it fewer examples."
        )
    return opening


class TeacherPrompts:
    """Adds the teacher's prompts to the student's sequences. `student` is the encoder that made those."""

    def __init__(self, context: TeacherContext, student: Encoder) -> None:
        self.context = context
        self.student = student
        self.reader = load_teacher_reader(context.recipe)
        self.opening = encode_opening(context, self.reader)

    def add(self, row: RowRecord, sequences: Sequence[SequenceRecord]) -> None:
        """Gives each of a row's sequences its `teacher_prompt`, and refuses one that the teacher could not read."""
        if "text" in row:
            self.context.apply(row)  # This refuses plain text if it would need a context.
            return
        if not sequences:
            return

        for sequence, reply_index in zip(sequences, self.student.first_reply_indices(row), strict=False):
            up_to_reply = row | {"messages": row["messages"][: reply_index + 1], "loss_start": reply_index}
            read = self.reader.sequences(self.context.apply(up_to_reply), Counter())
            prompt_ids = read[0]["ids"][: read[0]["spans"][0][0]] if read else None

            rest_length = len(sequence["ids"]) - sequence["spans"][0][0]
            positions = self.reader.settings.max_tokens
            if prompt_ids is None or len(prompt_ids) + rest_length > positions:
                raise UserError(
                    f"{row['location']} and the teacher's context, which has {len(self.opening):,} tokens, are longer "
                    f"than the {positions:,} that the teacher reads. Shorten the context, or lower data.max_tokens."
                )
            shared = len(common_prefix([self.opening, prompt_ids]))
            sequence[TEACHER_PROMPT] = {"shared": shared, "ids": prompt_ids[shared:]}

    def write_opening(self, assets: Path) -> None:
        (assets / _OPENING).write_text(json.dumps(self.opening))


def read_opening(assets: Path) -> list[int]:
    """Returns the opening in the assets of a column of tokens. One in which the teacher has no prompts has none."""
    path = assets / _OPENING
    return json.loads(path.read_bytes()) if path.exists() else []


def copy_opening(assets: Path, other_assets: Path) -> None:
    """Gives a column whose sequences are made from another's the same opening."""
    (other_assets / _OPENING).write_text(json.dumps(read_opening(assets)))


def teacher_view(sequence: SequenceRecord, opening: list[int]) -> SequenceRecord:
    """Returns a sequence as the teacher reads it. It has the same labels."""
    if TEACHER_PROMPT not in sequence:
        return sequence
    prompt = sequence[TEACHER_PROMPT]
    prompt_ids = opening[: prompt["shared"]] + prompt["ids"]

    first_label = sequence["spans"][0][0]
    shift = len(prompt_ids) - first_label
    spans = [[start + shift, stop + shift] for start, stop in sequence["spans"]]
    return sequence | {"ids": prompt_ids + sequence["ids"][first_label:], "spans": spans}
