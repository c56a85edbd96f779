"""The engine's face to trio: requests in, pieces out, and lessons afterwards."""

import time
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import trio

from gnusnode.drafters.drafter import Drafter
from gnusnode.engine.decoding.grammar_cache import GrammarCache
from gnusnode.engine.model_thread import ModelThread
from gnusnode.engine.queue import WaitingQueue
from gnusnode.engine.request import GenerationRequest
from gnusnode.engine.sequence import Sequence
from gnusnode.engine.settings import EngineSettings
from gnusnode.engine.speculation.speculator import Speculator, situation_of
from gnusnode.engine.step import RunningBatch
from gnusnode.engine.stream import GenerationStream, Verdicts
from gnusnode.engine.trace_recorder import record_trace
from gnusnode.errors import BadRequest, Unavailable
from gnusnode.model.forward import Floats, Row
from gnusnode.model.loading import Model
from gnusnode.policy.calibration import Calibration
from gnusnode.policy.costs import CostCurve
from gnusnode.policy.outcome import Outcome
from gnusnode.policy.service import PolicyService
from gnusnode.vtg.types import GraphScope, VerifiedAnswer

T = TypeVar("T")


class Engine:
    def __init__(
        self,
        model: Model,
        settings: EngineSettings,
        *,
        drafters: Iterable[Drafter],
        policy_service: PolicyService,
        calibration: Calibration,
        costs: CostCurve,
        learn: Callable[[VerifiedAnswer], None],
        audit: Callable[[VerifiedAnswer], None] = lambda verified: None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.policy_service = policy_service
        self.calibration = calibration
        self.costs = costs
        self.safe_mode = False  # no speculation and no learning, whatever a request asks
        self.outcomes: list[Callable[[Outcome], None]] = []
        self.lessons: list[Callable[[VerifiedAnswer], None]] = []
        self._learn = learn
        self._audit = audit
        self._grammars = GrammarCache(model)
        self._speculator = Speculator(
            tuple(drafters), policy_service, calibration, costs, model.stop_tokens
        )
        self._queue = WaitingQueue(settings.queue)
        self._batch = RunningBatch(model.runtime, self._speculator, self._queue, settings)
        self._worker = ModelThread(self._batch, self._queue)
        self._open = 0
        self._idle = trio.Event()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._work)
            nursery.start_soon(trio.to_thread.run_sync, self._grammars.tokenizer)
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                self._worker.stop()

    async def _work(self) -> None:
        with trio.CancelScope(shield=True):  # A thread cannot be cancelled; it sees the stop flag.
            await trio.to_thread.run_sync(self._worker.run, thread_name="model")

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
        since = self._worker.busy_since
        return since is not None and time.monotonic() - since > self.settings.stall_s

    async def wait_idle(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._open:
            await self._idle.wait()

    @asynccontextmanager
    async def generate(self, request: GenerationRequest) -> AsyncIterator[GenerationStream]:
        """Leaving the block drops whatever work is left."""
        generation = GenerationStream()
        self._open += 1
        try:
            sequence = await self._submit(request, generation)
            generation.conclude = partial(self._conclude, sequence, generation)
            try:
                yield generation
            finally:
                sequence.dropped = True
                self._queue.remove(sequence)
        finally:
            self._open -= 1
            if not self._open:
                self._idle.set()
                self._idle = trio.Event()

    async def forget(self, tenant: str) -> None:
        """Drop a tenant's cached prompts, once all that was learned before now has been stored."""
        await self._between_passes(partial(self._batch.cache.forget, tenant))

    async def states(self, topic: GraphScope, tokens: Iterable[int], start: int) -> Floats:
        """The hidden state that chose each of `tokens[start:]`. It gives way to any request."""
        while True:
            await self.wait_idle()
            states = await self._between_passes(partial(self._read, topic, list(tokens), start))
            if states is not None:
                return states

    async def _submit(self, request: GenerationRequest, generation: GenerationStream) -> Sequence:
        limit = self._limit(request)
        request = replace(
            request,
            speculation=request.speculation or self.settings.speculation,
            # The model's thread indexes it, and no answer is longer than this.
            prediction=request.prediction[: self.model.runtime.context],
        )
        if self.safe_mode:
            request = replace(request, speculation="off", learn=False)
        build = partial(self._build, request, limit, generation)
        sequence = await trio.to_thread.run_sync(build) if request.grammar else build()
        if self._worker.stopping:
            raise Unavailable("The node is stopping.")
        self._queue.put(sequence, free_slots=self.settings.slots - self.running)
        self._worker.wake()
        return sequence

    def _build(
        self, request: GenerationRequest, limit: int, generation: GenerationStream
    ) -> Sequence:
        grammar, tenant = request.grammar, request.topic.tenant
        rule = self._grammars.start(grammar, tenant) if grammar else None
        return Sequence(request, rule, limit, self.model, self._speculator, generation.deliver)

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
            if strays := [token for token in tokens if not 0 <= token <= last]:
                message = f"{param} has a token outside this model's 0 to {last}: {strays[0]}."
                raise BadRequest(message, param=param)
        return min(request.max_tokens or runtime.context, runtime.context - size)

    def _conclude(
        self, sequence: Sequence, generation: GenerationStream, verdicts: Verdicts
    ) -> None:
        request, completion = sequence.request, generation.completion
        topic, start = request.topic, len(request.prompt)
        learn = request.learn and not request.resume  # A resumed start was never verified here.
        drafters = completion.account.by_drafter
        outcome = Outcome(
            tenant=topic.tenant,
            situation=situation_of(request),
            policy_hash=completion.policy_hash,
            account=completion.account,
            verdicts=verdicts,
            offsets={name: self.calibration.offset(topic.family, name) for name in drafters},
            learn=learn and request.speculation == "on" and not request.picks_drafters,
        )
        for on_outcome in self.outcomes:
            on_outcome(outcome)
        if request.resume:
            return
        verified = VerifiedAnswer(
            topic=topic,
            conversation=request.conversation,
            tokens=tuple(sequence.tokens),
            start=start,
            forced=frozenset(start + index for index in sequence.output.forced),
            shareable=all(verdicts.values()),
            promotion=sequence.decisions.promotion,
        )
        if not learn:
            # Nothing of the answer is kept, but a peer whose edges misled it must still be caught.
            self._worker.post(partial(self._audit, verified))
            return
        self._worker.post(partial(self._study, sequence, verified))
        for on_lesson in self.lessons:
            on_lesson(verified)

    def _study(self, sequence: Sequence, verified: VerifiedAnswer) -> None:
        record_trace(sequence, self._speculator)
        self._learn(verified)

    def _read(self, topic: GraphScope, tokens: list[int], start: int) -> Floats | None:
        batch, chunk = self._batch, self.model.runtime.max_scored
        slot = batch.cache.open(topic.tenant, tokens[: start - 1])
        parts = [np.empty((0, self.model.runtime.hidden_size), np.float32)]
        try:
            for first in range(len(slot.tokens), len(tokens) - 1, chunk):
                if batch.running or self.queued or self._worker.stopping:
                    return None
                places = range(first, min(first + chunk, len(tokens) - 1))
                rows = [Row(tokens[at], at, (slot.id,), at >= start - 1) for at in places]
                hidden = batch.run(rows, hidden=True).hidden
                slot.tokens = tokens[: places.stop]
                if hidden is not None:
                    parts.append(hidden.copy())
        finally:
            batch.cache.close(slot)
        return np.concatenate(parts)

    async def _between_passes(self, task: Callable[[], T]) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._worker.stopping:
            raise Unavailable("The node is stopping or reloading.")
        result, done = Future[T](), trio.Event()
        token = trio.lowlevel.current_trio_token()

        def run() -> None:
            try:
                result.set_result(task())
            except Exception as error:
                result.set_exception(error)
            token.run_sync_soon(done.set)

        self._worker.post(run)
        await done.wait()
        return result.result()
