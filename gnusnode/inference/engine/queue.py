"""Requests that wait for a slot. Each tenant has its own queue, so none can crowd another out."""

import threading
from collections import Counter, deque

from gnusnode.base.errors import Busy
from gnusnode.inference.engine.sequence import Sequence


class WaitingQueue:
    """One bounded queue for each tenant. Safe to use from any thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._queues: dict[str, deque[Sequence]] = {}  # the longest unserved first

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._queues.values()))

    def put(self, sequence: Sequence, *, free_slots: int) -> None:
        tenant = sequence.request.topic.tenant
        with self._lock:
            if len(self._queues.get(tenant, ())) >= self._limit + free_slots:
                raise Busy(f"The queue is full (engine.queue is {self._limit}). Try again shortly.")
            self._queues.setdefault(tenant, deque()).append(sequence)

    def put_back(self, sequence: Sequence) -> None:
        with self._lock:
            self._queues.setdefault(sequence.request.topic.tenant, deque()).appendleft(sequence)

    def peek(self, running: list[Sequence]) -> Sequence | None:
        """The oldest request of the tenant that has the fewest slots."""
        slots = Counter(sequence.request.topic.tenant for sequence in running)
        with self._lock:
            tenant = min(self._queues, key=slots.__getitem__, default=None)
            return None if tenant is None else self._queues[tenant][0]

    def remove(self, sequence: Sequence) -> None:
        tenant = sequence.request.topic.tenant
        with self._lock:
            if sequence in self._queues.get(tenant, ()):
                line = self._queues.pop(tenant)
                line.remove(sequence)
                if line:
                    self._queues[tenant] = line
