"""The time limits of requests."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from gnusnode.errors import DeadlineExceeded, Unavailable


class Deadlines:
    """The deadlines of running requests, which a node that is stopping brings forward."""

    def __init__(self) -> None:
        self.stopping = False
        self._scopes: set[trio.CancelScope] = set()

    @contextmanager
    def within(self, seconds: float) -> Iterator[None]:
        if self.stopping:
            raise Unavailable("The node is stopping.")
        with trio.move_on_after(seconds) as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)
        if scope.cancelled_caught and self.stopping:
            raise Unavailable("The node stopped before the answer was finished.")
        if scope.cancelled_caught:
            raise DeadlineExceeded(f"The answer was not finished within {seconds:g} s.")

    def stop_in(self, seconds: float) -> None:
        self.stopping = True
        for scope in self._scopes:
            scope.deadline = min(scope.deadline, trio.current_time() + seconds)
