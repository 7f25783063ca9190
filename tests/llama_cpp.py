"""Finds llama.cpp's programs for the tests, and serves a GGUF file with the real `llama-server`."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from dkd.tasks.lm.llama_cpp.server import LlamaServer

_INSTALLED = Path(sys.prefix, "others", "llama.cpp", "bin")
_QUICK_START = ["--threads", 1, "--threads-http", 4, "--no-warmup", "--no-webui", "--fit", "off", "--cache-ram", 0]


def llama_program(name):
    """Returns the path of a program such as `llama-server`, and skips the test if llama.cpp is not installed."""
    path = shutil.which(name, path=_INSTALLED) or shutil.which(name)
    if not path:
        pytest.skip(f"{name} is not on the PATH: `infra/install-llama-cpp` gets it, with micromamba")
    return path


def put_llama_cpp_on_path(monkeypatch):
    """Lets dkd itself find `llama-server` during a test."""
    folder = Path(llama_program("llama-server")).parent
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{folder}")


def serve(model, *options, port=None):
    """Starts `llama-server` on loopback with one thread, and returns it once it answers. Use it in a `with` block.

    `options` are further arguments of the program. To restart a server, stop it and pass its `port`.
    """
    return LlamaServer(
        model, [*_QUICK_START, *options], port=port, program=llama_program("llama-server"), needs_key=False
    )
