"""Declares the keys of the records and predictions that this task passes around. All are plain dictionaries."""

from typing import TypeAlias

from dkd.api import Record

RowRecord: TypeAlias = Record
"""A row of the corpus, before it is tokenized. It is never stored.

`layouts.Row.record` gives plain text only the key `text`, and gives a chat these keys:

    messages         The messages, in the form that `messages.py` describes.
    loss_start       The index of the first message that may count in the loss. Earlier replies are only context.
    has_text_prompt  Optional. Whether the row's prompt was a string, so that it can do without a chat template.
    tools            Optional. The JSON schemas of the tools that the model may call, or None.
    options          Optional. Further variables of the chat template, such as `enable_thinking`.

`LmData.read` adds these to both kinds of row:

    location         The row's file and line, for error messages.
    key              A digest of the last reply's prompt, or of the plain text, by which overlap is found.
    earlier_keys     Optional. The same digest for each earlier reply.
    corpus           In the training split only. The name of the row's corpus.

A very long document is read as a record for each of its passages. These have the document's `key`, and:

    text_before      Optional. The end of the text before the passage, unless the passage begins its document.
    goes_on          Optional. True, unless the passage ends its document.

A row whose last message the teacher wrote has:

    reply_row        The index of that reply in the column of the teacher's replies.
    reply_ids        Optional. The reply's tokens as the teacher wrote them, if they are the student's tokens too.
    is_generated     In a scored split only. True.

`TokensColumn.read_scanned` repeats a row for each sequence that the row makes, and adds:

    sequence_index   Which of the row's sequences this record stands for, from 0.
"""

SequenceRecord: TypeAlias = Record
"""A sequence of tokens. The cache stores it, so its keys cannot be renamed.

    ids              The token ids.
    spans            The start and the stop in `ids` of each run of labels, the tokens that count in the loss.
    key              The row's `key`.
    earlier_keys     Optional. The row's `earlier_keys`.
    text             In a scored split only. The start of the row's text, for people to read.
    is_generated     In a scored split only, and optional. True if the teacher wrote the reply.
    reply_row        Optional. The row's `reply_row`.
    teacher_prompt   Optional. What the teacher reads in place of the tokens before the first label. See `views.py`.
    teacher_labels   Only in a trimmed vocabulary. The number of labels that the sequence has in the teacher's tokens.
    scored_turn      Optional. For a teacher that cannot read the tokens, the `chat` before the last reply, and that
                     reply as its `reference`, which is None if `data.max_tokens` cut it.

When a scored split is read from the cache, each record also has the arrays of `target_format.TARGET_STORE`, and a
digest of the teacher under `target_column.TEACHER_DIGEST_KEY`.
"""

Prediction: TypeAlias = Record
"""What a model makes of one example. A run stores it, so its keys cannot be renamed.

    tokens           The number of labels, or else the `teacher_labels`, so that perplexities can be compared.
    nll              The model's negative log-likelihood of the labels.
    kl               KL(teacher ‖ model), summed over the labels. Only with the teacher's targets.
    agreed           The number of labels at which the two have the same likeliest token. Only with those targets.

A model that gives only text has none of those. An example that has a prompt also has these, unless it is beyond
what a validation or `score.max_replies` allows:

    prompt           The texts of the messages before the example's last turn, as `prompt_text` gives them.
    reply            The text that the model wrote for the example's last turn.
    ended            Whether the model ended that reply by itself, within its limit of tokens.
    reference        The example's own reply to that turn. It is absent if `data.max_tokens` cut it.
    grade            What `score.function` gave the reply. It is added when a run writes its predictions.
"""

IS_GENERATED = "is_generated"
REPLY_ROW = "reply_row"
REPLY_IDS = "reply_ids"
SCORED_TURN = "scored_turn"
TEACHER_LABELS = "teacher_labels"
TEACHER_PROMPT = "teacher_prompt"


def row_text(record: Record) -> str:
    """Returns a row's plain text, or its messages' texts with a line break between them. A scored sequence keeps it."""
    if "text" in record:
        return record["text"]
    return "\n".join(message["content"] for message in record.get("messages", ()))


def prompt_text(record: Record, reference: str) -> str:
    """Returns the texts of the messages before a record's own reply, which is `reference`."""
    text = row_text(record)
    if not reference or record.get(IS_GENERATED):
        return text
    before, found, _ = text.rpartition(reference)
    return before.rstrip() if found else text


def targets_key(sequence: SequenceRecord, vocab_size: int) -> object:
    """Returns what a sequence's targets are looked up by. Stored caches hold its digest, so it must not change."""
    return [vocab_size, sequence["ids"], sequence["spans"]]
