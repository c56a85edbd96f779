"""The thread that owns the model. Other threads reach it through the queue and `post`."""

import threading
import time
from collections import deque
from collections.abc import Callable

from gnusnode import failures
from gnusnode.engine.queue import WaitingQueue
from gnusnode.engine.step import RunningBatch
from gnusnode.errors import Unavailable


class ModelThread:
    """The loop that runs steps, and posted tasks between them."""

    def __init__(self, batch: RunningBatch, queue: WaitingQueue) -> None:
        self.stopping = False
        self.busy_since: float | None = None  # when the current step began
        self._batch = batch
        self._queue = queue
        self._tasks: deque[tuple[str, Callable[[], object]]] = deque()
        self._wake = threading.Event()

    def post(self, part: str, task: Callable[[], object]) -> None:
        """Run `task` before the next step. If it raises, that is a failure of `part`."""
        self._tasks.append((part, task))
        self.wake()

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self.stopping = True
        self.wake()

    def run(self) -> None:
        batch = self._batch
        while not self.stopping:
            self._wake.clear()
            if not (self._tasks or batch.running or len(self._queue)):
                if not self.stopping:
                    self._wake.wait()
                continue
            self.busy_since = time.monotonic()
            self._run_tasks()
            try:
                batch.step()
            except Exception as error:
                failures.record("the engine", error)
                batch.abort(error)
            self.busy_since = None
        self._run_tasks()
        while sequence := self._queue.peek([]):
            self._queue.remove(sequence)
            batch.running.append(sequence)
        batch.close(Unavailable("The node is stopping."))

    def _run_tasks(self) -> None:
        while self._tasks:
            part, task = self._tasks.popleft()
            with failures.contain(part):
                task()
