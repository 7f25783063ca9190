"""Defines how a student's loss weights and training data may change in the course of a run.

Most tasks need none of this. `StudentSpec` inherits these members, and by default a run has constant loss weights and
sees each sample once an epoch. The engine follows a curriculum in `training/curriculum.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection

import numpy as np

from dkd.sdk.teacher import Assets, Fields


class Curriculum(ABC):
    """Says which loss terms and which samples each part of a run trains on.

    - To fade a loss term in or out, override `weights_at`. Override `fields_for` too, so that the cache's arrays for
      that term are read only while it is on.
    - To mix corpora in chosen proportions, override `repeats`.
    - To end the run on another mix, such as real data alone, override `final_share` and `final_repeats`.

    Each answer must follow from the recipe and the cache alone, so that a resumed run trains as an unbroken one does.
    """

    @abstractmethod
    def weights(self) -> dict[str, float]:
        """Returns the weight of every loss term that the run uses."""

    def weights_at(self, done: float) -> dict[str, float]:
        """Returns the loss weights once the fraction `done` of the run's steps, from 0 to 1, has been taken.

        A term that is missing from the result is left out of that step's loss. At least one term must remain.
        """
        return self.weights()

    def fields_for(self, terms: Collection[str], fields: Fields) -> Fields:
        """Returns the part of `fields`, the spec's `training_fields`, that a step with only these loss terms reads."""
        return fields

    def repeats(self, assets: Assets) -> np.ndarray | None:
        """Returns how often an epoch has each training sample, or None for once each.

        The array has a value for every sample in the cache's order, or a single value for all. Values need not be
        whole: a sample with 0.5 comes in every second epoch, and a sample with 0 never comes.
        """
        return None

    @property
    def final_share(self) -> float:
        """The fraction of the run's steps, at its end, that use `final_repeats` in place of `repeats`."""
        return 0

    def final_repeats(self, assets: Assets) -> np.ndarray | None:
        """Returns how often each training sample comes during the `final_share`, in the form that `repeats` has."""
        return None
