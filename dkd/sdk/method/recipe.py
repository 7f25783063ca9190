"""The recipe keys that every `Method` has."""

from typing import Any, Literal, Self

from pydantic import model_validator

from dkd.config import recipe
from dkd.config.corpus import TextCorpusData
from dkd.config.recipe import Count, Name, Section, SplitName, Whole


class Data(TextCorpusData):
    """The `data` section of a method's recipe. Keys that a subclass adds shape the cache."""

    train: SplitName = "train"
    """The split to train on."""
    validation: SplitName = "val"
    """The split that picks the best checkpoint."""
    test: list[SplitName] = []  # noqa: RUF012
    """The splits that are scored at the end."""
    holdout: Count | Literal["auto"] = "auto"
    """The training examples to validate on if `val` has no file: a number, of at most 5% of them, or `auto`."""
    exclude_overlap: bool = True
    """Leave a training example out if a validation or test example has the same `example_key`."""

    @model_validator(mode="after")
    def _check_corpora(self) -> Self:
        self.refuse_scored_corpora([self.validation, *self.test])
        return self


class Teacher(Section):
    """The `teacher` section of a method's recipe. All of its keys shape the cache."""

    model: Name
    """A Hugging Face model, by hub name or folder."""
    batch_size: Count = 32
    """The number of records in one of the teacher's batches."""


class Student(Section):
    """The `student` section of a method's recipe."""

    model: Name | None = None
    """The Hugging Face model that the student starts from, if any."""


class Train(recipe.Train):
    batch_size: Count = 32
    """The number of examples in a global batch."""
    batch_tokens: Count | None = None
    """The number of tokens in a global batch, in place of `batch_size`. The method must have `count_tokens`."""
    warmup_steps: Whole | Literal["auto"] = "auto"
    """The number of steps over which the learning rate rises to its peak. `auto` fits it to the run's length."""
    validate_every: Count | Literal["auto"] | None = "auto"
    """The steps between validations, or `auto` for 4 to 20 in all, or `null` for one an epoch. A run ends with one."""

    @model_validator(mode="before")
    @classmethod
    def _let_a_ratio_replace_the_default_warmup(cls, values: Any) -> Any:
        if isinstance(values, dict) and "warmup_ratio" in values:
            return {"warmup_steps": 0} | values
        return values


class Recipe(recipe.Recipe):
    """The recipe of a `Method`. A subclass gives `loss` a section with a `Weight` for each term."""

    data: Data = Data()
    teacher: Teacher
    student: Student = Student()
    loss: Section
    train: Train

    def affects_evaluation(self, key: str) -> bool:
        """Counts every `student.*` key too, since a method's `collate` and `load` may read any of them."""
        return key.startswith("student.") or super().affects_evaluation(key)
