"""Logs go to stderr: readable by default, one JSON object a line on request."""

import logging
import os
import sys

import structlog


def configure_logs(*, json: bool = False) -> None:
    """`FEDQ_LOG` may ask for `json`, `debug` or `json,debug`."""
    asked = os.environ.get("FEDQ_LOG", "").split(",")
    json = json or "json" in asked
    level = logging.DEBUG if "debug" in asked else logging.INFO
    readable = structlog.dev.ConsoleRenderer(
        colors=sys.stderr.isatty(),
        sort_keys=False,
        pad_event_to=20,
        # The default formatter prints local variables, and so patients' values.
        exception_formatter=structlog.dev.plain_traceback,
    )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso" if json else "%H:%M:%S", utc=json),
            structlog.processors.JSONRenderer() if json else readable,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        # Looked up each time, as a notebook or a test may replace it.
        logger_factory=lambda *_: structlog.WriteLogger(sys.stderr),
    )


def ensure_logs() -> None:
    """For calls from Python: left to itself, structlog writes to stdout."""
    if not structlog.is_configured():
        configure_logs()
