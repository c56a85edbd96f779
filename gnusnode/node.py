"""The daemon: it reads the settings, builds the services and owns their tasks.

serve
├── server                     HTTP; started first, so that /health can say "not yet"
├── signals                    SIGHUP reloads; SIGTERM and SIGINT drain and stop
├── watchdog
├── first model                only in a new home that joins a swarm
└── reloader
    ├── membership             lasts until the swarm's settings or a key change
    │   ├── swarm              libp2p host, presence, outcome gossip
    │   └── fleet              the manifest, its files, and its rollout on this device
    └── services               replaced whole on a reload, while the barrier holds requests
        ├── graph              batched writes to the shard
        ├── local              engine (and the model's thread), verifiers, policy learning
        └── peers              sync, routing, policy and head gossip
"""

import faulthandler
import signal
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext
from dataclasses import replace

import structlog
import trio

from gnusnode.api.backend import Control
from gnusnode.api.server import Server
from gnusnode.chat.service import ChatService
from gnusnode.config import Config, read_sources
from gnusnode.daemon.first_model import find_first_model
from gnusnode.daemon.inference import InferenceServices
from gnusnode.daemon.reloader import Bars, Reloader, load_checked
from gnusnode.daemon.services import Services
from gnusnode.daemon.systemd import feed_watchdog, notify
from gnusnode.engine.engine import Engine
from gnusnode.errors import SettingError
from gnusnode.home import Home
from gnusnode.logs import configure_logs
from gnusnode.swarm.settings import SwarmSettings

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
        node = Node(home, overrides, bars)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(node.run)
            async for number in signals:
                if number != signal.SIGHUP:
                    break
                node.reloader.reread()
            notify("STOPPING=1")
            await node.server.drain(DRAIN_S)
            nursery.cancel_scope.cancel()
    log.info("stopped")


class Node:
    """The HTTP server, which lasts, and the reloader, which replaces the services behind it."""

    def __init__(self, home: Home, overrides: Sequence[str], bars: Bars = nullcontext) -> None:
        sources = read_sources(home, overrides)
        configure_logs(sources.config.log.level, sources.config.log.format)
        self.server = Server(home, sources.config.api, sources.config.tenants)
        self.reloader = Reloader(sources, overrides, self.server, bars)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(self.server.run)
            nursery.start_soon(feed_watchdog, lambda: self.reloader.stalled)
            await nursery.start(self.reloader.run)
            await find_first_model(self.reloader)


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
            async with services.running():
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
