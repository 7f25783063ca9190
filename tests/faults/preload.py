"""What the process that forks ranks imports once, so that each of them starts in a moment."""

import gc
import os
from importlib import import_module

from tests.launching import ON_CPU

os.environ.update(ON_CPU, TRANSFORMERS_VERBOSITY="error")
for module in ("cli.app", "cache.build", "training.job", "tasks.translation.task", "tasks.vqa.task", "tasks.lm.task"):
    import_module(f"dkd.{module}")
for module in ("deepspeed", "mlflow.store.tracking.sqlalchemy_store", "transformers.models.bert.modeling_bert"):
    import_module(module)
gc.freeze()  # So that a rank's collections of garbage pass over all this.
