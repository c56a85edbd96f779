"""Bugs that the node outlives. Each is counted and logged, and shows as a fault for an hour.

An error's message may quote a prompt, so only its type and its place in the code are kept. Like
the log, the record belongs to the process: it outlives reloads, and any thread may add to it.
"""

import math
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import structlog

log = structlog.get_logger()

MINUTE_S, SHOWN_S = 60, 3600
LOGGED_FRAMES = 6


@dataclass
class _Failure:
    count: int = 0
    cause: str = ""  # of the latest
    at: float = 0.0
    logged_at: float = -math.inf


_by_part: dict[str, _Failure] = {}
_lock = threading.Lock()


@contextmanager
def contain(part: str) -> Iterator[None]:
    """Record an exception in the block, and go on after it. `part` is a noun: "the policy"."""
    try:
        yield
    except Exception as error:
        record(part, error)


def record(part: str, error: BaseException) -> None:
    """A part gets one line of the log in a minute, however often it fails."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    kind, now = type(error).__name__, time.monotonic()
    where = [
        f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    with _lock:
        failure = _by_part.setdefault(part, _Failure())
        failure.count += 1
        failure.cause, failure.at = " at ".join([kind, *where[-1:]]), now
        if now < failure.logged_at + MINUTE_S:
            return
        failure.logged_at = now
    log.error(
        "internal error", part=part, count=failure.count, error=kind, where=where[-LOGGED_FRAMES:]
    )


def counts() -> dict[str, int]:
    with _lock:
        return {part: failure.count for part, failure in _by_part.items()}


def describe() -> Iterator[str]:
    """A sentence for each part. The age is coarse, so that devices with one bug read alike."""
    with _lock:
        failed = sorted(_by_part.items())
    for part, failure in failed:
        age_s = time.monotonic() - failure.at
        if age_s < SHOWN_S:
            period = "minute" if age_s < MINUTE_S else "hour"
            yield f"Internal error in {part} within the last {period}: {failure.cause}."
