"""How slow work tells a progress bar where it is."""

from collections.abc import Callable
from contextlib import AbstractContextManager

Progress = Callable[[str, int, int], None]  # what is being done, how much is done, and of how much
Bars = Callable[[], AbstractContextManager[Progress | None]]  # shows progress during a block


def unreported(stage: str, done: int, total: int) -> None:
    """For callers that show no progress."""
