"""Reporting a failure in a user's code without quoting the data that it was handling."""

import os
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedq.errors import FedqError

# Their text names code, never data.
_ABOUT_CODE = (ImportError, NameError, SyntaxError)
_LIBRARIES = (
    "<",
    str(Path(__file__).parents[1]) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


@contextmanager
def users_code(doing: str, details: Path | None = None) -> Iterator[None]:
    """Turns any exception into a FedqError. The whole traceback goes only to `details`."""
    try:
        yield
    except FedqError:
        raise
    except (Exception, SystemExit) as error:
        text = _safe_text(error)
        cause = f"{doing} raised {type(error).__name__}{': ' if text else ''}{text}{_place(error)}"
        remedy = "Put the trainer right, and run again."
        if details:
            with suppress(OSError):  # A full disk must not hide the cause.
                details.touch(0o600)
                details.write_text("".join(traceback.format_exception(error)), "utf-8", "replace")
                remedy += f" The whole error, which may quote records, is in {details}."
        raise FedqError(cause, remedy) from None


def _safe_text(error: BaseException) -> str:
    """As much of the message as is spelt out in the code that raised it."""
    if isinstance(error, _ABOUT_CODE):
        return str(error)
    if isinstance(error, OSError) and isinstance(error.errno, int):
        return os.strerror(error.errno)
    text = str(error)
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if isinstance(error, AttributeError) and error.name in frame.f_code.co_names:
        return f"{type(error.obj).__name__} has no `{error.name}`"
    literals = (each for each in frame.f_code.co_consts if isinstance(each, str))
    known = max((each for each in literals if text.startswith(each)), key=len, default="")
    return known if known in (text, "") else f"{known}…"


def _place(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return f" ({own[-1].filename}, line {own[-1].lineno}: `{own[-1].line}`)." if own else "."
