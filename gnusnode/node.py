"""The daemon: it reads the settings, builds the parts and owns their tasks.

serve
├── server                     HTTP; up first, so that /health can say "not yet"
├── signals                    SIGHUP reloads; SIGTERM and SIGINT drain and stop
├── watchdog
└── assembly                   replaced whole on a reload, while the switch holds requests
    ├── graph                  batched writes to the shard
    ├── local                  engine (and the model's thread), verifiers, policy learning
    └── peers                  libp2p host, sync, routing, policy and head gossip
"""

import gc
import signal
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import replace

import structlog
import trio

from gnusnode.api.backend import Backend
from gnusnode.api.server import Server
from gnusnode.chat.job import Answerer
from gnusnode.config import Config
from gnusnode.daemon.inference import InferenceServices
from gnusnode.daemon.reload_barrier import ReloadBarrier
from gnusnode.daemon.services import Services, read_keys
from gnusnode.daemon.systemd import feed_watchdog, notify
from gnusnode.engine.engine import Engine
from gnusnode.errors import GnusError, SettingError, first_error
from gnusnode.home import Home
from gnusnode.model.forward import Row
from gnusnode.model.loading import Model, load_model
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
    with home.lock():
        await Node(home, read_config, bars).run()
    log.info("stopped")


class Node:
    def __init__(self, home: Home, read_config: Callable[[], Config], bars: Bars) -> None:
        self._home, self._read_config, self._bars = home, read_config, bars
        self._config = read_config()
        self._server = Server(home, self._config.api, self._config.tenants)
        self._switch = ReloadBarrier()
        self._assembly: Services | None = None
        self._reload = trio.Event()

    async def run(self) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._server.run)
                nursery.start_soon(feed_watchdog, self._stalled)
                nursery.start_soon(self._keep_assembled)
                async for number in signals:
                    if number != signal.SIGHUP:
                        break
                    self._reload.set()
                notify("STOPPING=1")
                await self._server.drain(DRAIN_S)
                nursery.cancel_scope.cancel()

    def _stalled(self) -> bool:
        return self._assembly is not None and self._assembly.stalled

    async def _keep_assembled(self) -> None:
        """Serve one configuration after another, going back to the last if a new one fails."""
        good = wanted = self._config, await self._load(self._config.model)
        while True:
            started = False
            try:
                async with _assembled(self._home, *wanted) as assembly:
                    _close_unless(good[1], wanted[1])
                    good, started, self._config = wanted, True, wanted[0]
                    self._publish(assembly)
                    wanted = await self._next(assembly)
                    await self._switch.close()
            except Exception as error:
                if started or wanted is good:
                    raise
                self._refuse(error)
                _close_unless(wanted[1], good[1])
                good = wanted = self._config, good[1]

    def _publish(self, assembly: Services) -> None:
        self._assembly, model = assembly, assembly.model
        self._switch.open(assembly.answerer)
        service = Backend(
            self._switch if assembly.answerer else None,
            model=model.name if model else "none",
            defaults=assembly.config.model,
            status=assembly.status,
            trouble=assembly.trouble,
            control=assembly.controls(),
            kernels=model.runtime.kernels if model else "none",
            metric_sources=assembly.metric_sources(),
        )
        self._server.serve(service)
        _spare_the_collector()
        status = assembly.status()
        where = {"api": self._server.addresses, "addresses": status["addresses"]}
        log.info("ready", model=service.model, kernels=service.kernels, **where)
        notify("READY=1", f"STATUS=Serving {service.model}")

    async def _next(self, assembly: Services) -> tuple[Config, Model | None]:
        """Wait for a reload that changes more than the server can take in its stride."""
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
                if replace(new, api=config.api, log=config.log) != config or keys != assembly.keys:
                    return new, assembly.model
                self._config = new
                log.info("reloaded")
            except Exception as error:
                self._refuse(error)

    def _refuse(self, error: Exception) -> None:
        """Give the server its old settings back. Keys that their files have lost stay revoked."""
        with suppress(GnusError):
            self._server.reload(self._config.api, self._config.tenants)
        fault = first_error(error)
        log.error("reload refused", cause=str(fault or error), exc_info=None if fault else error)

    async def _load(self, settings: ModelSettings) -> Model | None:
        if settings.name == "none":
            return None
        # A pull can take minutes, and resumes next time, so a stop need not wait for it.
        return await trio.to_thread.run_sync(
            _load_checked, self._home, settings, self._bars, abandon_on_cancel=True
        )


def _load_checked(home: Home, settings: ModelSettings, bars: Bars) -> Model:
    with bars() as progress:
        model = load_model(settings, record=home.path / "kernels.json", progress=progress)
    model.runtime.run([Row(0, 0, (0,), True)])
    model.runtime.truncate(0, 0)
    return model


def _spare_the_collector() -> None:
    """Keep all that is built by now out of later collections, which would pause decoding."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _close_unless(model: Model | None, kept: Model | None) -> None:
    if model and model is not kept:
        model.runtime.close()


@asynccontextmanager
async def _assembled(home: Home, config: Config, model: Model | None) -> AsyncIterator[Services]:
    assembly = await trio.to_thread.run_sync(Services, home, config, model)
    async with trio.open_nursery() as nursery:
        await nursery.start(assembly.run)
        yield assembly
        nursery.cancel_scope.cancel()


@asynccontextmanager
async def _alone(home: Home, config: Config, bars: Bars) -> AsyncIterator[InferenceServices]:
    """The local parts, for a command that works without a daemon."""
    if config.model.name == "none":
        raise SettingError("This needs a model, and model.name is `none`.")
    config = replace(config, swarm=SwarmSettings(key_file=config.swarm.key_file))
    with home.lock():
        model = await trio.to_thread.run_sync(_load_checked, home, config.model, bars)
        try:
            async with _assembled(home, config, model) as assembly:
                assert assembly.local
                yield assembly.local
        finally:
            model.runtime.close()


@asynccontextmanager
async def open_answerer(
    home: Home, config: Config, bars: Bars = nullcontext
) -> AsyncIterator[Answerer]:
    async with _alone(home, config, bars) as local:
        yield local.chat


@asynccontextmanager
async def open_engine(
    home: Home, config: Config, bars: Bars = nullcontext
) -> AsyncIterator[Engine]:
    async with _alone(home, config, bars) as local:
        yield local.engine
