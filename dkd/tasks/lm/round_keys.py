"""Declares the recipe keys `rounds.*` of `task: lm`."""

from pydantic import Field

from dkd.api import Count, Positive, Section, Weight, Whole


class Rounds(Section):
    """Holds the keys `rounds.*`, which go on training the student on its own replies."""

    count: Whole = 0
    """How many [on-policy rounds](../guides/rounds.md) follow the first phase of training."""
    share: float = Field(default=1, gt=0, le=1)
    """The share of the training prompts that the student answers in a round. Each round draws its own."""
    temperature: Weight = 1
    """The temperature at which the student writes. 0 is greedy."""
    epochs: Count = 1
    """How many times a round trains on its replies."""
    lr: Positive | None = None
    """The peak learning rate of a round. Unset: a third of `train.lr`."""
    number: Whole = 0
    """dkd sets this in the recipe of each round, from 1. The export of `train.start_from` then writes the replies."""
