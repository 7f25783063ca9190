"""The learning rate as a function of the step, so that neither ranks nor resumes can shift it."""

import math

from dkd.config.recipe import Train


def learning_rate(train: Train, step: int, total: int) -> float:
    """Steps count from 1. The linear and cosine rates would reach 0 one step after the last."""
    warmup = train.warmup_steps or math.ceil(train.warmup_ratio * total)
    if step <= warmup:
        return train.lr * step / warmup
    progress = (step - warmup - 1) / (total - warmup)
    factors = {
        "constant": 1,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
        "inverse_sqrt": math.sqrt(warmup / step),
    }
    return train.lr * factors[train.schedule]
