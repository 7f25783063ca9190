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
    from dkd.cache.build import build_cache
    from dkd.cache.stored import open_column
    from dkd.commands.answers import print_answers
    from dkd.commands.options import JsonFlag, RanksOption
    from dkd.commands.output import print_cache_summary, print_result, stdout_to_stderr
    from dkd.commands.plugin import Commands
    from dkd.commands.ranks import start_ranks
    from dkd.config.corpus import CorpusData, TextCorpusData
    from dkd.config.languages import LanguageCode
    from dkd.config.recipe import (
        LAYOUT_KEYS,
        SEEDED,
        Count,
        Folder,
        Fraction,
        LanguageTag,
        Name,
        Positive,
        Section,
        SplitName,
        Weight,
        Whole,
    )
    from dkd.config.recipe import Cache as BaseCache
    from dkd.config.recipe import Data as BaseData
    from dkd.config.recipe import Recipe as BaseRecipe
    from dkd.config.recipe import Train as BaseTrain
    from dkd.distributed.devices import local_device
    from dkd.distributed.ranks import run_on_main_process
    from dkd.errors import Failure, UserError, first_line
    from dkd.io.delimited import DelimitedFile
    from dkd.io.digests import Source, cached_digest, user_cache_folder
    from dkd.io.digests import of_values as digest
    from dkd.io.download import DownloadError, PublicCorpus, RemoteFile
    from dkd.io.lines import encode_lines, read_line_pairs, read_lines
    from dkd.io.locks import locked_if_writable as locked
    from dkd.io.paths import expand_user
    from dkd.io.storage import JsonDocument, atomic_write, write_new, write_text_atomically
    from dkd.io.tables import (
        TABLE_FORMATS,
        EmptyTable,
        TableRow,
        encode_table,
        file_format,
        normalize_column,
        read_json,
        read_table,
        tables_named,
    )
    from dkd.launch.command import run
    from dkd.reporting.figures import add_legend, bar_chart, make_panels
    from dkd.reporting.progress import Progress, format_count, format_number, log, warn_once
    from dkd.reporting.sections import ReportSection
    from dkd.reporting.tables import Table
    from dkd.runs.verdict import FEW_EXAMPLES
    from dkd.sdk.assets_column import AssetsColumn
    from dkd.sdk.batching.packed import PackedSize, Packer, Packing
    from dkd.sdk.batching.padding import by_length, concatenate_padded, pad_sequences
    from dkd.sdk.batching.shapes import Shapes
    from dkd.sdk.corpus.folder import CorpusFolder
    from dkd.sdk.corpus.holdout import Holdout
    from dkd.sdk.corpus.overlap import OverlapKeys, find_overlap
    from dkd.sdk.corpus.weights import corpus_repeats
    from dkd.sdk.data import DataSpec, Record, Splits
    from dkd.sdk.generation.batches import generate_in_batches
    from dkd.sdk.generation.budget import ValidationBatch
    from dkd.sdk.generation.distinct import generate_once_per_text
    from dkd.sdk.generation.outputs import Generation
    from dkd.sdk.history import EarlierOutputs
    from dkd.sdk.method.hooks import Metric, Tensors
    from dkd.sdk.method.method import Method
    from dkd.sdk.method.recipe import Data, Recipe, Student, Teacher
    from dkd.sdk.metrics import AnalyzedRun, Disagreement, MetricsSpec, Significance, Statistics, TableScore
    from dkd.sdk.models.exports import Export, resolve_model
    from dkd.sdk.models.hub import Model, NotDownloaded, digest_of_models, digests_across_releases
    from dkd.sdk.models.initialization import fixed_seed, init_embedding
    from dkd.sdk.models.loading import (
        explain_load_errors,
        load_config,
        load_generation_config,
        load_model,
        load_tokenizer,
        source_of_file,
        source_of_model,
    )
    from dkd.sdk.models.saving import save_model, save_tokenizer
    from dkd.sdk.nn.attention import attention_with_logsumexp, multi_head_attention
    from dkd.sdk.nn.dropout import dropout, set_dropout
    from dkd.sdk.nn.flops import flops_per_token
    from dkd.sdk.nn.frozen_linear import freeze_linear_layers
    from dkd.sdk.nn.layers import run_layer
    from dkd.sdk.nn.packed_attention import PACKED_ATTENTION_NAMES, packed_attention_arguments
    from dkd.sdk.nn.precision import DTYPES, choose_precision, token_count_multiple
    from dkd.sdk.nn.q4_0 import Q4_0_BLOCK_SIZE, round_to_q4_0, train_through_q4_0
    from dkd.sdk.nn.sizes import LayerStack
    from dkd.sdk.predictor import Predictor
    from dkd.sdk.pruning.axes import ModelShape, Prunable, PrunableLayers, PruningAxis
    from dkd.sdk.pruning.cutting import cut_model, keep_layers, most_important
    from dkd.sdk.pruning.importance import measure_importance
    from dkd.sdk.pruning.shapes import candidate_shapes
    from dkd.sdk.pruning.vocabulary import TrimmedVocabulary
    from dkd.sdk.reuse import ReusingPreprocessor
    from dkd.sdk.scored_models import ModelInfo, ScoredTeacher, UnscoredTeacher
    from dkd.sdk.stored_column import Fault, StoredColumn
    from dkd.sdk.streaming import StreamingPreprocessor
    from dkd.sdk.student import (
        ByExamples,
        ByTokens,
        CardInfo,
        Collator,
        PaddingCollator,
        ParameterCount,
        StudentModel,
        StudentSpec,
    )
    from dkd.sdk.targets.blockwise import output_layer_bytes
    from dkd.sdk.targets.output_layer import FusedOutputLayer, OutputLayer, SmoothedOutputLayer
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
    from dkd.sdk.workers import Workers
    from dkd.translate.input_lines import open_input_lines
    from dkd.weights.deferred import deferred_init
    from dkd.weights.placement import load_once, place, teacher_device

__all__ = [  # noqa: RUF022
    # Running a recipe.
    "run",
    "Failure",
    "UserError",
    # A task as a `Method`.
    "Method",
    "Recipe",
    "Data",
    "Teacher",
    "Student",
    "Section",
    "Weight",
    "Record",
    "Tensors",
    "Metric",
    # A task as four specs.
    "Task",
    "BaseRecipe",
    "DataSpec",
    "Splits",
    "Workers",
    "TeacherSpec",
    "Column",
    "RecordsColumn",
    "AssetsColumn",
    "ParallelScanColumn",
    "Preprocessor",
    "ReusingPreprocessor",
    "StreamingPreprocessor",
    "EarlierOutputs",
    "Sample",
    "SplitStats",
    "Source",
    "Assets",
    "Fields",
    "StoredColumn",
    "Fault",
    "StudentSpec",
    "StudentModel",
    "Collator",
    "PaddingCollator",
    "Predictor",
    "ByTokens",
    "ByExamples",
    "CardInfo",
    "ParameterCount",
    "MetricsSpec",
    "Statistics",
    "Significance",
    "AnalyzedRun",
    "Disagreement",
    # The table that ends a run.
    "ScoredTeacher",
    "UnscoredTeacher",
    "ModelInfo",
    "TableScore",
    "FEW_EXAMPLES",
    # Recipe keys.
    "BaseData",
    "CorpusData",
    "TextCorpusData",
    "BaseCache",
    "BaseTrain",
    "Count",
    "Whole",
    "Positive",
    "Fraction",
    "Name",
    "SplitName",
    "LanguageTag",
    "Folder",
    "LAYOUT_KEYS",
    "SEEDED",
    # The corpus.
    "CorpusFolder",
    "tables_named",
    "expand_user",
    "read_table",
    "TableRow",
    "EmptyTable",
    "TABLE_FORMATS",
    "file_format",
    "normalize_column",
    "read_lines",
    "read_line_pairs",
    "read_json",
    "DelimitedFile",
    "Holdout",
    "corpus_repeats",
    "OverlapKeys",
    "find_overlap",
    "PublicCorpus",
    "RemoteFile",
    "DownloadError",
    "LanguageCode",
    # The hub.
    "Model",
    "NotDownloaded",
    "load_model",
    "load_config",
    "load_tokenizer",
    "load_generation_config",
    "explain_load_errors",
    "first_line",
    "load_once",
    "teacher_device",
    "place",
    "deferred_init",
    "fixed_seed",
    "init_embedding",
    "save_model",
    "save_tokenizer",
    "Export",
    "resolve_model",
    # Fingerprints and stored files.
    "source_of_file",
    "source_of_model",
    "digest",
    "cached_digest",
    "user_cache_folder",
    "digest_of_models",
    "digests_across_releases",
    "build_cache",
    "open_column",
    "encode_table",
    "encode_lines",
    "write_new",
    "atomic_write",
    "write_text_atomically",
    "JsonDocument",
    "locked",
    # Generation.
    "generate_in_batches",
    "Generation",
    "generate_once_per_text",
    "ValidationBatch",
    # Targets and the output layer.
    "sparsify",
    "SparseTargets",
    "TargetStore",
    "FusedOutputLayer",
    "OutputLayer",
    "SmoothedOutputLayer",
    "output_layer_bytes",
    # Batching.
    "by_length",
    "pad_sequences",
    "concatenate_padded",
    "Packer",
    "PackedSize",
    "Packing",
    "Shapes",
    "token_count_multiple",
    # Model code.
    "multi_head_attention",
    "attention_with_logsumexp",
    "freeze_linear_layers",
    "packed_attention_arguments",
    "PACKED_ATTENTION_NAMES",
    "run_layer",
    "dropout",
    "set_dropout",
    "DTYPES",
    "choose_precision",
    "flops_per_token",
    "LayerStack",
    # Pruning and quantizing.
    "Prunable",
    "PruningAxis",
    "PrunableLayers",
    "ModelShape",
    "measure_importance",
    "candidate_shapes",
    "most_important",
    "cut_model",
    "keep_layers",
    "TrimmedVocabulary",
    "train_through_q4_0",
    "round_to_q4_0",
    "Q4_0_BLOCK_SIZE",
    # Messages and reports.
    "log",
    "warn_once",
    "format_count",
    "format_number",
    "Progress",
    "ReportSection",
    "Table",
    "make_panels",
    "bar_chart",
    "add_legend",
    # Commands.
    "Commands",
    "JsonFlag",
    "print_result",
    "open_input_lines",
    "print_answers",
    "print_cache_summary",
    "stdout_to_stderr",
    "RanksOption",
    "start_ranks",
    "run_on_main_process",
    "local_device",
]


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
