"""Opens an MLflow store, and finds or creates the runs in it that stand for dkd's folders."""

import logging
import os
import platform
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dkd.config.recipe import Recipe, Tracking
from dkd.errors import UserError, first_line
from dkd.io.locks import file_lock
from dkd.io.storage import atomic_write
from dkd.io.urls import redact, without_secrets
from dkd.runs.folder import RECIPE, RunFolder
from dkd.tracking import upgrade
from dkd.tracking.sql import execute_in_transaction

_MAX_KEY_LENGTH = 250
_ARTIFACTS = "mlartifacts"
_DATABASE_SCHEMES = ("sqlite", "postgresql", "mysql", "mssql")
_LOGGED_PACKAGES = ("dkd", "torch", "deepspeed", "accelerate", "transformers", "webdataset", "mlflow")


def open_store(recipe: Recipe, *, has_answered: bool = False) -> "Store | None":
    """Returns the recipe's store, or None if tracking is off.

    A server must answer once, since its name may be mistyped. It has done so if the run has used it before, or if the
    caller says that it `has_answered`. After that, a server that is down stops nothing.
    """
    if recipe.tracking.is_off:
        return None

    store = Store(recipe.tracking)
    run = RunFolder(recipe.output)
    if (run.path / RECIPE).exists() and run.recipe().tracking.uri == store.name:
        has_answered = True
    # Only a SQLite store has a `file`, and such a store must always work.
    if store.file or (recipe.tracking.required and not has_answered):
        store.require()
    return store


def key_name(key: str) -> str:
    """Returns a key as MLflow accepts it.

    Keys hold users' names for splits and arms. MLflow takes few punctuation marks, and a slash only as in a clean path.
    """
    return re.sub(r"[^\w.\-: /]|/(?!\w)", "_", key)[:_MAX_KEY_LENGTH]


class Store:
    """An MLflow database or server, and one experiment in it. Nothing is contacted until it is needed."""

    def __init__(self, tracking: Tracking) -> None:
        # By default, a server that is down holds each request for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        import mlflow  # This is slow. Left to the tracker's thread, it would hold up training.

        self.mlflow = mlflow
        self.tracking = tracking
        self.name = without_secrets(tracking.uri)
        """The store's URI, as it may be printed."""
        self.file = tracking.database
        """The database's file, if the store is SQLite."""
        self.is_required = False
        """Whether a failure to reach the store is an error, and not only a warning."""
        self.answered_requests = 0
        """A count that rises while the store takes what it is sent, which tells a slow store from a dead one."""

        logger = logging.getLogger("mlflow")
        logger.setLevel(logging.WARNING)
        if self.name != tracking.uri:
            for handler in logger.handlers:
                handler.addFilter(self._redact_log_record)

    def _redact_log_record(self, record: logging.LogRecord) -> bool:
        """Removes the store's secrets from one of MLflow's log records, and returns True so that it is still logged."""
        record.msg = redact(record.getMessage(), self.tracking.uri)
        record.args = ()
        record.exc_info = None
        return True

    def describe_error(self, error: Exception) -> str:
        """Returns the first line of an error, without the store's secrets."""
        return redact(first_line(error), self.tracking.uri)

    @property
    def is_database(self) -> bool:
        """Whether dkd talks to the database itself. Through a server, no logged value can be deleted."""
        scheme = re.split(r"[+:]", self.name)[0]  # A URI may name a driver too, as `postgresql+psycopg://` does.
        return scheme in _DATABASE_SCHEMES

    def require(self) -> None:
        """Refuses a store that does not answer now, and makes it required from here on."""
        with self.explaining_errors():
            _ = self.experiment  # Finding or creating the experiment is the first request to the store.
        self.is_required = True

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turns any error in the block into a `UserError` that names the store."""
        try:
            yield
        except Exception as error:  # Each kind of store raises errors of its own.
            raise UserError(
                f"Could not use the MLflow store {self.name} ({self.describe_error(error)}). "
                "Check tracking.uri and tracking.experiment, or set tracking.uri=none."
            ) from None

    @cached_property
    def client(self) -> Any:
        """The `MlflowClient`. A SQLite database is created if it is missing."""
        if not self.file:
            return self.mlflow.MlflowClient(self.tracking.uri)

        # Two processes that create one database race with each other, and one that is killed leaves it broken.
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(Path(f"{self.file}.lock")):
            if not self.file.exists():
                with atomic_write(self.file) as scratch:
                    self.mlflow.MlflowClient(f"sqlite:///{scratch}")  # Making a client creates the tables.
            client = self.mlflow.MlflowClient(f"sqlite:///{self.file}")
            upgrade.follow_moved_artifacts(client, self.tracking.resolved().uri, self.file.parent / _ARTIFACTS)
            return client

    @cached_property
    def experiment(self) -> str:
        """The id of `tracking.experiment`, which is created if it is missing."""
        name = self.tracking.experiment
        if not self.client.get_experiment_by_name(name):
            # The artifacts go beside the database, so that it does not matter which folder a job starts from.
            artifact_location = (self.file.parent / _ARTIFACTS).as_uri() if self.file else None
            try:
                return self.client.create_experiment(name, artifact_location)
            except self.mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # That means only that another job was quicker.
                    raise

        experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage != "active":
            raise ValueError(f"the experiment {name} has been deleted")
        return experiment.experiment_id

    def find(self, identity: str) -> Any:
        """Returns the MLflow run of the folder that has this id, or None."""
        runs = self.client.search_runs([self.experiment], f"tags.`dkd.run` = '{identity}'")
        return runs[0] if runs else None

    def begin(self, identity: str, name: str, values: Mapping[str, object], tags: Mapping[str, str]) -> str:
        """Creates or resumes the MLflow run of the folder that has this id, and returns MLflow's id for it.

        `values` are the run's settings, which become its parameters.
        """
        from mlflow.entities import Param, RunTag

        run = self.find(identity)
        if not run:
            run = self.client.create_run(self.experiment, tags={"dkd.run": identity, **tags})
        logged_params = run.data.params
        params = {key_name(key): str(value) for key, value in values.items()}

        # A parameter cannot change, so the new value of a key that a resume changed becomes a tag.
        new_tags = {}
        for key, logged_value in logged_params.items():
            if key in params and params[key] != logged_value:
                new_tags[f"resumed.{key}"] = params[key]
        for package in _LOGGED_PACKAGES:
            new_tags[f"version.{package}"] = version(package)
        new_tags["version.python"] = platform.python_version()
        new_tags.update(tags)

        run_id = run.info.run_id
        self.client.log_batch(
            run_id,
            params=[Param(key, value) for key, value in params.items() if key not in logged_params],
            tags=[RunTag(key, value) for key, value in new_tags.items()],
        )
        self.client.update_run(run_id, status="RUNNING", name=name)
        return run_id

    def loss_history(self, run_id: str) -> list[Any]:
        """Returns MLflow's `Metric` for the `loss` of each step that the store has, in order."""
        history = self.client.get_metric_history(run_id, "loss")
        self.answered_requests += 1
        # A step may have been logged more than once, and only one of its values is kept.
        metric_by_step = {metric.step: metric for metric in history}
        return [metric_by_step[step] for step in sorted(metric_by_step)]

    def delete_metrics_after(self, run_id: str, step: int) -> None:
        """Deletes a run's values of the later steps. The store must be a database."""
        statements = [
            f"DELETE FROM {table} WHERE run_uuid = :run AND step > :step" for table in ("metrics", "latest_metrics")
        ]
        execute_in_transaction(self.tracking.resolved().uri, statements, run=run_id, step=step)
