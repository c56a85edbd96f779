"""How slow work tells a progress bar where it is."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # what is being done, how much is done, and of how much


def unreported(stage: str, done: int, total: int) -> None:
    """For callers that show no progress."""
