"""Processes that cannot outlive this one, even if it is killed outright."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any


class Tether:
    """A command in a process group of its own, out of reach of the terminal's Ctrl-C.

    The group's leader waits on a pipe that only this process can write to. When the pipe closes,
    for whatever reason, the leader kills the group, and so whatever the command started too.
    """

    def __init__(
        self, command: Sequence[str], pass_fds: Sequence[int] = (), **options: Any
    ) -> None:
        pipe, held = os.pipe()
        self._held = os.fdopen(held, "wb")
        with os.fdopen(pipe, "rb"), contextlib.ExitStack() as undo:
            undo.enter_context(self._held)
            self._leader = subprocess.Popen(
                ["/bin/sh", "-c", "read _; kill -9 0"], stdin=pipe, process_group=0
            )
            undo.callback(self._kill_group)
            if sys.platform == "linux":  # The kernel then does the same, if the leader is dead too.
                fcntl.fcntl(pipe, fcntl.F_SETOWN, -self._leader.pid)
                fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[pipe, *pass_fds],
                process_group=self._leader.pid,
                **options,
            )
            undo.pop_all()

    def kill(self) -> None:
        self._kill_group()
        self.process.wait()

    def _kill_group(self) -> None:
        if self._leader.returncode is None:  # Not yet reaped, so the group's id is still ours.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._leader.pid, signal.SIGKILL)
            self._held.close()
            self._leader.wait()
