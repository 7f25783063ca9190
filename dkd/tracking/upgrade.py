"""Deals with stores and metrics that are not as dkd would write them here and now, so that no other module has to.

MLflow keeps its own schema, so a store has no version of dkd's. But a SQLite store may have been moved since it was
written, and a run's lines of metrics may lack their time.
"""

from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dkd.tracking.sql import execute_in_transaction

_MOVE_ARTIFACTS = [
    "UPDATE experiments SET artifact_location = :new WHERE artifact_location = :old",
    "UPDATE runs SET artifact_uri = :new || substr(artifact_uri, length(:old) + 1) "
    "WHERE substr(artifact_uri, 1, length(:old) + 1) = :old || '/'",
]


def follow_moved_artifacts(client: Any, uri: str, artifacts: Path) -> None:
    """Points a SQLite store that has moved at the `artifacts` folder beside it.

    The database names its artifacts by absolute paths, so MLflow would otherwise make the old folder again.
    """
    new_location = artifacts.as_uri()
    locations = {experiment.artifact_location for experiment in client.search_experiments()}
    for old_location in locations - {new_location}:
        old_path = Path(unquote(old_location.removeprefix("file://")))
        was_made_by_dkd = old_location.startswith("file://") and old_path.name == artifacts.name
        if not was_made_by_dkd:
            continue
        # If the database was copied without its artifacts, they are still in the old folder.
        if artifacts.exists() or not old_path.exists():
            execute_in_transaction(uri, _MOVE_ARTIFACTS, old=old_location, new=new_location)


def logged_milliseconds(row: dict[str, Any]) -> int | None:
    """Returns when a line of metrics was logged, as MLflow's timestamp, or None if the line does not say."""
    return round(1000 * row["time"]) if "time" in row else None
