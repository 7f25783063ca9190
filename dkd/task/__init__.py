# ruff: noqa: F401
"""The interface between the engine and a task. `base.py` has the overview, and `method/` its simplest use."""

from dkd.io.digests import Source
from dkd.task.base import Task
from dkd.task.data import DataSpec, Record, Splits
from dkd.task.faults import Fault, StoredColumn
from dkd.task.metrics import AnalyzedRun, MetricsSpec, Scores, Significance, Statistics
from dkd.task.student import ByExamples, ByTokens, CardInfo, Collator, Predictor, StudentModel, StudentSpec
from dkd.task.teacher import Assets, Column, Fields, Preprocessor, RecordsColumn, Sample, SplitStats, TeacherSpec
