"""The daemon: it reads the settings, builds the services and owns their tasks.

serve                          SIGHUP reads the settings again; SIGTERM and SIGINT drain and stop
└── Node.run
    ├── server                 HTTP; started first, so that /health can say "not yet"
    ├── watchdog
    ├── changes                of the settings, one at a time: by SIGHUP, a manifest, a first model
    ├── first model            only in a new home that joins a swarm
    ├── membership             lasts until the swarm's settings or a key change
    │   ├── swarm              libp2p host, presence, outcome gossip
    │   └── fleet              the manifest, its files, and its rollout on this device
    └── services               replaced whole by a change. The old finish their answers
        ├── inference          engine (and the model's thread), verifiers
        ├── router
        └── upkeep             the shard, feedback, policy learning; sync, policy and head gossip
"""

import faulthandler
import signal
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import structlog
import trio

from gnusnode.base.constants import Json
from gnusnode.base.errors import GnusError, SettingError, first_error
from gnusnode.base.home import Home
from gnusnode.base.logs import configure_logs
from gnusnode.base.wakeup import Wakeup
from gnusnode.fleet.manifest.applied import FleetLayer
from gnusnode.fleet.manifest.rollout import Checked, Rollout
from gnusnode.fleet.status.messages import RolloutState, as_cause
from gnusnode.inference.api.backend import Control
from gnusnode.inference.api.server import Server
from gnusnode.inference.chat.service import ChatService
from gnusnode.inference.model.default import (
    has_model,
    is_from_manifest,
    keep_model,
    kept_model,
    record_model,
)
from gnusnode.inference.model.forward import Row
from gnusnode.inference.model.loading import Model, load_in_home
from gnusnode.inference.model.progress import Bars
from gnusnode.inference.model.settings import AUTO, NO_MODEL, ModelSettings
from gnusnode.inference.policy.settings import PolicySettings
from gnusnode.node.config import Config, Sources, read_sources
from gnusnode.node.first_model import find_first_model
from gnusnode.node.inference import InferenceServices
from gnusnode.node.membership import Membership, read_keys
from gnusnode.node.reloader import Reloader
from gnusnode.node.services import Services
from gnusnode.node.supervisor import feed_watchdog, notify
from gnusnode.swarm.protocol.network import Member
from gnusnode.swarm.settings import SwarmSettings
from gnusnode.teaching.specialists.settings import SpecialistSettings
from gnusnode.teaching.specialists.store import SpecialistStore

log = structlog.get_logger()

DRAIN_S = 6.0
# The model's thread takes the GIL back after every pass, and by default may wait 5 ms for it.
SWITCH_INTERVAL_S = 0.0005


async def serve(home: Home, overrides: Sequence[str] = (), bars: Bars = nullcontext) -> None:
    """Run until SIGTERM or SIGINT."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    faulthandler.enable(file=2)  # a crash in C, such as SIGBUS, leaves a trace
    with (
        home.lock(),
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals,
    ):
        async with trio.open_nursery() as nursery:
            node = Node(home, overrides, bars, nursery)
            nursery.start_soon(node.run)
            async for number in signals:
                if number != signal.SIGHUP:
                    break
                node.reread.set()
            notify("STOPPING=1")
            await node.server.drain(DRAIN_S)
            nursery.cancel_scope.cancel()
    log.info("stopped")


@dataclass
class _Change:
    edit: Callable[[Sources], Sources]
    error: Exception | None = None
    done: trio.Event = field(default_factory=trio.Event)


class Node:
    """Serves one configuration after another, and goes back to the last if a new one fails."""

    def __init__(self, home: Home, flags: Sequence[str], bars: Bars, nursery: trio.Nursery) -> None:
        self.sources, self.bars = read_sources(home, flags), bars
        config = self.sources.config
        configure_logs(config.log.level, config.log.format)
        self.server = Server(home, config.api, config.tenants)
        self.reread = Wakeup()  # set it to have the device's own settings and keys read again
        self.waiting: str | None = None  # why a new device does not serve yet
        self._home, self._flags, self._nursery = home, flags, nursery
        self._reloader = Reloader(home, nursery)
        self._services: Services | None = None
        self._membership: Membership | None = None
        self._ask, self._changes = trio.open_memory_channel[_Change](0)
        self._replacing = trio.Lock()
        self._refusal = ""  # of the device's own settings, when they were last read

    async def run(self) -> None:
        nursery = self._nursery
        await nursery.start(self.server.run)
        nursery.start_soon(feed_watchdog, lambda: bool(self._services and self._services.stalled))
        self.sources, model = await self._first_setup()
        await self._serve(self.sources, model)
        nursery.start_soon(self._reread_when_asked)
        if self.sources.first_model:
            nursery.start_soon(find_first_model, self)
        async for change in self._changes:
            change.error = await self._apply(change.edit)
            change.done.set()

    async def change(self, edit: Callable[[Sources], Sources]) -> None:
        """Serve with the edited settings, or raise and serve as before."""
        change = _Change(edit)
        await self._ask.send(change)
        await change.done.wait()
        if change.error:
            raise change.error

    def members(self) -> Sequence[Member]:
        return self._membership.swarm.network.members() if self._membership else ()

    @property
    def rollout(self) -> Rollout | None:
        fleet = self._membership and self._membership.fleet
        return fleet.rollout if fleet else None

    # The `Target` of a rollout

    @property
    def layer(self) -> FleetLayer:
        return self.sources.fleet

    @property
    def labels(self) -> tuple[str, ...]:
        return self.sources.config.node.labels

    @property
    def model(self) -> Model | None:
        return self._services.model if self._services else None

    def check(self, layer: FleetLayer) -> Checked:
        sources = replace(self.sources, fleet=layer)
        return Checked(sources.overridden, sources.config.model.budget_mb)

    async def run_with(self, layer: FleetLayer) -> None:
        await self.change(partial(replace, fleet=layer))

    @asynccontextmanager
    async def specialists(self) -> AsyncIterator[SpecialistStore | None]:
        async with self._replacing:
            local = self._services and self._services.local
            yield local.specialists if local else None

    # Starting

    async def _first_setup(self) -> tuple[Sources, Model | None]:
        """If it must, a device starts without the manifest's part, and fetches that again."""
        sources = self.sources
        joins = bool(sources.config.swarm.bootstrap or sources.config.swarm.mdns)
        try:
            return await self._setup(sources, joins=joins)
        except GnusError as error:
            if sources.fleet == FleetLayer():
                raise
            log.error("cannot start with the manifest", cause=str(error))
        if is_from_manifest(self._home, kept_model(self._home)):
            record_model(self._home, None)
        return await self._setup(replace(sources, fleet=FleetLayer()), joins=True)

    async def _setup(self, sources: Sources, *, joins: bool) -> tuple[Sources, Model | None]:
        config = sources.config
        if config.model.name == AUTO and joins and not (config.safe_mode or has_model(self._home)):
            sources = replace(sources, first_model=NO_MODEL)
            self.waiting = "This node has no model yet. It is looking for its fleet's."
        return sources, await self._load(sources.config.model)

    async def _load(self, settings: ModelSettings) -> Model | None:
        if settings.name == NO_MODEL:
            return None
        await self._reloader.wait_for_old_model()
        # A pull can take minutes, and resumes next time, so a stop need not wait for it.
        return await trio.to_thread.run_sync(
            load_checked, self._home, settings, self.bars, abandon_on_cancel=True
        )

    # Changing

    async def _reread_when_asked(self) -> None:
        while True:
            await self.reread.wait()
            try:
                await self.change(lambda sources: sources.read_again(self._flags))
            except GnusError as error:
                self._refusal = as_cause(str(error))
            else:
                self._refusal = ""
                if self.rollout:
                    self.rollout.wake()

    async def _apply(self, edit: Callable[[Sources], Sources]) -> GnusError | None:
        """Returns why the change was refused, if it was. Raises if the node cannot go back."""
        assert self._services
        try:
            sources = edit(self.sources)
            old, new = self.sources.config, sources.config
            self.server.reload(new.api, new.tenants)
            # Going back reads the key files too, so a bad one must show before anything stops.
            same_keys = read_keys(self._home, new) == self._services.keys
            model = self.model if new.model == old.model else await self._load(new.model)
        except Exception as error:
            return self._refuse(error)
        if same_keys and replace(new, api=old.api, log=old.log) == old:
            self._adopt(sources)
            log.info("reloaded")
            return None
        try:
            await self._serve(sources, model)
        except Exception as error:
            refusal = self._refuse(error)
            await self._serve(self.sources, self.model)
            return refusal
        return None

    def _refuse(self, error: Exception) -> GnusError:
        """Give the server its old settings back. Keys that their files have lost stay revoked."""
        with suppress(GnusError):
            self.server.reload(self.sources.config.api, self.sources.config.tenants)
        known = first_error(error)
        log.error("reload refused", cause=str(known or error), exc_info=None if known else error)
        return known or GnusError(f"An unexpected error: {error!r}")

    async def _serve(self, sources: Sources, model: Model | None) -> None:
        membership = self._membership
        async with self._replacing:
            services = await self._reloader.replace(model, partial(self._build, sources.config))
            self._services = services
        self._adopt(sources)
        if model and not sources.runs_first_model:  # which is kept once the choice is final
            keep_model(self._home, model.settings.name)
        if self.rollout and self._membership is not membership:
            self.rollout.wake()
        control = {**services.controls(self.server.forget), "config": self._describe}
        backend = services.backend(self._reloader, self._reloader.settled, control)
        self.server.serve(backend)
        where = {"api": self.server.addresses, "addresses": services.status()["addresses"]}
        kernels = model.runtime.kernels if model else "none"
        log.info("ready", model=backend.model, kernels=kernels, **where)
        notify("READY=1", f"STATUS=Serving {backend.model}")

    async def _build(self, config: Config, model: Model | None) -> Services:
        home, keys = self._home, read_keys(self._home, config)
        if self._membership and not self._membership.suits(config, keys):
            await self._membership.stop()
            self._membership = None
        if not (self._membership or config.swarm.alone or config.safe_mode):
            self._membership = Membership(home, config, keys, self, self._nursery, self.reread.set)
        build = partial(
            Services,
            membership=self._membership,
            activity=self.server.activity,
            rollout_state=self._rollout_state,
            waiting=lambda: self.waiting,
        )
        return await trio.to_thread.run_sync(build, home, config, model)

    def _adopt(self, sources: Sources) -> None:
        """Make it the configuration in effect. Nothing can refuse it any more."""
        if sources.config.answering != self.sources.config.answering:
            self.server.activity.start_over()
        self.sources = sources
        configure_logs(sources.config.log.level, sources.config.log.format)

    def _rollout_state(self) -> RolloutState:
        state = self.rollout.state() if self.rollout else RolloutState()
        return replace(state, reload_refused=self._refusal)

    async def _describe(self, _: Json) -> Json:
        return self.sources.describe()


def load_checked(home: Home, settings: ModelSettings, bars: Bars) -> Model:
    with bars() as progress:
        model = load_in_home(home, settings, progress)
    model.runtime.run([Row(0, 0, (0,), True)])
    model.runtime.truncate(0, 0)
    return model


@asynccontextmanager
async def _without_daemon(
    home: Home, config: Config, bars: Bars
) -> AsyncIterator[tuple[Services, InferenceServices]]:
    """The services with no swarm, for a command that works without a daemon."""
    if config.model.name == "none":
        raise SettingError("This needs a model, and model.name is `none`.")
    config = replace(config, swarm=SwarmSettings(key_file=config.swarm.key_file))
    with home.lock():
        model = await trio.to_thread.run_sync(load_checked, home, config.model, bars)
        try:
            services = await trio.to_thread.run_sync(Services, home, config, model)
            async with trio.open_nursery() as nursery:
                await nursery.start(services.run)
                assert services.local
                yield services, services.local
                nursery.cancel_scope.cancel()
        finally:
            model.runtime.close()


@asynccontextmanager
async def open_answerer(
    home: Home, config: Config, bars: Bars = nullcontext
) -> AsyncIterator[ChatService]:
    async with _without_daemon(home, config, bars) as (_, local):
        yield local.chat


@asynccontextmanager
async def open_scratch_node(home: Home, model: ModelSettings) -> AsyncIterator[InferenceServices]:
    """For a training: with none of the real node's keys, tenants or verifiers."""
    roomy = SpecialistSettings(budget_mb=1000)  # for whatever the real node holds
    config = Config(model=model, policy=PolicySettings(learn=False), specialists=roomy)
    async with _without_daemon(home, config, nullcontext) as (_, local):
        yield local


@asynccontextmanager
async def open_controls(home: Home, config: Config, bars: Bars) -> AsyncIterator[Control]:
    async with _without_daemon(home, config, bars) as (services, _):
        yield services.controls()
