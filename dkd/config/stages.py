"""The names of a recipe's stages. `dkd/pipeline.py` runs them."""

from enum import StrEnum


class Stage(StrEnum):
    FETCH = "fetch"
    DATA = "data"
    TEACHER = "teacher"
    CACHE = "cache"
    TRAIN = "train"
