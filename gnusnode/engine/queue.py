"""Requests that wait for a slot. Each tenant has its own line, so none can crowd another out."""

import threading
from collections import Counter, deque

from gnusnode.engine.sequence import Sequence
from gnusnode.errors import Busy


class WaitingQueue:
    """Safe to use from any thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._lines: dict[str, deque[Sequence]] = {}  # the longest unserved first

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._lines.values()))

    def put(self, sequence: Sequence, *, free_slots: int) -> None:
        tenant = sequence.request.topic.tenant
        with self._lock:
            if len(self._lines.get(tenant, ())) >= self._limit + free_slots:
                raise Busy(f"The queue is full (engine.queue is {self._limit}). Try again shortly.")
            self._lines.setdefault(tenant, deque()).append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        with self._lock:
            self._lines.setdefault(sequence.request.topic.tenant, deque()).appendleft(sequence)

    def peek(self, running: list[Sequence]) -> Sequence | None:
        """The first in line of the tenant that has the fewest slots."""
        slots = Counter(sequence.request.topic.tenant for sequence in running)
        with self._lock:
            tenant = min(self._lines, key=slots.__getitem__, default=None)
            return None if tenant is None else self._lines[tenant][0]

    def remove(self, sequence: Sequence) -> None:
        tenant = sequence.request.topic.tenant
        with self._lock:
            if sequence in self._lines.get(tenant, ()):
                line = self._lines.pop(tenant)
                line.remove(sequence)
                if line:
                    self._lines[tenant] = line
