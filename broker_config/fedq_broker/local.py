"""A private broker on loopback, in a process of its own: Mosquitto if installed, else amqtt."""

import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import Self

from fedq.errors import FedqError
from fedq.runtime import allocator
from fedq_broker.tether import Tether

KINDS = ("mosquitto", "embedded")
START_LIMIT_S = 60
# Below the ports that systems lend to outgoing connections, so it stays free across a restart.
_PORTS = range(20000, 32000)


def find_mosquitto() -> str | None:
    """On the PATH, or in the `sbin` beside one of its folders, where Debian and Homebrew put it."""
    folders = os.get_exec_path()
    folders += [str(Path(folder).with_name("sbin")) for folder in folders if Path(folder).name]
    return shutil.which("mosquitto", path=os.pathsep.join(folders))


def free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 100):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        return port
    raise FedqError("No loopback port is free for the broker.")


def launch(command: Sequence[str], log: Path) -> Tether:
    """Start a broker, and return once its log says that it is listening."""
    with log.open("wb") as file:
        tether = Tether(
            command,
            stdout=file,
            stderr=subprocess.STDOUT,
            env=allocator.ENVIRONMENT | dict(os.environ),
        )
    try:
        deadline = time.monotonic() + START_LIMIT_S
        while b" running\n" not in log.read_bytes():
            if tether.process.poll() is not None or time.monotonic() > deadline:
                said = "".join(log.read_text(errors="replace").splitlines()[-1:])
                raise FedqError(
                    f"The broker did not start: {said or 'it gave no reason'}",
                    "Set FEDQ_BROKER=embedded or FEDQ_BROKER=mosquitto to try the other one.",
                )
            time.sleep(0.002)
    except BaseException:
        tether.kill()
        raise
    return tether


class LocalBroker:
    """`kill` and `start` may follow each other freely; the port stays the same."""

    def __init__(self, kind: str | None = None) -> None:
        self._mosquitto = find_mosquitto()
        installed = "mosquitto" if self._mosquitto else "embedded"
        self.kind = kind or os.environ.get("FEDQ_BROKER") or installed
        if self.kind not in KINDS:
            raise FedqError(f"FEDQ_BROKER is {self.kind!r}.", f"Choose one of: {', '.join(KINDS)}.")
        if self.kind == "mosquitto" and not self._mosquitto:
            raise FedqError("Mosquitto is not on the PATH.", "Install it, or unset FEDQ_BROKER.")
        self.port = free_port()
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._tether: Tether | None = None

    @property
    def pid(self) -> int | None:
        """None unless it is running."""
        process = self._tether and self._tether.process
        return process.pid if process and process.poll() is None else None

    def start(self) -> None:
        if self.pid is None:
            self.kill()
            with tempfile.TemporaryDirectory(prefix="fedq-broker-") as folder:
                self._tether = launch(self._command(Path(folder)), Path(folder, "log"))

    def kill(self) -> None:
        if self._tether:
            self._tether.kill()
            self._tether = None

    def _command(self, folder: Path) -> list[str]:
        if self.kind == "embedded":
            return [sys.executable, "-P", "-m", "fedq_broker.embedded", str(self.port)]
        template = Template(Path(__file__).with_name("local.conf").read_text())
        config = folder / "mosquitto.conf"
        config.write_text(template.substitute(listener=f"{self.port} 127.0.0.1", user="root"))
        return [str(self._mosquitto), "-c", str(config)]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
