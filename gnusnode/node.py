"""The daemon: it reads the settings, builds the services and owns their tasks.

serve
├── server                     HTTP; started first, so that /health can say "not yet"
├── signals                    SIGHUP reloads; SIGTERM and SIGINT drain and stop
├── watchdog
└── services                   replaced whole on a reload, while the barrier holds requests
    ├── graph                  batched writes to the shard
    ├── local                  engine (and the model's thread), verifiers, policy learning
    └── peers                  libp2p host, sync, routing, policy and head gossip
"""

import faulthandler
import gc
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace

import structlog
import trio

from gnusnode.api.activity import Activity
from gnusnode.api.backend import Control
from gnusnode.api.server import Server
from gnusnode.chat.service import ChatService
from gnusnode.config import Config
from gnusnode.daemon.inference import InferenceServices
from gnusnode.daemon.reload_barrier import ReloadBarrier
from gnusnode.daemon.services import Services, read_keys
from gnusnode.daemon.systemd import feed_watchdog, notify
from gnusnode.engine.engine import Engine
from gnusnode.errors import GnusError, SettingError, first_error
from gnusnode.home import Home
from gnusnode.logs import configure_logs
from gnusnode.model.default import record_model
from gnusnode.model.forward import Row
from gnusnode.model.loading import Model, load_in_home
from gnusnode.model.progress import Progress
from gnusnode.model.settings import ModelSettings
from gnusnode.swarm.settings import SwarmSettings

log = structlog.get_logger()

DRAIN_S = 6.0
# The model's thread takes the GIL back after every pass, and by default may wait 5 ms for it.
SWITCH_INTERVAL_S = 0.0005

Bars = Callable[[], AbstractContextManager[Progress | None]]


async def serve(home: Home, read_config: Callable[[], Config], bars: Bars = nullcontext) -> None:
    """Run until SIGTERM or SIGINT."""
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    faulthandler.enable(file=2)  # a crash in C, such as SIGBUS, leaves a trace
    with home.lock():
        await Node(home, read_config, bars).run()
    log.info("stopped")


class Node:
    """The HTTP server, which lasts, and the services, which a reload replaces."""

    def __init__(self, home: Home, read_config: Callable[[], Config], bars: Bars) -> None:
        self._home, self._read_config, self._bars = home, read_config, bars
        self._adopt(read_config())
        self._server = Server(home, self._config.api, self._config.tenants)
        self._barrier = ReloadBarrier()
        self._services: Services | None = None
        self._reload = trio.Event()

    async def run(self) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._server.run)
                nursery.start_soon(feed_watchdog, self._stalled)
                nursery.start_soon(self._serve_configurations)
                async for number in signals:
                    if number != signal.SIGHUP:
                        break
                    self._reload.set()
                notify("STOPPING=1")
                await self._server.drain(DRAIN_S)
                nursery.cancel_scope.cancel()

    def _adopt(self, config: Config) -> None:
        """Make it the configuration in effect. Nothing can refuse it any more."""
        self._config = config
        configure_logs(config.log.level, config.log.format)

    def _stalled(self) -> bool:
        return self._services is not None and self._services.stalled

    async def _serve_configurations(self) -> None:
        """Serve one configuration after another, going back to the last if a new one fails."""
        good = wanted = self._config, await self._load(self._config.model)
        while True:
            started = False
            try:
                async with _running(self._home, *wanted, self._server.activity) as services:
                    _close_unless(good[1], wanted[1])
                    good, started = wanted, True
                    self._adopt(wanted[0])
                    self._publish(services)
                    wanted = await self._await_reload(services)
                    await self._barrier.close()
            except Exception as error:
                if started or wanted is good:
                    raise
                self._refuse(error)
                _close_unless(wanted[1], good[1])
                good = wanted = self._config, good[1]

    def _publish(self, services: Services) -> None:
        self._services, model = services, services.model
        if model:
            record_model(self._home, model.settings.name)
        if services.peers:
            services.peers.swarm.on_renewed = lambda: self._reload.set()
        self._barrier.open(services.answerer)
        backend = services.backend(self._barrier, self._server.forget)
        self._server.serve(backend)
        _freeze_heap()
        status = services.status()
        where = {"api": self._server.addresses, "addresses": status["addresses"]}
        log.info("ready", model=backend.model, kernels=backend.kernels, **where)
        notify("READY=1", f"STATUS=Serving {backend.model}")

    async def _await_reload(self, services: Services) -> tuple[Config, Model | None]:
        """Wait for a reload that changes more than the HTTP server's and the log's settings."""
        while True:
            await self._reload.wait()
            self._reload = trio.Event()
            try:
                config, new = self._config, self._read_config()
                self._server.reload(new.api, new.tenants)
                # Going back reads the key files too, so a bad one must show before anything stops.
                keys = read_keys(self._home, new)
                if new.model != config.model:
                    return new, await self._load(new.model)
                if replace(new, api=config.api, log=config.log) != config or keys != services.keys:
                    return new, services.model
                self._adopt(new)
                log.info("reloaded")
            except Exception as error:
                self._refuse(error)

    def _refuse(self, error: Exception) -> None:
        """Give the server its old settings back. Keys that their files have lost stay revoked."""
        with suppress(GnusError):
            self._server.reload(self._config.api, self._config.tenants)
        known = first_error(error)
        log.error("reload refused", cause=str(known or error), exc_info=None if known else error)

    async def _load(self, settings: ModelSettings) -> Model | None:
        if settings.name == "none":
            return None
        # A pull can take minutes, and resumes next time, so a stop need not wait for it.
        return await trio.to_thread.run_sync(
            _load_checked, self._home, settings, self._bars, abandon_on_cancel=True
        )


def _load_checked(home: Home, settings: ModelSettings, bars: Bars) -> Model:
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


@asynccontextmanager
async def _running(
    home: Home, config: Config, model: Model | None, activity: Activity | None = None
) -> AsyncIterator[Services]:
    services = await trio.to_thread.run_sync(Services, home, config, model, activity)
    async with trio.open_nursery() as nursery:
        await nursery.start(services.run)
        yield services
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def _without_daemon(
    home: Home, config: Config, bars: Bars
) -> AsyncIterator[tuple[Services, InferenceServices]]:
    """The services with no swarm, for a command that works without a daemon."""
    if config.model.name == "none":
        raise SettingError("This needs a model, and model.name is `none`.")
    config = replace(config, swarm=SwarmSettings(key_file=config.swarm.key_file))
    with home.lock():
        model = await trio.to_thread.run_sync(_load_checked, home, config.model, bars)
        try:
            async with _running(home, config, model) as services:
                assert services.local
                yield services, services.local
        finally:
            model.runtime.close()


@asynccontextmanager
async def open_answerer(
    home: Home, config: Config, bars: Bars = nullcontext
) -> AsyncIterator[ChatService]:
    async with _without_daemon(home, config, bars) as (_, local):
        yield local.chat


@asynccontextmanager
async def open_engine(
    home: Home, config: Config, bars: Bars = nullcontext
) -> AsyncIterator[Engine]:
    async with _without_daemon(home, config, bars) as (_, local):
        yield local.engine


@asynccontextmanager
async def open_controls(home: Home, config: Config, bars: Bars) -> AsyncIterator[Control]:
    async with _without_daemon(home, config, bars) as (services, _):
        yield services.controls()
