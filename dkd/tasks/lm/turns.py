"""Finds the turn of a scored example that a model replies to, and how long its reply may be."""

from typing import NamedTuple

from dkd.tasks.lm.generation import reply_limit
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import IS_GENERATED, Prediction, SequenceRecord, prompt_text, row_text
from dkd.tasks.lm.tokens import Encoder

_SHORTEST_DEFAULT_LIMIT = 256
_ROOM_OVER_REFERENCE = 1.5
MAX_TOKENS_BEFORE_TEXT = 3
"""Before its labels, plain text has at most its start tokens and one token of the window before."""
_CHARACTERS_COMPARED = 20


class ScoredTurn(NamedTuple):
    """The last turn of an example that counts in the loss. Earlier replies are the example's own."""

    prompt_ids: list[int]
    prompt: str
    reference: str | None
    """The example's own reply, or None if `data.max_tokens` cut it."""
    limit: int
    """The most tokens that a model may write."""

    def prediction(self, reply_ids: list[int], encoder: Encoder) -> Prediction:
        """Returns the keys of a prediction that concern the reply, for a model that wrote these tokens."""
        prediction: Prediction = {
            "prompt": self.prompt,
            "reply": encoder.reply_text(reply_ids),
            "ended": encoder.has_ended(reply_ids),
        }
        if self.reference is not None:
            prediction["reference"] = self.reference
        return prediction


def last_turn(sequence: SequenceRecord, encoder: Encoder, recipe: LmRecipe) -> ScoredTurn | None:
    """Returns the last turn of a sequence of a scored split, or None if the sequence is plain text."""
    start, stop = sequence["spans"][-1]
    prompt_ids = sequence["ids"][:start]
    reference_ids = sequence["ids"][start:stop]
    reference = encoder.reply_text(reference_ids)

    is_generated = sequence.get(IS_GENERATED)
    if is_generated and recipe.teacher.generate:
        # The reference is the teacher's reply, so any other model is cut no later than the teacher was.
        teacher_limit = reply_limit(start, recipe)
        limit = min(teacher_limit, recipe.score.max_new_tokens or teacher_limit)
        return ScoredTurn(prompt_ids, row_text(sequence), reference, limit)

    may_be_text = start <= MAX_TOKENS_BEFORE_TEXT and not is_generated
    if may_be_text and not _is_short_prompt(sequence, prompt_ids, reference, encoder):
        return None
    is_cut = stop >= recipe.data.max_tokens and not encoder.has_ended(reference_ids)
    prompt = prompt_text(sequence, reference)
    return ScoredTurn(prompt_ids, prompt, None if is_cut else reference, limit_for(len(reference_ids), recipe))


def limit_for(reference_length: int, recipe: LmRecipe) -> int:
    """Returns the most tokens that a model may write for an example whose own reply has this many.

    The default takes few values, since only replies with the same limit share a batch.
    """
    if recipe.score.max_new_tokens:
        return recipe.score.max_new_tokens
    limit = _SHORTEST_DEFAULT_LIMIT
    while limit < _ROOM_OVER_REFERENCE * reference_length:
        limit *= 2
    return limit


def _is_short_prompt(sequence: SequenceRecord, prompt_ids: list[int], reference: str, encoder: Encoder) -> bool:
    """Tells a prompt of a word or two, with no chat template, from the tokens that open a plain text.

    A stored sequence does not say which it is. But its `text` has a line break between a prompt and its reply, where
    the tokens have none.
    """
    prompt = encoder.tokenizer.decode(prompt_ids, skip_special_tokens=True)
    joined = encoder.tokenizer.decode(sequence["ids"], skip_special_tokens=True)
    first_line, line_break, rest = sequence["text"].partition("\n")

    is_split_there = bool(line_break) and first_line.strip() == prompt.strip() != ""
    has_reply_after = rest.lstrip().startswith(reference[:_CHARACTERS_COMPARED])
    tokens_spell_text = sequence["text"].lstrip().startswith(joined.strip()[: len(prompt) + _CHARACTERS_COMPARED])
    return is_split_there and has_reply_after and not tokens_spell_text
