"""Logs: JSON lines on standard error, or readable ones on a terminal. Never a prompt or a key."""

import contextlib
import logging
import os
import sys
from typing import TextIO, cast

import structlog
from structlog.typing import Processor


class _StandardError:
    """Drops a line that cannot be written: a full disk must not fail the code that logs."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            data = text.encode(errors="backslashreplace")
            while data:
                data = data[os.write(2, data) :]

    def flush(self) -> None:
        """Nothing is buffered."""


def configure_logs(level: str = "info", style: str = "auto") -> None:
    readable = style == "text" or (style == "auto" and sys.stderr.isatty())
    # Plain tracebacks only: the richer ones print local variables, which hold prompts and keys.
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
        )
        if readable
        else structlog.processors.JSONRenderer(),
    ]
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=structlog.WriteLoggerFactory(cast(TextIO, _StandardError())),
    )
