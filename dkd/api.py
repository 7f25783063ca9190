"""dkd's Python interface: run a recipe, or add a task. Every other module is private.

A name is imported when it is first used. So a program that only calls `run`, and a task's module of commands, start
without waiting for torch.
"""

import ast
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dkd.commands.options import JsonFlag, RanksOption
    from dkd.commands.output import print_cache_summary, print_result, stdout_to_stderr
    from dkd.commands.plugin import Commands
    from dkd.commands.ranks import start_ranks
    from dkd.config.recipe import Count, Folder, Name, Positive, Section, SplitName, Weight, Whole
    from dkd.config.recipe import Recipe as BaseRecipe
    from dkd.config.recipe import Train as BaseTrain
    from dkd.errors import Failure, UserError
    from dkd.io.digests import Source
    from dkd.io.digests import of_values as digest
    from dkd.io.locks import locked_if_writable as locked
    from dkd.io.storage import write_new
    from dkd.io.tables import read_table, tables_named
    from dkd.launch.command import run
    from dkd.reporting.progress import Progress
    from dkd.reporting.sections import ReportSection
    from dkd.reporting.tables import Table
    from dkd.sdk.batching.packed import PackedSize, Packer, Packing
    from dkd.sdk.batching.padding import by_length, concatenate_padded
    from dkd.sdk.batching.shapes import Shapes
    from dkd.sdk.corpus.folder import CorpusFolder
    from dkd.sdk.corpus.holdout import Holdout
    from dkd.sdk.corpus.overlap import OverlapKeys, find_overlap
    from dkd.sdk.data import DataSpec, Record, Splits
    from dkd.sdk.faults import Fault, StoredColumn
    from dkd.sdk.method.hooks import Metric, Tensors
    from dkd.sdk.method.method import Method
    from dkd.sdk.method.recipe import Data, Recipe, Student, Teacher
    from dkd.sdk.metrics import AnalyzedRun, MetricsSpec, Statistics
    from dkd.sdk.models.exports import Export
    from dkd.sdk.models.hub import Model
    from dkd.sdk.models.loading import load_config, load_model, load_tokenizer, source_of_file, source_of_model
    from dkd.sdk.models.saving import save_model, save_tokenizer
    from dkd.sdk.nn.attention import multi_head_attention
    from dkd.sdk.nn.precision import DTYPES
    from dkd.sdk.student import (
        ByExamples,
        ByTokens,
        CardInfo,
        Collator,
        PaddingCollator,
        ParameterCount,
        Predictor,
        StudentModel,
        StudentSpec,
    )
    from dkd.sdk.targets.blockwise import output_layer_bytes
    from dkd.sdk.targets.output_layer import FusedOutputLayer, OutputLayer
    from dkd.sdk.targets.sparse import SparseTargets, sparsify
    from dkd.sdk.targets.store import TargetStore
    from dkd.sdk.task import Task
    from dkd.sdk.teacher import (
        Assets,
        Column,
        Fields,
        ParallelScanColumn,
        Preprocessor,
        RecordsColumn,
        Sample,
        SplitStats,
        TeacherSpec,
    )
    from dkd.weights.placement import once as load_once
    from dkd.weights.placement import place

__all__ = ["Failure", "UserError", "run"]
# Commands, and the corpus.
__all__ += ["Commands", "JsonFlag", "RanksOption", "print_cache_summary", "print_result", "start_ranks"]
__all__ += ["CorpusFolder", "Holdout", "OverlapKeys", "find_overlap", "stdout_to_stderr"]
# A task as a `Method`.
__all__ += ["Data", "Method", "Metric", "Recipe", "Record", "Section", "Student", "Teacher", "Tensors", "Weight"]
__all__ += ["load_model", "load_tokenizer"]
# A task as four specs.
__all__ += ["BaseRecipe", "DataSpec", "MetricsSpec", "StudentSpec", "Task", "TeacherSpec"]
__all__ += ["Assets", "Column", "Fields", "Model", "Preprocessor", "RecordsColumn", "Sample", "Source", "SplitStats"]
__all__ += ["ByExamples", "ByTokens", "CardInfo", "Collator", "Predictor", "Splits", "Statistics", "StudentModel"]
__all__ += ["Fault", "PaddingCollator", "ParallelScanColumn", "Shapes", "StoredColumn"]
__all__ += ["AnalyzedRun", "BaseTrain", "Export", "ParameterCount", "Progress", "ReportSection", "Table"]
# What such a task may use: types of recipe keys, files, models, and losses over a vocabulary.
__all__ += ["Count", "Folder", "Name", "Positive", "SplitName", "Whole"]
__all__ += ["digest", "locked", "read_table", "source_of_file", "source_of_model", "tables_named", "write_new"]
__all__ += ["DTYPES", "by_length", "load_config", "load_once", "place", "save_model", "save_tokenizer"]
__all__ += ["FusedOutputLayer", "OutputLayer", "SparseTargets", "TargetStore", "output_layer_bytes", "sparsify"]
# Packing sequences, and padding them to fixed shapes.
__all__ += ["PackedSize", "Packer", "Packing", "concatenate_padded", "multi_head_attention"]


@cache
def _origins() -> dict[str, tuple[str, str]]:
    """Returns the module that defines each public name, and the name that it has there.

    They are read from the imports above, so that type checkers and running programs go by one list.
    """
    source = Path(__file__).read_text(encoding="utf-8")
    origins = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module:
            for alias in node.names:
                origins[alias.asname or alias.name] = (node.module, alias.name)
    return origins


def _import_public_name(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dkd.api' has no attribute {name!r}")
    module, private_name = _origins()[name]
    value = getattr(import_module(module), private_name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:
    __getattr__ = _import_public_name
