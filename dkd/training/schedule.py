"""Gives the learning rate as a function of the step alone, so that neither ranks nor resumes can shift it."""

import math

from dkd.config.recipe import Train


def learning_rate(train: Train, step: int, total_steps: int) -> float:
    """Returns the learning rate of a step, counted from 1.

    It rises linearly through the warm-up. The linear and cosine schedules would reach 0 one step after the last.
    """
    warmup_steps = train.warmup_steps or math.ceil(train.warmup_ratio * total_steps)
    if step <= warmup_steps:
        return train.lr * step / warmup_steps

    # The progress is 0 at the first step after the warm-up, which therefore has the full rate.
    progress = (step - warmup_steps - 1) / (total_steps - warmup_steps)
    factors = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "inverse_sqrt": math.sqrt(warmup_steps / step),
    }
    return train.lr * factors[train.schedule]
