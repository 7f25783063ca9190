"""What a model wrote for one prompt."""

from collections.abc import Container
from typing import NamedTuple, Self


class Generation(NamedTuple):
    """The tokens that a model wrote for one prompt."""

    token_ids: list[int]
    """The new tokens, up to and including the stop token."""
    is_cut: bool
    """Whether the model reached its limit of length before it wrote a stop token."""

    @classmethod
    def up_to_stop(cls, token_ids: list[int], stop_token_ids: Container[int]) -> Self:
        """Keeps the tokens up to the first stop token. What follows that in a batch's row is padding."""
        for position, token_id in enumerate(token_ids):
            if token_id in stop_token_ids:
                return cls(token_ids[: position + 1], is_cut=False)
        return cls(token_ids, is_cut=True)
