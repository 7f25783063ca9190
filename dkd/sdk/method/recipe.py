"""The recipe keys that every `Method` has."""

from dkd.config import recipe
from dkd.config.recipe import Count, Folder, Name, Section, SplitName


class Data(Section):
    root: Folder | None = None
    """The folder that holds a CSV, TSV, JSON or JSONL file for each split, named after it."""
    train: SplitName = "train"
    """The split to train on."""
    validation: SplitName = "val"
    """The split that picks the best checkpoint."""
    test: list[SplitName] = []  # noqa: RUF012
    """The splits that are scored at the end."""


class Teacher(Section):
    model: Name
    """A Hugging Face model, by hub name or folder."""
    batch_size: Count = 32
    """Records that the teacher is given at once."""


class Student(Section):
    model: Name | None = None
    """Any Hugging Face model that the student starts from."""


class Train(recipe.Train):
    batch_size: Count = 32
    """Examples in a global batch."""
    batch_tokens: Count | None = None
    """Tokens in a global batch, in place of `batch_size`. The method must have `count_tokens`."""


class Recipe(recipe.Recipe):
    data: Data = Data()  # type: ignore[assignment]
    teacher: Teacher
    student: Student = Student()
    loss: Section
    train: Train

    def affects_evaluation(self, key: str) -> bool:
        """A method's `collate` and `load` may read any of its student's keys."""
        return key.startswith("student.") or super().affects_evaluation(key)
