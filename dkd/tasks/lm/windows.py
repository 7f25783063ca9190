"""Splits the tokens of a long text into windows, in which each token is predicted exactly once."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dkd.tasks.lm.records import RowRecord


class Window(NamedTuple):
    """A run of tokens, of which those from the index `first_label` on are predicted."""

    ids: list[int]
    first_label: int


class WindowSplitter:
    """Makes windows of at most `max_tokens`.

    A window that does not begin its document opens with any start token that the tokenizer adds, and then with the
    last token of the window before it. Neither is predicted.
    """

    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self.tokenizer = tokenizer
        self.max_tokens = max_tokens

        probe = tokenizer("a", return_special_tokens_mask=True)
        start_token_count = [*probe["special_tokens_mask"], 0].index(0)
        self._start_ids: list[int] = probe["input_ids"][:start_token_count]
        self._opening_ids = self._start_ids[: max_tokens - 2]  # This leaves room for a token and its label.

    def split(self, whole: Window) -> Iterator[Window]:
        """Yields the windows that together predict the labels of a run of any length."""
        yield Window(whole.ids[: self.max_tokens], whole.first_label)

        first_label = len(self._opening_ids) + 1
        labels_per_window = self.max_tokens - first_label
        for start in range(self.max_tokens, len(whole.ids), labels_per_window):
            yield Window(self._opening_ids + whole.ids[start - 1 : start + labels_per_window], first_label)

    def tokenize_passage(self, passage: RowRecord) -> Window:
        """Returns the tokens that a passage has inside its document, after the context for the first of them."""
        text = passage["text"]
        if "text_before" not in passage:
            has_own_start = self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token)
            start_ids = [] if has_own_start else self._start_ids
            return Window(start_ids + self._tokenize(text), first_label=len(start_ids))

        # Some tokenizers put a space before any text that they are given, so the passage follows its real context.
        ids_before = self._tokenize(passage["text_before"])
        joined_ids = self._tokenize(passage["text_before"] + text)
        starts_new_token = joined_ids[: len(ids_before)] == ids_before
        passage_ids = joined_ids[len(ids_before) :] if starts_new_token else self._tokenize(text)

        context_ids = self._opening_ids + ids_before[-1:]
        return Window(context_ids + passage_ids, first_label=len(context_ids))

    def _tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False)["input_ids"]
