"""dkd's Python interface: run a recipe, or add a task. Every other module is private."""

from dkd.config.recipe import Recipe as BaseRecipe
from dkd.config.recipe import Section, Weight
from dkd.errors import Failure, UserError
from dkd.io.digests import Source
from dkd.launch.command import run
from dkd.models.hub import Model
from dkd.models.placement import place
from dkd.task.base import Task
from dkd.task.data import DataSpec, Record, Splits
from dkd.task.method.hooks import Metric, Tensors
from dkd.task.method.loading import load_model, load_tokenizer
from dkd.task.method.method import Method
from dkd.task.method.recipe import Data, Recipe, Student, Teacher
from dkd.task.metrics import MetricsSpec, Statistics
from dkd.task.student import (
    ByExamples,
    ByTokens,
    CardInfo,
    Collator,
    ParameterCount,
    Predictor,
    StudentModel,
    StudentSpec,
)
from dkd.task.teacher import Assets, Column, Fields, Preprocessor, RecordsColumn, Sample, SplitStats, TeacherSpec

__all__ = ["Failure", "UserError", "run"]
# A task as a `Method`.
__all__ += ["Data", "Method", "Metric", "Recipe", "Record", "Section", "Student", "Teacher", "Tensors", "Weight"]
__all__ += ["load_model", "load_tokenizer"]
# A task as four specs.
__all__ += ["BaseRecipe", "DataSpec", "MetricsSpec", "StudentSpec", "Task", "TeacherSpec"]
__all__ += ["Assets", "Column", "Fields", "Model", "Preprocessor", "RecordsColumn", "Sample", "Source", "SplitStats"]
__all__ += ["ByExamples", "ByTokens", "CardInfo", "Collator", "Predictor", "Splits", "Statistics", "StudentModel"]
__all__ += ["ParameterCount", "place"]
