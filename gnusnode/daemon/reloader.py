"""Serves one configuration after another, and goes back to the last if a new one fails."""

import gc
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import structlog
import trio

from gnusnode.api.server import Server
from gnusnode.config import Sources, read_sources
from gnusnode.constants import Json
from gnusnode.daemon.membership import Membership, read_keys
from gnusnode.daemon.reload_barrier import ReloadBarrier
from gnusnode.daemon.services import Services
from gnusnode.daemon.systemd import notify
from gnusnode.errors import GnusError, first_error
from gnusnode.fleet.manifest.applied import FleetLayer
from gnusnode.fleet.manifest.rollout import Checked, Rollout
from gnusnode.fleet.rollout_state import RolloutState, as_cause
from gnusnode.home import Home
from gnusnode.logs import configure_logs
from gnusnode.model.default import kept_model, record_model
from gnusnode.model.files import cache
from gnusnode.model.forward import Row
from gnusnode.model.loading import Model, load_in_home
from gnusnode.model.progress import Progress
from gnusnode.model.settings import AUTO, ModelSettings
from gnusnode.specialists.store import SpecialistStore
from gnusnode.wakeup import Wakeup

log = structlog.get_logger()

NO_MODEL = "none"

Bars = Callable[[], AbstractContextManager[Progress | None]]


class Setup(NamedTuple):
    sources: Sources
    model: Model | None


@dataclass
class _Request:
    edit: Callable[[Sources], Sources]
    error: Exception | None = None
    done: trio.Event = field(default_factory=trio.Event)


class Reloader:
    """The owner of the services. Signals, the manifest and a first model change them in turn."""

    def __init__(self, sources: Sources, flags: Sequence[str], server: Server, bars: Bars) -> None:
        self.sources, self.bars = sources, bars
        self.model: Model | None = None
        self.membership: Membership | None = None
        self.waiting: str | None = None  # why a new device does not serve yet
        self._home, self._flags, self._server = sources.home, flags, server
        self._barrier = ReloadBarrier()
        self._services: Services | None = None
        self._ask, self._requests = trio.open_memory_channel[_Request](0)
        self._changing = trio.Lock()
        self._reread = Wakeup()
        self._refusal = ""  # of the device's own settings, when they were last read

    @property
    def stalled(self) -> bool:
        return self._services is not None and self._services.stalled

    @property
    def rollout(self) -> Rollout | None:
        fleet = self.membership and self.membership.fleet
        return fleet.rollout if fleet else None

    def reread(self) -> None:
        """Read the device's own settings and keys again, soon."""
        self._reread.set()

    async def change(self, edit: Callable[[Sources], Sources]) -> None:
        """Serve with the edited settings, or raise and serve as before."""
        await self._ask.send(request := _Request(edit))
        await request.done.wait()
        if request.error:
            raise request.error

    # The `Target` of a rollout

    @property
    def layer(self) -> FleetLayer:
        return self.sources.fleet

    @property
    def labels(self) -> tuple[str, ...]:
        return self.sources.config.node.labels

    def check(self, layer: FleetLayer) -> Checked:
        sources = replace(self.sources, fleet=layer)
        return Checked(sources.overridden, sources.config.model.budget_mb)

    async def run_with(self, layer: FleetLayer) -> None:
        await self.change(lambda sources: replace(sources, fleet=layer))

    @asynccontextmanager
    async def specialists(self) -> AsyncIterator[SpecialistStore | None]:
        async with self._changing:
            local = self._services and self._services.local
            yield local.specialists if local else None

    # The loop

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._changing.acquire()
        good = wanted = await self._first_setup()
        request: _Request | None = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._reread_when_asked)
            while True:
                started = False
                try:
                    async with self._running(wanted, nursery) as services:
                        _close_unless(good.model, wanted.model)
                        good, started = wanted, True
                        self._publish(wanted.sources, services)
                        (request.done.set if request else task_status.started)()
                        self._changing.release()
                        wanted, request = await self._await_reload(services)
                        await self._changing.acquire()
                        await self._barrier.close()
                except Exception as error:
                    if started or wanted is good or request is None:
                        raise
                    self._refuse(request, error)
                    _close_unless(wanted.model, good.model)
                    good = wanted = Setup(self.sources, good.model)

    async def _first_setup(self) -> Setup:
        """If it must, a device starts without the manifest's part, and fetches that again."""
        sources = self.sources
        joins = bool(sources.config.swarm.bootstrap or sources.config.swarm.mdns)
        if sources.fleet != FleetLayer():
            try:
                return await self._start_from(sources, joins)
            except GnusError as error:
                log.error("cannot start with the manifest", cause=str(error))
                if self._is_fetched(kept_model(self._home)):
                    record_model(self._home, None)
                sources, joins = replace(sources, fleet=FleetLayer()), True
        return await self._start_from(sources, joins)

    async def _start_from(self, sources: Sources, joins: bool) -> Setup:
        config = sources.config
        has_none = config.model.name == AUTO and not self._kept_on_disk()
        if has_none and joins and not config.safe_mode:
            sources = replace(sources, first_model=NO_MODEL)
            self.waiting = "This node has no model yet. It is looking for its fleet's."
        self.sources, self.model = sources, await self._load(sources.config.model)
        return Setup(sources, self.model)

    @asynccontextmanager
    async def _running(self, setup: Setup, nursery: trio.Nursery) -> AsyncIterator[Services]:
        config = setup.sources.config
        keys = read_keys(self._home, config)
        if self.membership and not self.membership.suits(config, keys):
            await self.membership.stop()
            self.membership = None
        if new := not (self.membership or config.swarm.alone or config.safe_mode):
            self.membership = Membership(self._home, config, keys, self, nursery)
            self.membership.swarm.on_renewed = self.reread
        services = await trio.to_thread.run_sync(
            Services, self._home, config, setup.model, self._server.activity
        )
        services.rollout_state, services.waiting = self._rollout_state, lambda: self.waiting
        async with services.running(self.membership):
            if new and self.rollout:
                self.rollout.wake()
            yield services

    def _publish(self, sources: Sources, services: Services) -> None:
        self._services, self.model = services, services.model
        self._adopt(sources)
        if self.model and self._is_homes_own(self.model.settings.name):
            record_model(self._home, self.model.settings.name)
        self._barrier.open(services.answerer)
        backend = services.backend(self._barrier, self._server.forget)
        self._server.serve(replace(backend, control={**backend.control, "config": self._describe}))
        _freeze_heap()
        where = {"api": self._server.addresses, "addresses": services.status()["addresses"]}
        log.info("ready", model=backend.model, kernels=backend.kernels, **where)
        notify("READY=1", f"STATUS=Serving {backend.model}")

    def _adopt(self, sources: Sources) -> None:
        """Make it the configuration in effect. Nothing can refuse it any more."""
        self.sources = sources
        configure_logs(sources.config.log.level, sources.config.log.format)

    async def _await_reload(self, services: Services) -> tuple[Setup, _Request]:
        """Wait for a reload that changes more than the HTTP server's and the log's settings."""
        while True:
            request = await self._requests.receive()
            try:
                sources = request.edit(self.sources)
                config, new = self.sources.config, sources.config
                self._server.reload(new.api, new.tenants)
                # Going back reads the key files too, so a bad one must show before anything stops.
                keys = read_keys(self._home, new)
                if new.model != config.model:
                    return Setup(sources, await self._load(new.model)), request
                if replace(new, api=config.api, log=config.log) != config or keys != services.keys:
                    return Setup(sources, services.model), request
                self._adopt(sources)
                log.info("reloaded")
            except Exception as error:
                self._refuse(request, error)
            request.done.set()

    def _refuse(self, request: _Request, error: Exception) -> None:
        """Give the server its old settings back. Keys that their files have lost stay revoked."""
        with suppress(GnusError):
            self._server.reload(self.sources.config.api, self.sources.config.tenants)
        known = first_error(error)
        request.error = known or GnusError(f"An unexpected error: {error!r}")
        log.error("reload refused", cause=str(known or error), exc_info=None if known else error)

    async def _reread_when_asked(self) -> None:
        def reread(old: Sources) -> Sources:
            new = replace(read_sources(self._home, self._flags), first_model=old.first_model)
            return replace(new, fleet=old.fleet) if new.swarm == old.swarm else new

        while True:
            await self._reread.wait()
            try:
                await self.change(reread)
            except GnusError as error:
                self._refusal = as_cause(str(error))
            else:
                self._refusal = ""
                if self.rollout:
                    self.rollout.wake()

    async def _load(self, settings: ModelSettings) -> Model | None:
        if settings.name == NO_MODEL:
            return None
        # A pull can take minutes, and resumes next time, so a stop need not wait for it.
        return await trio.to_thread.run_sync(
            load_checked, self._home, settings, self.bars, abandon_on_cancel=True
        )

    def _is_homes_own(self, name: str) -> bool:
        """Whether `auto` should mean it. After a rollback, `auto` is what ran before."""
        if self._is_fetched(name):
            kept = self._kept_on_disk()
            return kept is None or self._is_fetched(kept)
        return not self.sources.runs_first_model  # which is recorded once the choice is final

    def _kept_on_disk(self) -> str | None:
        kept = kept_model(self._home)
        return kept if kept and cache.find(kept) else None

    def _is_fetched(self, name: str | None) -> bool:
        return name is not None and Path(name).is_relative_to(self._home.fleet_files)

    def _rollout_state(self) -> RolloutState:
        state = self.rollout.state() if self.rollout else RolloutState()
        return replace(state, reload_refused=self._refusal)

    async def _describe(self, _: Json) -> Json:
        return self.sources.describe()


def load_checked(home: Home, settings: ModelSettings, bars: Bars) -> Model:
    with bars() as progress:
        model = load_in_home(home, settings, progress=progress)
    model.runtime.run([Row(0, 0, (0,), True)])
    model.runtime.truncate(0, 0)
    return model


def _freeze_heap() -> None:
    """Exempt all objects so far from garbage collection, which would pause decoding."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _close_unless(model: Model | None, kept: Model | None) -> None:
    if model and model is not kept:
        model.runtime.close()
