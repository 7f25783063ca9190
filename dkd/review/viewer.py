"""Serves MLflow's UI on loopback, behind a login, since every user of a machine can reach its loopback."""

import base64
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

from dkd.errors import UserError
from dkd.reporting.progress import log
from dkd.tracking.store import Store

_HOST, _USUAL_PORT = "127.0.0.1", 5000
_USER = "dkd"
_LOGIN_SETTINGS = """\
[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///{folder}/users.db
auth_cache_ttl_seconds = 3600
"""
_SWITCHES = {
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It starts far sooner.
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_ENABLE_ASSISTANT_SANDBOX": "true",  # Its assistant has a shell, and a login node has other users.
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "PYTHONWARNINGS": "ignore",
}


def serve(store: Store, port: int | None, announce: Callable[[str], object]) -> None:
    """Until Ctrl-C. `announce` is given the address, and then the login, once it answers."""
    from mlflow.cli import server

    port = _free_port(port)
    with store.refusing():
        experiment = store.client.get_experiment_by_name(store.tracking.experiment)
    page = f"#/experiments/{experiment.experiment_id}/runs" if experiment else "#/experiments"
    url = f"http://{_HOST}:{port}/{page}?workflowType=machine_learning"
    os.environ.update(_SWITCHES | dict(os.environ))
    os.environ["MLFLOW_BACKEND_STORE_URI"] = store.tracking.resolved().uri  # It may hold a password.
    log.info(f"Opening {store.file or store.name}. Ctrl-C closes it.")
    password = secrets.token_urlsafe(18)
    when_ready = partial(announce, f"{url}\nLog in as {_USER}, with the password {password}")
    threading.Thread(target=_when_ready, args=[port, password, when_ready], daemon=True).start()
    options = [f"--host={_HOST}", f"--port={port}", "--workers=1", "--uvicorn-opts=--log-level=warning"]
    options += [f"--artifacts-destination={store.file.parent / 'mlartifacts'}"] if store.file else []
    with TemporaryDirectory() as private:
        (settings := Path(private, "login.ini")).write_text(_LOGIN_SETTINGS.format(folder=private.replace("%", "%%")))
        os.environ |= {"MLFLOW_AUTH_CONFIG_PATH": str(settings), "MLFLOW_FLASK_SERVER_SECRET_KEY": secrets.token_hex()}
        os.environ |= {"MLFLOW_AUTH_ADMIN_USERNAME": _USER, "MLFLOW_AUTH_ADMIN_PASSWORD": password}
        server.main([*options, "--app-name=basic-auth"], standalone_mode=False)


def _free_port(wanted: int | None) -> int:
    for port in [wanted] if wanted else [_USUAL_PORT, 0]:
        with suppress(OSError), socket.create_server((_HOST, port)) as probe:
            return probe.getsockname()[1]
    raise UserError(f"Port {wanted} is taken, or is not yours to use. Give --port another, or leave it out.")


def _when_ready(port: int, password: str, then: Callable[[], object]) -> None:
    """A first search imports a module, and MLflow fails the requests that come meanwhile."""
    login = base64.b64encode(f"{_USER}:{password}".encode()).decode()
    headers = {"Content-Type": "application/json", "Authorization": f"Basic {login}"}
    while True:
        with suppress(OSError), closing(HTTPConnection(_HOST, port)) as connection:
            connection.request("POST", "/api/2.0/mlflow/runs/search", "{}", headers)
            connection.getresponse()
            break
        time.sleep(0.2)
    then()
