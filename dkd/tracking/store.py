"""An MLflow store, and the runs in it that stand for folders."""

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
from urllib.parse import unquote

from dkd.config.recipe import Recipe, Tracking
from dkd.errors import UserError, first_line
from dkd.io.locks import file_lock
from dkd.io.storage import atomic
from dkd.io.urls import redact, without_secrets
from dkd.runs.folder import RECIPE, RunFolder

_LONGEST_KEY = 250
_ARTIFACTS = "mlartifacts"
_PACKAGES = ("dkd", "torch", "deepspeed", "accelerate", "transformers", "webdataset", "mlflow")


def open_store(recipe: Recipe, *, has_answered: bool = False) -> "Store | None":
    """A store must answer once, since its name may be mistyped. After that, a server that is down stops nothing."""
    if recipe.tracking.is_off:
        return None
    store, run = Store(recipe.tracking), RunFolder(recipe.output)
    has_answered |= (run.path / RECIPE).exists() and run.recipe().tracking.uri == store.name
    if store.file or (recipe.tracking.required and not has_answered):
        store.require()
    return store


def key_name(key: str) -> str:
    """Keys hold users' names for splits and arms. MLflow takes few signs, and a slash only as in a clean path."""
    return re.sub(r"[^\w.\-: /]|/(?!\w)", "_", key)[:_LONGEST_KEY]


class Store:
    def __init__(self, tracking: Tracking) -> None:
        # By default a server that is down holds each request for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        import mlflow  # Slow, and so not left to the tracker's thread, where it would hold up training.

        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self.mlflow, self.tracking, self.is_required = mlflow, tracking, False
        self.name, self.file = without_secrets(tracking.uri), tracking.database
        self.deliveries = 0
        """It rises for as long as the store takes what it is sent."""
        if self.name != tracking.uri:
            for handler in logging.getLogger("mlflow").handlers:
                handler.addFilter(self._redact_record)

    def _redact_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args, record.exc_info = redact(record.getMessage(), self.tracking.uri), (), None
        return True

    def reason(self, error: Exception) -> str:
        return redact(first_line(error), self.tracking.uri)

    @property
    def is_database(self) -> bool:
        """As against a server, in which no value can be deleted."""
        return re.split(r"[+:]", self.name)[0] in ("sqlite", "postgresql", "mysql", "mssql")

    def require(self) -> None:
        with self.refusing():
            self.is_required = bool(self.experiment)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each kind of store raises errors of its own.
            raise UserError(
                f"Could not use the MLflow store {self.name} ({self.reason(error)}). "
                "Check tracking.uri and tracking.experiment, or set tracking.uri=none."
            ) from None

    @cached_property
    def client(self) -> Any:
        if not self.file:
            return self.mlflow.MlflowClient(self.tracking.uri)
        # Two processes that create one database race with each other, and one that is killed leaves it broken.
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with file_lock(Path(f"{self.file}.lock")):
            if not self.file.exists():
                with atomic(self.file) as scratch:
                    self.mlflow.MlflowClient(f"sqlite:///{scratch}")
            client = self.mlflow.MlflowClient(f"sqlite:///{self.file}")
            self._follow_move(client, self.file.parent / _ARTIFACTS)
            return client

    def _follow_move(self, client: Any, artifacts: Path) -> None:
        """The database names its artifacts by absolute paths. After a move, MLflow would make the old folder again."""
        for old in {one.artifact_location for one in client.search_experiments()} - {artifacts.as_uri()}:
            path = Path(unquote(old.removeprefix("file://")))
            if old.startswith("file://") and path.name == _ARTIFACTS and (artifacts.exists() or not path.exists()):
                self._execute(
                    "UPDATE experiments SET artifact_location = :new WHERE artifact_location = :old",
                    "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1) "
                    "WHERE substr(artifact_uri, 1, length(:old) + 1) = :old || '/'",
                    old=old,
                    new=artifacts.as_uri(),
                )

    def _execute(self, *statements: str, **values: object) -> None:
        """In one transaction, for what MLflow's client cannot do."""
        import sqlalchemy

        engine = sqlalchemy.create_engine(self.tracking.resolved().uri, poolclass=sqlalchemy.NullPool)
        with engine.begin() as connection:
            for statement in statements:
                connection.execute(sqlalchemy.text(statement), values)

    def delete_metrics_after(self, run_id: str, step: int) -> None:
        tables = ("metrics", "latest_metrics")
        deletions = (f"DELETE FROM {table} WHERE run_uuid = :run AND step > :step" for table in tables)
        self._execute(*deletions, run=run_id, step=step)

    @cached_property
    def experiment(self) -> str:
        name = self.tracking.experiment
        if not self.client.get_experiment_by_name(name):
            # Beside the database, so that it does not matter which folder a job starts from.
            artifacts = (self.file.parent / _ARTIFACTS).as_uri() if self.file else None
            try:
                return self.client.create_experiment(name, artifacts)
            except self.mlflow.MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job was quicker.
                    raise
        experiment = self.client.get_experiment_by_name(name)
        if experiment.lifecycle_stage != "active":
            raise ValueError(f"the experiment {name} has been deleted")
        return experiment.experiment_id

    def find(self, identity: str) -> Any:
        """The run of the folder that has this id, or None."""
        return next(iter(self.client.search_runs([self.experiment], f"tags.`dkd.run` = '{identity}'")), None)

    def losses(self, run_id: str) -> list[Any]:
        """The `loss` of each step that the store has, in order."""
        history = self.client.get_metric_history(run_id, "loss")
        self.deliveries += 1
        return sorted({metric.step: metric for metric in history}.values(), key=lambda metric: metric.step)

    def begin(self, identity: str, name: str, values: Mapping[str, object], tags: Mapping[str, str]) -> str:
        """Create a folder's run, or resume it. `values` are its settings."""
        from mlflow.entities import Param, RunTag

        found = self.find(identity) or self.client.create_run(self.experiment, tags={"dkd.run": identity, **tags})
        run_id, params = found.info.run_id, found.data.params
        texts = {key_name(key): str(value) for key, value in values.items()}
        # A parameter cannot change, so the new value of a key that a resume changed becomes a tag.
        more = {f"resumed.{key}": texts[key] for key, old in params.items() if texts.get(key, old) != old}
        more |= {f"version.{package}": version(package) for package in _PACKAGES}
        more |= {"version.python": platform.python_version(), **tags}
        self.client.log_batch(
            run_id,
            params=[Param(key, text) for key, text in texts.items() if key not in params],
            tags=[RunTag(key, text) for key, text in more.items()],
        )
        self.client.update_run(run_id, status="RUNNING", name=name)
        return run_id
