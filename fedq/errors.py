"""The three ways that things go wrong: a user's mistake, a peer's bad message, our own bug."""


class FedqError(Exception):
    """A mistake that the user can put right. It is shown with its remedy and no traceback.

    A site's errors stay at the site, but they are logged there: quote no patient's value.
    """

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}" if self.remedy else self.cause


class MissingExtraError(FedqError):
    @classmethod
    def naming(cls, extra: str, purpose: str) -> "MissingExtraError":
        return cls(
            f"{purpose} needs fedq's `{extra}` extra.",
            f'Run `pip install ".[{extra}]"` in the fedq checkout.',
        )


class Rejected(Exception):
    """A peer's message that is dropped and counted under `reason`, and stops nothing."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class BrokenInvariantError(Exception):
    """Our own fault. It stops the process."""


def as_error(exception: Exception, doing: str) -> FedqError:
    """An unexpected exception's type and place. Its text could hold a patient's value."""
    if isinstance(exception, FedqError):
        return exception
    trace, place = exception.__traceback__, ""
    while trace:
        place = f" at {trace.tb_frame.f_code.co_filename}:{trace.tb_lineno}"
        trace = trace.tb_next
    return FedqError(f"{doing} raised {type(exception).__name__}{place}.")
