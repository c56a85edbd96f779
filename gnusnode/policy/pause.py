"""How long work gives way to a request."""

from collections.abc import Callable

# Called every few milliseconds of work, or more often. It may block, or raise to abandon the work.
Pause = Callable[[], None]


def carry_on() -> None:
    """The `Pause` of work that nothing interrupts."""
