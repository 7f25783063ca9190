"""dkd's Python interface: run a recipe, or add a task. Every other module is private."""

from dkd.cluster.command import run
from dkd.errors import Failure, UserError
from dkd.plugin.method import Data, Method, Recipe, Record, Student, Teacher, Tensors
from dkd.plugin.models import load_model, load_tokenizer
from dkd.recipe import Section, Weight

__all__ = [
    "Data",
    "Failure",
    "Method",
    "Recipe",
    "Record",
    "Section",
    "Student",
    "Teacher",
    "Tensors",
    "UserError",
    "Weight",
    "load_model",
    "load_tokenizer",
    "run",
]
