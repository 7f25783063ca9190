"""Distributed knowledge distillation. The interface is the command line and `dkd.api`."""

import os

__version__ = "0.3.0.dev0"

# These libraries read their switches on import, and would otherwise report to their makers.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")
# Some models would download kernels as they load, which a compute node cannot do.
os.environ.setdefault("USE_HUB_KERNELS", "0")
# Without credentials, an S3 client would ask the cloud's metadata address for some.
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
