"""The engine as trio sees it, and the thread that owns the model. Text comes out in chunks."""

import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import trio

from gnusnode.base import failures
from gnusnode.base.errors import BadRequest, Unavailable
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.drafters.drafter import Drafter
from gnusnode.inference.engine.adapters import AdapterUsers
from gnusnode.inference.engine.decoding.grammar_cache import GrammarCache
from gnusnode.inference.engine.guide import STATE_ONLY
from gnusnode.inference.engine.kv_cache import CacheKey
from gnusnode.inference.engine.queue import WaitingQueue
from gnusnode.inference.engine.request import (
    FinishedAnswer,
    GenerationRequest,
    GenerationResult,
    GenerationStream,
    Update,
    UpdateQueue,
    Verdicts,
)
from gnusnode.inference.engine.sequence import Sequence
from gnusnode.inference.engine.settings import EngineSettings
from gnusnode.inference.engine.speculation.speculator import Speculator, situation_of
from gnusnode.inference.engine.step import RunningBatch
from gnusnode.inference.engine.trace_recorder import record_trace
from gnusnode.inference.model.forward import Adapter, Floats, Row
from gnusnode.inference.model.loading import Model
from gnusnode.inference.policy.calibration import Calibration
from gnusnode.inference.policy.costs import CostCurve
from gnusnode.inference.policy.outcome import Outcome
from gnusnode.inference.policy.service import PolicyService
from gnusnode.inference.vtg.types import GraphScope, VerifiedAnswer

T = TypeVar("T")
Deliver = Callable[[Update], None]


class Engine:
    """Queues requests for the model's thread, which runs them in `RunningBatch.step`."""

    def __init__(
        self,
        model: Model,
        settings: EngineSettings,
        *,
        drafters: Iterable[Drafter],
        policy_service: PolicyService,
        calibration: Calibration,
        costs: CostCurve,
        safe_mode: bool = False,
        on_finished: Callable[[FinishedAnswer], None] = lambda finished: None,
    ) -> None:
        """In `safe_mode` there is no speculation and no learning, whatever a request asks."""
        self.model = model
        self.settings = settings
        self.policy_service = policy_service
        self.calibration = calibration
        self.costs = costs
        self._safe_mode = safe_mode
        self._on_finished = on_finished
        self._grammars = GrammarCache(model)
        self._speculator = Speculator(
            tuple(drafters),
            policy_service,
            calibration,
            costs,
            model.stop_tokens,
            model.runtime.vocab_size,
        )
        self._queue = WaitingQueue(settings.queue)
        self._batch = RunningBatch(model.runtime, self._speculator, self._queue, settings)
        self._thread = ModelThread(self._batch, self._queue)
        self._adapters = AdapterUsers(
            lambda one: self.defer("the engine", partial(self._batch.unload, one))
        )
        self._open = 0
        self._idle = Wakeup()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._run_thread)
            nursery.start_soon(trio.to_thread.run_sync, self._grammars.tokenizer)
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._thread.stop()

    async def _run_thread(self) -> None:
        with trio.CancelScope(shield=True):  # A thread cannot be cancelled; it sees the stop flag.
            await trio.to_thread.run_sync(self._thread.run, thread_name="model")

    @property
    def running(self) -> int:
        return len(self._batch.running)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def idle(self) -> bool:
        return not self._open

    @property
    def stalled(self) -> bool:
        since = self._thread.busy_since
        return since is not None and time.monotonic() - since > self.settings.stall_s

    async def wait_idle(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._open:
            await self._idle.wait()

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[GenerationStream]:
        """Leaving the block drops whatever work is left."""
        updates = UpdateQueue()
        self._open += 1
        try:
            with self.using(request.adapter):
                sequence = await self._submit(request, updates.put)
                try:
                    yield GenerationStream(updates, partial(self._finish, sequence))
                finally:
                    sequence.dropped = True
                    self._queue.remove(sequence)
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()

    async def load_adapter(self, path: Path) -> Adapter:
        """Load a GGUF LoRA, until the engine stops. Raises `ModelError` if it does not fit."""
        return await self._between_passes(partial(self._batch.load, path))

    async def unload_adapter(self, adapter: Adapter) -> None:
        """Returns at once. The adapter is freed when its last user is done."""
        self._adapters.unload(adapter)
        await trio.lowlevel.checkpoint()

    def using(self, adapter: Adapter | None) -> AbstractContextManager[None]:
        """Keep an adapter loaded, for a caller that has chosen it and will `generate` later."""
        return self._adapters.using(adapter)

    def defer(self, part: str, task: Callable[[], object]) -> None:
        """Run `task` on the model's thread, before the next pass. Its failures are `part`'s."""
        self._thread.post(part, task)

    async def forget(self, tenant: str) -> None:
        """Drop a tenant's cached prompts, once all that was learned before now has been stored."""
        await self._between_passes(partial(self._batch.cache.forget, tenant))

    async def states(
        self, topic: GraphScope, tokens: Iterable[int], start: int, adapter: Adapter | None = None
    ) -> Floats:
        """The hidden state that chose each of `tokens[start:]`. It gives way to any request."""
        while True:
            await self.wait_idle()
            states = await self._between_passes(
                partial(self._hidden_states, CacheKey(topic.tenant, adapter), list(tokens), start)
            )
            if states is not None:
                return states

    async def with_batch(self, task: Callable[[RunningBatch], T]) -> T:
        """Run `task` on the model's thread. All requests wait for it, so it is for teaching."""
        return await self._between_passes(partial(task, self._batch))

    async def _submit(self, request: GenerationRequest, deliver: Deliver) -> Sequence:
        limit = self._limit(request)
        request = replace(
            request,
            speculation=request.speculation or self.settings.speculation,
            # The model's thread indexes it, and no answer is longer than this.
            prediction=request.prediction[: self.model.runtime.context],
        )
        if self._safe_mode:
            request = replace(request, speculation="off", learn=False)
        build = partial(self._build, request, limit, deliver)
        sequence = await trio.to_thread.run_sync(build) if request.grammar else build()
        if self._thread.stopping:
            raise Unavailable("The node is stopping.")
        self._queue.put(sequence, free_slots=self._batch.cache.slots - self.running)
        self._thread.wake()
        return sequence

    def _build(self, request: GenerationRequest, limit: int, deliver: Deliver) -> Sequence:
        grammar, tenant = request.grammar, request.topic.tenant
        rule = self._grammars.start(grammar, tenant) if grammar else None
        return Sequence(request, rule, limit, self.model, self._speculator, deliver)

    def _limit(self, request: GenerationRequest) -> int:
        """The most tokens that the answer may have."""
        runtime, size = self.model.runtime, len(request.prompt)
        if not size:
            raise BadRequest("The prompt is empty.", param="prompt")
        if size >= runtime.context:
            raise BadRequest(
                f"The prompt has {size} tokens, and the context holds {runtime.context} with the "
                "answer. Shorten the prompt, or raise model.context.",
                param="messages",
                code="context_length_exceeded",
            )
        last = runtime.vocab_size - 1
        biased = tuple(token for token, _ in request.sampling.logit_bias)
        for param, tokens in ("prompt", request.prompt + request.resume), ("logit_bias", biased):
            if unknown := [token for token in tokens if not 0 <= token <= last]:
                message = f"{param} has a token outside this model's 0 to {last}: {unknown[0]}."
                raise BadRequest(message, param=param)
        return min(request.max_tokens or runtime.context, runtime.context - size)

    @failures.contain("learning")
    def _finish(self, sequence: Sequence, result: GenerationResult, verdicts: Verdicts) -> None:
        request = sequence.request
        topic, start = request.topic, len(request.prompt)
        learn = request.learn and not request.resume  # A resumed start was never verified here.
        drafters = result.account.by_drafter
        outcome = Outcome(
            tenant=topic.tenant,
            situation=situation_of(request),
            policy_hash=result.policy_hash,
            account=result.account,
            verdicts=verdicts,
            offsets={name: self.calibration.offset(topic.family, name) for name in drafters},
            learn=learn and request.speculation == "on" and not request.picks_drafters,
            shared_family=topic.shared_family,
        )
        verified = VerifiedAnswer(
            topic=topic,
            conversation=request.conversation,
            tokens=tuple(sequence.tokens),
            start=start,
            forced=frozenset(start + index for index in sequence.output.forced),
            shareable=all(verdicts.values()),
            promotion=sequence.decisions.promotion,
        )
        if learn:
            tracing = partial(record_trace, sequence, self._speculator, lambda: self.idle)
            self.defer("tracing", tracing)
        self._on_finished(FinishedAnswer(outcome, None if request.resume else verified, learn))

    def _hidden_states(self, key: CacheKey, tokens: list[int], start: int) -> Floats | None:
        batch, chunk = self._batch, self.model.runtime.max_scored
        slot = batch.cache.open(key, tokens[: start - 1])
        parts = [np.empty((0, self.model.runtime.hidden_size), np.float32)]
        try:
            for first in range(len(slot.tokens), len(tokens) - 1, chunk):
                if batch.running or self.queued or self._thread.stopping:
                    return None
                places = range(first, min(first + chunk, len(tokens) - 1))
                rows = [
                    Row(tokens[at], at, (slot.id,), at >= start - 1, key.adapter, STATE_ONLY, True)
                    for at in places
                ]
                hidden = batch.run(rows, hidden=True).hidden
                slot.tokens = tokens[: places.stop]
                if hidden is not None:
                    parts.append(hidden.copy())
        finally:
            batch.cache.close(slot)
        return np.concatenate(parts)

    async def _between_passes(self, task: Callable[[], T]) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._thread.stopping:
            raise Unavailable("The node is stopping or reloading.")
        result, done = Future[T](), trio.Event()
        token = trio.lowlevel.current_trio_token()

        def run() -> None:
            try:
                result.set_result(task())
            except Exception as error:
                result.set_exception(error)
            token.run_sync_soon(done.set)

        self.defer("the engine", run)
        await done.wait()
        return result.result()


class ModelThread:
    """The loop that runs steps. Other threads reach it through the queue and `post`."""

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
