"""Imports the slow libraries once, in the process that forks the ranks, so that each rank starts in a moment."""

import gc
import os
from importlib import import_module

from tests.launching import ON_CPU

os.environ.update(ON_CPU, TRANSFORMERS_VERBOSITY="error")
for module in ("cli.app", "cache.build", "training.job", "tasks.translation.task", "tasks.vqa.task", "tasks.lm.task"):
    import_module(f"dkd.{module}")
for module in ("deepspeed", "mlflow.store.tracking.sqlalchemy_store", "transformers.models.bert.modeling_bert"):
    import_module(module)
gc.freeze()  # A rank's garbage collections then pass over all of this.
