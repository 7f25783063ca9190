"""Declares the recipe keys `rounds.*`, and turns a recipe that has rounds into one plain recipe for each phase."""

from typing import TYPE_CHECKING

from pydantic import Field

from dkd.api import Count, Positive, Section, Weight, Whole

if TYPE_CHECKING:
    from dkd.tasks.lm.recipe import LmRecipe

_DEFAULT_SHARE_OF_LR = 1 / 3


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


def phases_of(recipe: "LmRecipe") -> list["LmRecipe"]:
    """Returns the recipes of the first phase and of each round. The last has the recipe's own output."""
    rounds = recipe.rounds
    if not rounds.count:
        return [recipe]

    earlier_names = ["first-phase", *(f"round-{number}" for number in range(1, rounds.count))]
    outputs = [*(recipe.output / name for name in earlier_names), recipe.output]
    phases = [recipe.model_copy(update={"output": outputs[0], "rounds": Rounds()})]
    for number in range(1, rounds.count + 1):
        train_keys = {
            "start_from": outputs[number - 1],
            "steps": None,
            "epochs": rounds.epochs,
            "lr": rounds.lr or _DEFAULT_SHARE_OF_LR * recipe.train.lr,
            "score_before": False,  # The phase before has its own scores.
        }
        changes = {
            "output": outputs[number],
            "rounds": rounds.model_copy(update={"count": 0, "number": number}),
            "train": recipe.train.model_copy(update=train_keys),
            "loss": recipe.loss.model_copy(update={"ce": 0.0}),
        }
        phases.append(recipe.model_copy(update=changes))
    return phases
