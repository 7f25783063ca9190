"""Chooses the batches of a validation for which a model writes text, which costs far more than scoring given text."""

from typing import NamedTuple

import numpy as np


class ValidationBatch(NamedTuple):
    """Says which of a validation's batches a predictor is given. None of it depends on the ranks or on the step.

    A predictor gets it by having a method `predict_validation(records, counts, batch)`, which validation then calls in
    place of `predict`.
    """

    position: int
    """The batch's position in the split, from 0."""
    batch_count: int
    """The number of batches in the split."""
    steps_between_validations: int

    def is_among(self, count: int) -> bool:
        """Returns whether this is one of `count` batches that are the same in every validation.

        The first batch is always one of them, since `samples/` shows its examples. The others are spread over the
        split, which may be sorted. The last batch may be nearly empty, and so is taken last.
        """
        if self.position == 0 or count >= self.batch_count:
            return True
        inner_positions = np.random.default_rng(0).permutation(np.arange(1, self.batch_count - 1))
        return self.position in inner_positions[: max(0, count - 1)]
