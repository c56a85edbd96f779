"""How long work gives way to a request."""

from collections.abc import Callable

# Called about once a millisecond of work. It may block, or raise to abandon the work.
Pause = Callable[[], None]


def carry_on() -> None:
    """The `Pause` of work that nothing interrupts."""
