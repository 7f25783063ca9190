"""The keys of a tagger's recipe."""

from dkd import api


class Data(api.Section):
    root: api.Folder | None = None
    """The folder that holds a table for each split: `train`, `val` and the test splits."""
    test: tuple[api.SplitName, ...] = ()
    """The splits that are scored at the end."""


class Teacher(api.Section):
    model: api.Name
    """A Hugging Face token classifier, by hub name or folder."""
    batch_size: api.Count = 32
    """The number of sentences in one of the teacher's batches."""


class Student(api.Section):
    width: api.Count = 128
    """The width of the student's embeddings and hidden states."""


class Train(api.BaseTrain):
    batch_tokens: api.Count = 2000
    """The number of words in a global batch."""


class Recipe(api.BaseRecipe):
    data: Data  # type: ignore[assignment]
    teacher: Teacher
    student: Student = Student()
    train: Train
