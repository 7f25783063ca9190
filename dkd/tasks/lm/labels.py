"""Tells the rows that have a reply of their own from those that the teacher is to answer."""

from dkd.tasks.lm.messages import ASSISTANT, REASONING, counts_in_loss
from dkd.tasks.lm.overlap import prompt_of
from dkd.tasks.lm.records import RowRecord


def awaits_reply(record: RowRecord) -> bool:
    """Returns whether a row is a prompt with no completion, or a chat whose last message is not a reply."""
    messages = record.get("messages")
    return bool(messages) and record["messages"][-1]["role"] != ASSISTANT


def has_blank_reply(record: RowRecord) -> bool:
    """Returns whether a row's last reply is empty, which is how many files mark one that is yet to be written."""
    if not record.get("messages"):
        return False
    reply = record["messages"][-1]
    has_other_content = "tool_calls" in reply or REASONING in reply
    return counts_in_loss(reply) and not reply["content"].strip() and not has_other_content


def without_reply(record: RowRecord) -> RowRecord:
    """Returns a chat without any last reply. Its earlier replies stay as context, and are not in the loss."""
    prompt = prompt_of(record)
    return record | {"messages": prompt, "loss_start": len(prompt)}
