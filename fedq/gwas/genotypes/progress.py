"""Says about once a second how far a long pass has come."""

import time

import structlog


class Progress:
    def __init__(self, step: str, total: int | None) -> None:
        self._step, self._total = step, total
        self._done, self._began = 0, time.monotonic()
        self._said = self._began

    def advance(self, count: int) -> None:
        self._done += count
        now = time.monotonic()
        ends_a_long_pass = self._done == self._total and self._said > self._began
        if now - self._said >= 1 or ends_a_long_pass:
            self._said = now
            structlog.get_logger().info(
                "progress", step=self._step, done=self._done, total=self._total
            )
