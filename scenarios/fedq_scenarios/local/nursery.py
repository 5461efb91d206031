"""One process that imports fedq once, starts no thread, and forks a child for each party.

A fresh interpreter is what makes forking safe whatever the caller is: a notebook, a script
with no `__main__` guard, or a program with threads. The two speak JSON lines over a socket.
This module imports little, so that the nursery's imports overlap its caller's.
"""

import contextlib
import gc
import io
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, NoReturn

from fedq.errors import FedqError
from fedq_broker.tether import Tether

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_CLOSE_S = 5


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Nursery:
    """The caller's end. Its methods may be called from any thread."""

    def __init__(self, sites: int, main: str = "fedq_scenarios.local.child") -> None:
        """Each child runs `main(order)` of the module `main`. The sites share the cores.

        Make it early: its imports then overlap the caller's.
        """
        threads = str(max(1, _usable_cores() // max(sites, 1)))
        ours, theirs = socket.socketpair()
        with theirs:
            self._tether = Tether(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), main],
                pass_fds=[theirs.fileno()],
                stdout=2,  # What a trainer prints is not a result.
                env=dict.fromkeys(_THREAD_LIMITS, threads) | dict(os.environ),
            )
        self._socket = ours
        self._replies = ours.makefile("rb")
        self._lock = threading.Lock()

    def preload(self, modules: Sequence[str]) -> None:
        """Returns at once. Only for modules that start no thread, so never for Polars."""
        self._ask("preload", modules)

    def start(self, name: str, order: str) -> int:
        """Returns the process's id. If it is running already, nothing changes."""
        return int(self._ask("start", name, order))

    def signal(self, name: str, number: int) -> None:
        """After SIGKILL it returns once the process is gone."""
        self._ask("signal", name, number)

    def exits(self, wait_s: float = 0) -> dict[str, int]:
        """The exit codes of those that have ended; it waits up to `wait_s` for one more."""
        return dict(self._ask("exits", wait_s))

    def close(self) -> None:
        """Kills every child. Their state is safe against that at any moment."""
        self._replies.close()
        self._socket.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._tether.process.wait(_CLOSE_S)
        finally:
            self._tether.kill()

    def _ask(self, *request: object) -> Any:
        with self._lock:
            try:
                self._socket.sendall(json.dumps(request).encode() + b"\n")
                return json.loads(self._replies.readline())
            except (OSError, ValueError):
                raise FedqError("The process that starts the sites has ended.") from None


class _Parent:
    """The nursery's own end."""

    def __init__(self, caller: socket.socket, main: Callable[[str], None]) -> None:
        self._caller = caller
        self._main = main
        self._pids: dict[str, int] = {}
        self._exits: dict[str, int] = {}
        self._wanted: list[str] = []
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._lifeline, self._held_end = os.pipe()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)

    def serve(self) -> None:
        with contextlib.suppress(ConnectionError):
            for line in self._caller.makefile("rb"):
                self._reap()
                verb, *arguments = json.loads(line)
                self._caller.sendall(json.dumps(getattr(self, verb)(*arguments)).encode() + b"\n")
                while self._wanted:
                    import_module(self._wanted.pop())
        for pid in self._pids.values():
            os.kill(pid, signal.SIGKILL)
        for pid in self._pids.values():
            os.waitpid(pid, 0)

    def preload(self, modules: Sequence[str]) -> None:
        self._wanted += modules  # Once the caller has its answer.

    def start(self, name: str, order: str) -> int:
        if name not in self._pids:
            gc.freeze()  # Or each child's first collection would copy every shared page.
            self._exits.pop(name, None)
            self._pids[name] = os.fork() or self._become_child(order)
        return self._pids[name]

    def signal(self, name: str, number: int) -> None:
        if name in self._pids:
            os.kill(self._pids[name], number)
            if number == signal.SIGKILL:
                self._collect(name, 0)

    def exits(self, wait_s: float) -> dict[str, int]:
        if self._woken in select.select([self._woken, self._caller], [], [], wait_s)[0]:
            self._woken.recv(4096)
            self._reap()
        return self._exits

    def _reap(self) -> None:
        for name in list(self._pids):
            self._collect(name, os.WNOHANG)

    def _collect(self, name: str, options: int) -> None:
        pid, status = os.waitpid(self._pids[name], options)
        if pid:
            del self._pids[name]
            self._exits[name] = os.waitstatus_to_exitcode(status)

    def _become_child(self, order: str) -> NoReturn:
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for each in (self._caller, self._woken, self._waker):
                os.close(each.detach())
            os.close(self._held_end)
            threading.Thread(target=self._die_with_parent, daemon=True).start()
            gc.enable()
            self._main(order)
            code = 0
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(code)

    def _die_with_parent(self) -> NoReturn:
        """Even if the tether was killed too. An orphan would keep its state folder locked."""
        os.read(self._lifeline, 1)
        os._exit(1)


def write_whole_lines() -> None:
    """All parties share stderr, and under PYTHONUNBUFFERED their lines would run together."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, write_through=False)


if __name__ == "__main__":
    gc.disable()  # It makes little garbage, and collecting would slow its imports.
    entry = import_module(sys.argv[2])
    write_whole_lines()
    _Parent(socket.socket(fileno=int(sys.argv[1])), entry.main).serve()
    os._exit(0)
