"""Turns a recipe that has on-policy rounds into one plain recipe for each phase."""

from dkd.tasks.lm.recipe import LmRecipe
from dkd.tasks.lm.round_keys import Rounds

_DEFAULT_SHARE_OF_LR = 1 / 3


def phases_of(recipe: LmRecipe) -> list[LmRecipe]:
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
