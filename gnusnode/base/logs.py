"""Where log lines go, and how they look."""

import logging
import sys
from contextlib import suppress

import structlog


class _Stderr:
    def msg(self, line: str) -> None:
        with suppress(OSError):  # The log may be on the very disk that is full.
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = exception = msg


def configure_logs(level: str = "warning", style: str = "text") -> None:
    renderer: structlog.typing.Processor = (
        structlog.processors.JSONRenderer()
        if style == "json"
        # Values are quoted, so that a peer's text cannot forge a line or move the cursor.
        else structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), repr_native_str=True)
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            # A plain traceback: a rich one would show variables, and so prompts.
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, level.upper())),
        logger_factory=lambda *_: _Stderr(),
    )
