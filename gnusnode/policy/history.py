"""What each generation did on this node's held-back traces."""

from dataclasses import dataclass

MAX_MARKS = 120


@dataclass(frozen=True)
class Mark:
    generation: int
    hash: str
    signers: int
    promoted: bool
    # Replayed speed against plain decoding, less the penalties. All are on the same traces.
    candidate: float
    active: float
    start: float


def with_mark(history: tuple[Mark, ...], mark: Mark) -> tuple[Mark, ...]:
    """A later trial of the same candidate replaces the earlier."""
    return (*(one for one in history if one.hash != mark.hash), mark)[-MAX_MARKS:]
