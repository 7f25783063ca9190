"""Serves MLflow's UI on loopback. It asks for a login, since every user of a machine can reach its loopback."""

import base64
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.review.scores_view import VIEW_KEY, save_scores_view
from dkd.tracking.store import Store

_HOST = "127.0.0.1"
_DEFAULT_PORT = 5000
_USER = "dkd"
_AUTH_CONFIG = """\
[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///{folder}/users.db
auth_cache_ttl_seconds = 3600
"""
_DEFAULT_SWITCHES = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # The server then starts far sooner.
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",  # Its assistant has a shell, and a login node has other users.
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "PYTHONWARNINGS": "ignore",
}


def serve(store: Store, port: int | None, announce: Callable[[str], object]) -> None:
    """Serves a store until Ctrl-C. Once the server answers, `announce` is called with its address and its login."""
    from mlflow.cli import server

    port = _choose_port(port)
    url = f"http://{_HOST}:{port}/{_first_page(store)}"

    for name, value in _DEFAULT_SWITCHES.items():
        os.environ.setdefault(name, value)
    # The store's URI may hold a password, so it stays off the command lines of the server's processes.
    os.environ["MLFLOW_BACKEND_STORE_URI"] = store.tracking.resolved().uri
    log.info(f"Opening {store.file or store.name}. Ctrl-C closes it.")

    password = secrets.token_urlsafe(18)

    def announce_when_ready() -> None:
        _wait_for_server(port, password)
        announce(f"{url}\nLog in as {_USER}, with the password {password}")

    threading.Thread(target=announce_when_ready, daemon=True).start()

    options = [f"--host={_HOST}", f"--port={port}", "--workers=1", "--uvicorn-opts=--log-level=warning"]
    if store.file:
        options.append(f"--artifacts-destination={store.file.parent / 'mlartifacts'}")
    with TemporaryDirectory() as auth_folder:
        _configure_login(auth_folder, password)
        server.main([*options, "--app-name=basic-auth"], standalone_mode=False)


def _first_page(store: Store) -> str:
    """Returns the address, inside the UI, of the experiment's runs with their scores."""
    query = "workflowType=machine_learning"
    with store.explaining_errors():
        experiment = store.client.get_experiment_by_name(store.tracking.experiment)
    if not experiment:
        return f"#/experiments?{query}"

    try:
        save_scores_view(store, experiment.experiment_id)
        query += f"&viewStateShareKey={VIEW_KEY}"
    except Exception as error:  # A store that cannot be written to can still be read.
        log.warning(f"Could not save a view with the scores ({store.describe_error(error)}). Add them under Columns.")
    return f"#/experiments/{experiment.experiment_id}/runs?{query}"


def _configure_login(folder: str, password: str) -> None:
    """Sets up MLflow's basic-auth app with a single user, whose database is kept in a private `folder`."""
    config_path = Path(folder, "login.ini")
    # In an INI file, a percent sign has to be doubled.
    config_path.write_text(_AUTH_CONFIG.format(folder=folder.replace("%", "%%")))
    os.environ["MLFLOW_AUTH_CONFIG_PATH"] = str(config_path)
    os.environ["MLFLOW_FLASK_SERVER_SECRET_KEY"] = secrets.token_hex()
    os.environ["MLFLOW_AUTH_ADMIN_USERNAME"] = _USER
    os.environ["MLFLOW_AUTH_ADMIN_PASSWORD"] = password


def _choose_port(requested_port: int | None) -> int:
    """Returns the requested port if it is free. With no request, it returns MLflow's usual port, or any free one."""
    candidates = [requested_port] if requested_port else [_DEFAULT_PORT, 0]  # 0 asks for any free port.
    for port in candidates:
        with suppress(OSError), socket.create_server((_HOST, port)) as probe:
            return probe.getsockname()[1]
    raise UserError(f"Port {requested_port} is taken, or is not yours to use. Give --port another, or leave it out.")


def _wait_for_server(port: int, password: str) -> None:
    """Waits until the server has answered a search.

    The first search imports a module, and MLflow fails the requests that come meanwhile. So a browser must not be
    the first to search.
    """
    credentials = base64.b64encode(f"{_USER}:{password}".encode()).decode()
    headers = {"Content-Type": "application/json", "Authorization": f"Basic {credentials}"}
    while True:
        with suppress(OSError), closing(HTTPConnection(_HOST, port)) as connection:
            connection.request("POST", "/api/2.0/mlflow/runs/search", "{}", headers)
            connection.getresponse()
            return
        time.sleep(0.2)
