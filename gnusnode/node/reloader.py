"""Replaces the services so that no answer is lost, and no request waits for another's answer.

Idle services hand their model to the next. Busy ones keep it until their last answer is done, and
the next get one of their own.
"""

import gc
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import psutil
import trio

from gnusnode.base.errors import Unavailable
from gnusnode.base.home import Home
from gnusnode.base.wakeup import Wakeup
from gnusnode.inference.chat.job import Answer, Delta, Job
from gnusnode.inference.model.loading import Model, load_again
from gnusnode.node.services import Services
from gnusnode.node.supervisor import Stop, start_stoppable

HOLD_S = 0.5  # that new requests wait for the running ones, which may save a second model
MEMORY_POLL_S = 1.0
LOADED_SIZE = 2  # the memory that a model may take with its KV cache, in sizes of its file


class Reloader:
    """An `Answerer` that passes each job to the services that run now."""

    _services: Services

    def __init__(self, home: Home, nursery: trio.Nursery) -> None:
        """The services' tasks run in `nursery`."""
        self._home, self._nursery = home, nursery
        self._stop: Stop | None = None  # of `_services`, once there are any
        self._holding = True
        self._old_models = 0  # that are still finishing answers
        self._changed = Wakeup()

    @asynccontextmanager
    async def answer(self, job: Job) -> AsyncIterator[AsyncIterator[Delta | Answer]]:
        while self._holding:
            await self._changed.wait()
        if self._services.answerer is None:
            raise Unavailable("This node has no model and no swarm to ask. Set model.name.")
        with self._services.busy():
            async with self._services.answerer.answer(job) as events:
                yield events

    async def settled(self) -> None:
        """Wait while the services change, since retired ones must not write to the home."""
        while self._holding or self._services.retired:
            await self._changed.wait()

    async def wait_for_old_model(self) -> None:
        """Call it before loading a model, so that no more than two are in memory."""
        while self._old_models:
            await self._changed.wait()

    async def replace(
        self, model: Model | None, build: Callable[[Model | None], Awaitable[Services]]
    ) -> Services:
        """If this raises, the old services are retired: replace them with their like."""
        stop_old = self._stop
        old = self._services if stop_old else None
        old_model = old.model if old else None
        if model and model is old_model:
            model = await self._free_or_second(model)
        if old:
            await old.retire()
        try:
            new = await build(model)
            self._stop = await start_stoppable(self._nursery, new.run)
        except Exception:
            if model and model is not old_model:
                model.runtime.close()
            raise
        self._services = new
        self._hold(False)
        unused = None if old_model is model else old_model
        self._old_models += unused is not None
        self._nursery.start_soon(self._finish, old, stop_old, unused)
        return new

    async def _free_or_second(self, model: Model) -> Model:
        """`model` itself, with its services stopped and new jobs held; else a second instance."""
        assert self._stop
        while True:
            self._hold(True)
            if await self._services.becomes_idle(HOLD_S):
                await self._stop()
                return model
            self._hold(False)
            while not await self._services.becomes_idle(0):
                if self._has_room_for(model):
                    return await trio.to_thread.run_sync(load_again, self._home, model)
                await self._services.becomes_idle(MEMORY_POLL_S)

    def _has_room_for(self, model: Model) -> bool:
        available: int = psutil.virtual_memory().available
        return not self._old_models and available > LOADED_SIZE * model.size_bytes

    def _hold(self, holding: bool) -> None:
        self._holding = holding
        self._changed.set()

    async def _finish(self, old: Services | None, stop: Stop | None, model: Model | None) -> None:
        if old and stop:
            await old.becomes_idle()
            await stop()
        if model:
            model.runtime.close()
            self._old_models -= 1
            self._changed.set()
        del old, stop, model
        # Free those, and exempt all other objects from collection, which would pause decoding.
        gc.unfreeze()
        gc.collect()
        gc.freeze()
