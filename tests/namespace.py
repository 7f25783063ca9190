"""A network namespace with loopback alone, whose kernel counts each try to leave it."""

import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.launching import ROOT, finish, start

SWITCHES = ("RAY_", "MLFLOW_", "HF_HUB_", "AWS_", "DO_NOT_TRACK", "GLOO_", "PYTEST_", "CI", "http_proxy", "https_proxy")
"""The prefixes of the variables that may keep a library offline. MLflow sends no telemetry under pytest or in CI."""


@dataclass
class Namespace:
    """Runs commands in the namespaces of the process `pid`, with `folder` for their working directory."""

    pid: int
    folder: Path

    def command(self, *command):
        """Returns a command line that runs in the namespace, with no switch in its environment or its home folder."""
        unset_options = [f"--unset={name}" for name in os.environ if name.startswith(SWITCHES)]
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", f"--wd={self.folder}"]
        return [*enter, "env", *unset_options, f"HOME={self.folder / 'home'}", *map(str, command)]

    def start(self, *command):
        return start(self.command(*command))

    def run(self, *command):
        return finish(self.start(*command))

    def tries(self):
        """Returns how often the namespace was asked to reach outside, by kind. A kind with no tries is left out.

        A try is an address that had no route, or a question to the name server, which is a closed port on loopback.
        """
        counters = self._kernel_counters()
        counter_names = {"IPv4": "Ip:OutNoRoutes", "IPv6": "Ip6OutNoRoutes", "names": "Udp:NoPorts"}
        counts = {kind: int(counters.get(name, 0)) for kind, name in counter_names.items()}
        return {kind: count for kind, count in counts.items() if count}

    def _kernel_counters(self):
        """Returns the namespace's network counters as text, by name."""
        folder = Path(f"/proc/{self.pid}/net")
        counters = {}

        # Each protocol has a line of names and then one of values, and both begin with the protocol, as `Ip:`.
        lines = (folder / "snmp").read_text().splitlines()
        for names_line, values_line in zip(lines[::2], lines[1::2], strict=True):
            protocol, *names = names_line.split()
            _, *values = values_line.split()
            for name, value in zip(names, values, strict=True):
                counters[protocol + name] = value

        if (folder / "snmp6").exists():
            for line in (folder / "snmp6").read_text().splitlines():
                name, value = line.split()
                counters[name] = value
        return counters


@contextmanager
def namespace(folder):
    """Yields a new namespace, which a waiting process keeps alive until the block ends."""
    (folder / "home").mkdir()
    command = [ROOT / "infra/offline", "sh", "-c", "echo $$; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        yield Namespace(int(holder.stdout.readline()), folder)
