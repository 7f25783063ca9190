"""Says which rows the teacher answers, how many times, and what it is asked for each reply."""

from dkd.api import digest
from dkd.tasks.lm.data import LmData
from dkd.tasks.lm.labels import awaits_reply
from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.records import RowRecord
from dkd.tasks.lm.text_teacher import ChatRequest

_SEED_LIMIT = 1 << 31
"""Servers take a seed as a signed integer of 32 bits."""


def reply_count(record: RowRecord, recipe: LmRecipe, *, is_training: bool) -> int:
    """Returns how many replies the teacher writes to a row. One that has its own reply keeps that, and gets none."""
    replies = recipe.teacher.replies
    if not replies.max_tokens or not awaits_reply(record):
        return 0
    return replies.count if is_training else 1


def requests_for(record: RowRecord, data: LmData, *, is_training: bool) -> list[ChatRequest]:
    """Returns a request for each reply that the teacher writes to a row, with the row in the teacher's context."""
    count = reply_count(record, data.recipe, is_training=is_training)
    if not count:
        return []

    replies = data.recipe.teacher.replies
    is_greedy = replies.sampling_keys(is_training=is_training)["temperature"] == 0
    chat = data.context.apply(record)
    is_plain = bool(chat.get("has_text_prompt")) and not data.config.as_chat

    requests = []
    for number in range(count):
        seed = 0 if is_greedy else _reply_seed(record, number, replies.seed)
        requests.append(ChatRequest(chat["messages"], chat.get("tools"), chat.get("options", {}), seed, is_plain))
    return requests


def _reply_seed(record: RowRecord, number: int, seed: int) -> int:
    """Returns the seed of a row's reply with this `number`. It depends on the prompt, and not on where the row is."""
    prompt_digest = digest([seed, record["messages"], record.get("tools")])
    return (int(prompt_digest, 16) + number) % _SEED_LIMIT
