"""The names that a recipe may give for a model that reads photographs."""

from dkd.config.recipe import SEEDED

SEEDED_BLIP = f"{SEEDED}-blip"
"""This name stands for a tiny BLIP with random weights, drawn from a fixed seed."""
RESNET = "microsoft/resnet-50"


def is_seeded(name: str) -> bool:
    """Returns whether a name stands for a model with random weights from a fixed seed, which has no files."""
    return name in (SEEDED, SEEDED_BLIP)
