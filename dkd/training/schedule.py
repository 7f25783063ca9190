"""Gives the learning rate and the validations as functions of the step, so that no rank or resume can shift them."""

import math
from dataclasses import dataclass
from typing import Self

from dkd.config.recipe import Train

# These shape `train.warmup_steps=auto`.
_USUAL_WARMUP_STEPS = 300
_MAX_WARMUP_STEPS = 4000
_MIN_WARMUP_SHARE = 0.01
_MAX_WARMUP_SHARE = 0.2

# These shape `train.validate_every=auto`.
_MIN_VALIDATIONS = 4
_MAX_VALIDATIONS = 20
_TRAINED_PER_VALIDATED = 20
"""Between two validations, a run trains on about this many records for each record of the validation set."""


@dataclass(frozen=True)
class Schedule:
    """A recipe's warm-up and validations, as numbers of steps in one run."""

    train: Train
    total_steps: int
    warmup_steps: int
    validate_every: int | None
    """The number of steps between validations, or None if each epoch ends with one."""

    @classmethod
    def fit(cls, train: Train, total_steps: int, trained_records: float, validation_records: int) -> Self:
        """Works out the keys that follow the run's size.

        Args:
            train: The recipe's section.
            total_steps: The length of the run.
            trained_records: How many records the whole run trains on, counting each as often as it comes.
            validation_records: The size of the validation set.
        """
        if train.warmup_steps == "auto":
            warmup_steps = _fitted_warmup(total_steps)
        else:
            warmup_steps = train.warmup_steps or math.ceil(train.warmup_ratio * total_steps)

        validate_every = train.validate_every
        if validate_every == "auto":
            validate_every = _fitted_validation_interval(total_steps, trained_records, validation_records)
        return cls(train, total_steps, warmup_steps, validate_every)

    def learning_rate(self, step: int) -> float:
        """Returns the learning rate of a step, counted from 1.

        It rises linearly through the warm-up. The linear and cosine schedules would reach 0 one step after the last.
        """
        if step <= self.warmup_steps:
            return self.train.lr * step / self.warmup_steps

        # The progress is 0 at the first step after the warm-up, which therefore has the full rate.
        progress = (step - self.warmup_steps - 1) / (self.total_steps - self.warmup_steps)
        factors = {
            "constant": 1,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "inverse_sqrt": math.sqrt(self.warmup_steps / step),
        }
        return self.train.lr * factors[self.train.schedule]


def _fitted_warmup(total_steps: int) -> int:
    """Returns the usual warm-up, shortened for a short run and lengthened for a very long one."""
    steps = max(_USUAL_WARMUP_STEPS, _MIN_WARMUP_SHARE * total_steps)
    return math.ceil(min(steps, _MAX_WARMUP_SHARE * total_steps, _MAX_WARMUP_STEPS))


def _fitted_validation_interval(total_steps: int, trained_records: float, validation_records: int) -> int:
    """Returns an interval that draws a curve of the score, and still leaves most of the time to training."""
    affordable_count = int(trained_records / (_TRAINED_PER_VALIDATED * max(1, validation_records)))
    count = min(max(affordable_count, _MIN_VALIDATIONS), _MAX_VALIDATIONS)
    interval = math.ceil(total_steps / count)
    # In a run of a few steps, rounding up could cost one of the fewest validations.
    return max(1, min(interval, (total_steps - 1) // (_MIN_VALIDATIONS - 1)))
