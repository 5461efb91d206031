"""`fedq.command`: any command, from Python."""

import os
import subprocess
import sys
import tempfile

from fedq.errors import FedqError

_ERROR = "error: "


def command(*arguments: str | float | os.PathLike[str]) -> str:
    """Run `fedq` with these arguments, wait for it, and return what it prints.

    It gets a process of its own, so this works in a notebook or a thread. Its logs go to
    `sys.stderr`. No question is asked, so give `--yes` where one would be.
    """
    words = [sys.executable, "-P", "-m", "fedq", *map(str, arguments)]
    problem: list[str] = []
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8") as printed,
        subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=printed, stderr=subprocess.PIPE, text=True
        ) as process,
    ):
        try:
            for line in process.stderr or ():
                if problem or line.lower().startswith(_ERROR):
                    problem.append(line)
                else:
                    sys.stderr.write(line)
        except BaseException:
            process.terminate()
            raise
        if status := process.wait():
            cause, _, remedy = "".join(problem)[len(_ERROR) :].strip().partition("\n")
            raise FedqError(cause or f"The command ended with status {status}.", remedy)
        printed.seek(0)
        return printed.read()
