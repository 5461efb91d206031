"""Processes that cannot outlive this one, even if it is killed outright."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any


class Tether:
    """A command in a process group of its own, out of reach of the terminal's Ctrl-C.

    The group's leader waits on a pipe that only this process holds. When the pipe closes, for
    whatever reason, the leader kills the group, and so whatever the command started too.
    """

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -9 0"], stdin=subprocess.PIPE, process_group=0
        )
        try:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, process_group=self._leader.pid, **options
            )
        except BaseException:
            self._leader.communicate()
            raise

    def kill(self) -> None:
        if self._leader.returncode is None:  # Not yet reaped, so the group's id is still ours.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._leader.pid, signal.SIGKILL)
            self._leader.communicate()
            self.process.wait()
